"""Load a checkpoint onto our decoder, with any head for multi-token prediction, or as a draft model."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from utilities.checkpoint.multimodal import is_image_tensor
from utilities.checkpoint.reader import Checkpoint
from utilities.engine.capacity import Capacity, Footprint, Memory, leave_room_for_tower, plan_capacity
from utilities.engine.draft_model import DraftModel
from utilities.engine.measurement import with_measured_step
from utilities.engine.mtp_draft import HiddenStateCache, MtpDraftModel, Tap
from utilities.engine.runners.decoder import DecoderRunner
from utilities.errors import LoadError, one_line
from utilities.kernels.batch import Adapter
from utilities.kernels.interface import Backend, Step
from utilities.loading.backend_selection import select_backend, select_converter, select_device
from utilities.loading.draft_capacity import plan_draft_capacity, plan_mtp_head
from utilities.loading.loaded_model import LoadedModel
from utilities.loading.memory import LARGEST_STEP, check_weights_fit, explain_out_of_memory, weights_remedy
from utilities.lora.peft import LoraDelta, PeftAdapter
from utilities.lora.registry import LoadedAdapter
from utilities.lora.serving import fuse_deltas, hash_deltas, servable_deltas
from utilities.model.decoder import Decoder, TensorParallelGroup
from utilities.model.loading import assemble_decoder, assemble_mtp_head
from utilities.model.parameters import active_weight_bytes, weight_bytes
from utilities.model.recipes import apply_recipe
from utilities.model.spec import DecoderSpec
from utilities.model.weight_cache import open_weight_cache
from utilities.model.weights import RandomWeights, StoredWeights, Weights
from utilities.settings import Settings
from utilities.system.timeline import START

logger = logging.getLogger(__name__)


def load_decoder(settings: Settings, spec: DecoderSpec, weights: Weights) -> LoadedModel:
    """Load our decoder on one device. A tensor-parallel `Rank` goes through the same stages with its shard."""
    alone = replace(spec, mtp=None)  # first, so that a head can only add to a model that works
    backend, decoder = load_onto_backend(settings, alone, weights)
    footprint = measure_decoder(Footprint.of(alone, backend), settings, decoder, backend)
    memory = leave_room_for_tower(settings, footprint, Memory.of(backend.device))
    plan = plan_mtp_head(settings, spec, backend, footprint, memory)
    head = _load_mtp_head(weights, spec, backend, decoder) if plan else None
    if plan and head:
        capacity, mtp_capacity = plan
        forward, mtp_head = _compile_with_mtp_head(decoder, head, backend, capacity, mtp_capacity)
    else:
        capacity = plan_capacity(settings, footprint, memory)
        forward, mtp_head = compile_decoder(decoder, backend, capacity), None
    is_asynchronous = backend.takes_pending_tokens and backend.device.type == "cuda"
    capacity = replace(
        capacity, overlaps=is_asynchronous if settings.async_scheduling is None else settings.async_scheduling
    )

    def upload_adapter(deltas: dict[str, LoraDelta]) -> Adapter:
        return backend.load_adapter(fuse_deltas(deltas, spec))

    return LoadedModel(
        runner=DecoderRunner(forward, backend.sample, backend.takes_pending_tokens),
        capacity=capacity,
        backend=backend,
        vocab_size=spec.vocab_size,
        load_adapter=partial(load_adapter, spec, upload_adapter),
        mtp_head=mtp_head,
    )


def _load_mtp_head(weights: Weights, spec: DecoderSpec, backend: Backend, decoder: Decoder) -> Decoder | None:
    try:
        return assemble_mtp_head(weights, spec, backend, decoder)
    except (LoadError, torch.OutOfMemoryError) as error:
        logger.warning("The head for multi-token prediction is left out: %s", one_line(error))
        return None


def _compile_with_mtp_head(
    decoder: Decoder, head: Decoder, backend: Backend, capacity: Capacity, mtp_capacity: Capacity
) -> tuple[Step, DraftModel]:
    """Return a forward pass that also stores its hidden states, and the head that guesses from those."""
    spec = decoder.spec
    hidden_states = HiddenStateCache(capacity, spec.hidden_size, backend)
    tap = Tap(mtp_capacity.step_limits.sampled, spec.hidden_size, backend)
    guess = compile_decoder(replace(head, tap=tap), backend, mtp_capacity, given_width=spec.hidden_size)
    forward = compile_decoder(replace(decoder, tap=hidden_states.tap), backend, capacity)
    read_by = partial(active_weight_bytes, float_weight_bytes=backend.float_weight_bytes)
    cost = read_by(head.spec) / read_by(spec)  # a step of a few rows takes as long as reading its weights
    logger.info("The checkpoint's head for multi-token prediction is the draft model.")
    draft_model = MtpDraftModel(guess, backend.sample, mtp_capacity, spec.vocab_size, cost, hidden_states, tap)
    return partial(hidden_states.run_and_store, forward), draft_model


def load_draft_model(settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> DraftModel:
    """Load a draft model, from `Settings.for_draft_model`."""
    spec = as_draft_model(spec, select_device(settings))
    backend, decoder = load_onto_backend(settings, spec, open_weights(settings, checkpoint, spec))
    capacity = plan_draft_capacity(settings, Footprint.of(spec, backend), Memory.of(backend.device))
    return DraftModel(compile_decoder(decoder, backend, capacity), backend.sample, capacity, spec.vocab_size)


def as_draft_model(spec: DecoderSpec, device: torch.device) -> DecoderSpec:
    """Return the spec in int8 on a CPU, which makes a draft model faster and hardly changes a guess."""
    return apply_recipe(spec, "int8") if device.type == "cpu" else spec


def open_weights(settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> Weights:
    """Return the checkpoint's weights, not read yet, or random ones for option.load_format=dummy."""
    START.begin("back end")
    converter = select_converter(settings)
    if settings.load_format == "dummy":
        return RandomWeights(spec, checkpoint.stated_dtype, select_device(settings), converter)
    return StoredWeights(checkpoint, spec, converter)


