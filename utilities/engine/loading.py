"""From a checkpoint to a runner that is ready for steps: on our decoder, or on transformers' own model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import torch

from utilities.checkpoint.reader import Checkpoint
from utilities.engine.capacity import Capacity, Footprint, Memory, plan_capacity
from utilities.engine.engine import Runner
from utilities.engine.runners.decoder import DecoderRunner
from utilities.engine.runners.transformers import TransformersRunner
from utilities.errors import LoadError, RequestError
from utilities.kernels.batch import PAGE_TOKENS, Adapter
from utilities.kernels.interface import Backend
from utilities.lora.peft import Delta, PeftAdapter
from utilities.lora.registry import LoadedAdapter
from utilities.lora.serving import fuse_deltas, hash_deltas, servable_deltas
from utilities.model.backend_selection import select_backend, select_device
from utilities.model.decoder import TensorParallelGroup
from utilities.model.loading import assemble_decoder, weight_type
from utilities.model.parameters import weight_bytes
from utilities.model.spec import DecoderSpec
from utilities.model.transformers_model import TransformersModel
from utilities.model.weights import RandomWeights, StoredWeights, Weights
from utilities.quantization import find_weight_format
from utilities.quantization.formats import WeightFormat
from utilities.settings import Settings

logger = logging.getLogger(__name__)

OPTIONS_OF_OUR_DECODER = ("quantize", "enable_prefix_caching", "prefix_cache_tokens", "speculative_tokens")
ACTIVATIONS_PER_HIDDEN = 24  # as a gated MLP four times as wide has


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    capacity: Capacity
    backend: Backend | TransformersModel
    vocab_size: int
    load_adapter: Callable[[Path], LoadedAdapter]
    decoder_start: tuple[int, ...] = ()
    failure: Future[RequestError] = field(default_factory=Future)  # done once it can never run another step
    close: Callable[[], None] = lambda: None


class LoadingPeers(TensorParallelGroup, Protocol):
    sharing_the_machine: int
    vocab_size: int  # the whole model's, which rank 0 samples from

    def agree(self, backend: Backend, capacity: Capacity) -> Capacity: ...


def open_weights(settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> Weights:
    if settings.load_format == "dummy":
        return RandomWeights(spec, checkpoint.stated_dtype, select_device(settings))
    return StoredWeights(checkpoint, spec)


def load_decoder(settings: Settings, spec: DecoderSpec, weights: Weights, peers: LoadingPeers | None = None) -> Loaded:
    with _out_of_memory("checking the back end. Stop what else is using the card, or choose another"):
        backend = select_backend(settings, spec, weights.dtype).backend
    weight_format = find_weight_format(settings.quantize)
    with _out_of_memory(f"loading the weights. {weights_remedy(spec, backend.dtype, weight_format)}"):
        decoder = assemble_decoder(weights, spec, backend, weight_format, peers)
    memory = Memory.of(backend.device, peers.sharing_the_machine if peers else 1)
    footprint = Footprint.of(spec, backend)
    capacity = plan_capacity(settings, replace(footprint, vocab_size=peers.vocab_size) if peers else footprint, memory)
    capacity = peers.agree(backend, capacity) if peers else capacity
    with _out_of_memory(
        "setting up the KV cache and the graphs. Lower option.gpu_memory_utilization, option.kv_cache_tokens or "
        "option.max_rolling_batch_size"
    ):
        runner = DecoderRunner(decoder, backend, capacity)
    adapters = partial(load_adapter, spec, lambda deltas: backend.load_adapter(fuse_deltas(deltas, spec)))
    return Loaded(runner, capacity, backend, spec.vocab_size, adapters)


def load_with_transformers(settings: Settings, checkpoint: Checkpoint) -> Loaded:
    with _out_of_memory("loading the weights. Lower option.dtype, or set option.device_map=auto"):
        model = TransformersModel(checkpoint, settings, select_device(settings))
    footprint = Footprint(
        model.device,
        model.positions,
        model.reachable_positions,
        page_bytes=model.token_bytes * PAGE_TOKENS,
        activation_bytes=ACTIVATIONS_PER_HIDDEN * model.hidden_size * model.dtype.itemsize,
        vocab_size=model.vocab_size,
    )
    if asked := [f"option.{name}" for name in OPTIONS_OF_OUR_DECODER if _is_asked_for(name, settings)]:
        logger.warning("These need our decoder, so they have no effect on transformers: %s", ", ".join(asked))
    capacity = replace(plan_capacity(settings, footprint, Memory.of(model.device)), kept_pages=0, draft_tokens=0)
    refuse_adapter = partial(load_adapter, None, dict)
    return Loaded(TransformersRunner(model), capacity, model, model.vocab_size, refuse_adapter, model.decoder_start)


def _is_asked_for(option: str, settings: Settings) -> bool:
    return option in settings.model_fields_set and bool(getattr(settings, option))


def load_adapter(
    spec: DecoderSpec | None, upload: Callable[[dict[str, Delta]], Adapter], folder: Path
) -> LoadedAdapter:
    deltas = servable_deltas(PeftAdapter(folder), spec)
    with _out_of_memory("loading it. Lower option.gpu_memory_utilization, to leave room for adapters"):
        return LoadedAdapter(upload(deltas), hash_deltas(deltas))


def weights_remedy(spec: DecoderSpec, dtype: torch.dtype, weight_format: WeightFormat | None) -> str:
    remedy = (
        "Lower option.dtype to fp16 or bf16"
        if dtype == torch.float32 and weight_format is None
        else "Raise option.tensor_parallel_degree, or set option.device_map=auto"
    )
    gigabytes = weight_bytes(spec, dtype, weight_format) / 1e9
    return f"They take {gigabytes:.1f} GB in {weight_type(dtype, weight_format)}. {remedy}"


@contextmanager
def _out_of_memory(explanation: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LoadError(f"The GPU ran out of memory while {explanation}") from error