def load_onto_backend(
    settings: Settings, spec: DecoderSpec, weights: Weights, group: TensorParallelGroup | None = None
) -> tuple[Backend, Decoder]:
    """Select a back end, and copy the weights into its memory."""
    with explain_out_of_memory("checking the back end. Stop what else is using the GPU, or choose another"):
        backend = select_backend(settings, spec, weights.dtype).backend
    check_weights_fit(weight_bytes(spec, backend.float_weight_bytes), backend.device, weights_remedy(spec, backend))
    START.begin("weights")
    with (
        explain_out_of_memory(f"loading the weights. {weights_remedy(spec, backend)}"),
        open_weight_cache(weights, spec, backend) as rounded,
    ):
        decoder = assemble_decoder(weights, spec, backend, group, rounded)
    START.begin("KV cache")
    return backend, decoder


def measure_decoder(footprint: Footprint, settings: Settings, decoder: Decoder, backend: Backend) -> Footprint:
    with explain_out_of_memory(LARGEST_STEP):
        return with_measured_step(footprint, settings, partial(compile_decoder, decoder, backend), backend.sample)


def compile_decoder(decoder: Decoder, backend: Backend, capacity: Capacity, given_width: int = 0) -> Step:
    """Allocate the KV cache, and return the decoder's forward pass as a function from a batch to its logits."""
    with explain_out_of_memory(
        "setting up the KV cache and the graphs. Lower option.gpu_memory_utilization, option.kv_cache_tokens or "
        "option.max_rolling_batch_size"
    ):
        cache = backend.new_cache(decoder.spec.caches, capacity.pages)
        limits = replace(capacity.step_limits, given_width=given_width or decoder.spec.image_width)
        return backend.compile(partial(decoder.forward, cache=cache), limits)


def load_adapter(spec: DecoderSpec, upload: Callable[[dict[str, LoraDelta]], Adapter], folder: Path) -> LoadedAdapter:
    """Read a LoRA adapter, check it against the model, and put it on the device with `upload`."""
    adapter = PeftAdapter(folder)
    deltas = servable_deltas(adapter, spec)
    with explain_out_of_memory("loading it. Lower option.gpu_memory_utilization, to leave room for adapters"):
        return LoadedAdapter(
            upload(deltas), hash_deltas(deltas), adapts_vision=any(map(is_image_tensor, adapter.deltas))
        )
