"""Load a checkpoint into a runner that is ready for steps: on our decoder, or on transformers' own model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from utilities.checkpoint.multimodal import is_image_tensor
from utilities.checkpoint.reader import Checkpoint
from utilities.engine.capacity import Capacity, Footprint, Memory, leave_room_for_tower, plan_capacity
from utilities.engine.draft_model import DraftModel
from utilities.engine.measurement import warm_up_sampler, with_measured_step
from utilities.engine.mtp_draft import HiddenStateCache, MtpDraftModel, Tap
from utilities.engine.runners.decoder import DecoderRunner
from utilities.engine.runners.interface import Runner
from utilities.errors import DoesNotFitError, LoadError, RequestError, UnsupportedError, one_line
from utilities.fallback.dtype import loaded_bytes, stored_dtype
from utilities.fallback.matrices import Kernels
from utilities.fallback.model import TransformersModel
from utilities.fallback.runner import TransformersRunner
from utilities.kernels.batch import PAGE_TOKENS, Adapter
from utilities.kernels.interface import Backend, Step
from utilities.loading.backend_selection import select_backend, select_converter, select_device, select_sampler
from utilities.loading.draft_capacity import plan_draft_capacity, plan_mtp_head
from utilities.loading.matrix_kernels import select_kernels
from utilities.lora.peft import LoraDelta, PeftAdapter
from utilities.lora.registry import LoadedAdapter
from utilities.lora.serving import NEEDS_A_MERGE, fuse_deltas, hash_deltas, servable_deltas
from utilities.model.decoder import Decoder, TensorParallelGroup
from utilities.model.loading import assemble_decoder, assemble_mtp_head, weight_type
from utilities.model.parameters import active_weight_bytes, weight_bytes
from utilities.model.recipes import apply_recipe
from utilities.model.spec import DecoderSpec
from utilities.model.weight_cache import open_weight_cache
from utilities.model.weights import RandomWeights, StoredWeights, Weights
from utilities.settings import Settings
from utilities.system.timeline import START

if TYPE_CHECKING:
    from utilities.fallback.batching import BatchedModel

logger = logging.getLogger(__name__)

LARGEST_STEP = (
    "trying the largest step. Lower option.max_model_len, option.max_rolling_batch_size or "
    "option.max_rolling_batch_prefill_tokens"
)
DECODER_ONLY_OPTIONS = ("async_scheduling",)
# These need keys and values in pages.
PAGED_OPTIONS = (
    "enable_prefix_caching",
    "prefix_cache_tokens",
    "speculative_length",
    "speculative_tokens",
    "speculative_draft_model",
)
ACTIVATIONS_PER_HIDDEN_UNIT = 24  # an estimate for any transformers model: that of a gated MLP four times as wide


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to serve, and what the service needs to know about it."""

    runner: Runner
    capacity: Capacity
    backend: Backend | TransformersModel
    vocab_size: int
    load_adapter: Callable[[Path], LoadedAdapter]
    decoder_start: tuple[int, ...] = ()  # the decoder's first tokens, for an encoder-decoder model
    failure: Future[RequestError] = field(default_factory=Future)  # done once the model can never run another step
    close: Callable[[], None] = lambda: None
    mtp_head: DraftModel | None = None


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
    with _explain_out_of_memory("checking the back end. Stop what else is using the GPU, or choose another"):
        backend = select_backend(settings, spec, weights.dtype).backend
    check_weights_fit(weight_bytes(spec, backend.float_weight_bytes), backend.device, weights_remedy(spec, backend))
    START.begin("weights")
    with (
        _explain_out_of_memory(f"loading the weights. {weights_remedy(spec, backend)}"),
        open_weight_cache(weights, spec, backend) as rounded,
    ):
        decoder = assemble_decoder(weights, spec, backend, group, rounded)
    START.begin("KV cache")
    return backend, decoder


def measure_decoder(footprint: Footprint, settings: Settings, decoder: Decoder, backend: Backend) -> Footprint:
    with _explain_out_of_memory(LARGEST_STEP):
        return with_measured_step(footprint, settings, partial(compile_decoder, decoder, backend), backend.sample)


def compile_decoder(decoder: Decoder, backend: Backend, capacity: Capacity, given_width: int = 0) -> Step:
    """Allocate the KV cache, and return the decoder's forward pass as a function from a batch to its logits."""
    with _explain_out_of_memory(
        "setting up the KV cache and the graphs. Lower option.gpu_memory_utilization, option.kv_cache_tokens or "
        "option.max_rolling_batch_size"
    ):
        cache = backend.new_cache(decoder.spec.caches, capacity.pages)
        limits = replace(capacity.step_limits, given_width=given_width or decoder.spec.image_width)
        return backend.compile(partial(decoder.forward, cache=cache), limits)


def load_with_transformers(settings: Settings, checkpoint: Checkpoint) -> LoadedModel:
    """Load transformers' own model, to run in batches on our pages or, if it cannot, one sequence at a time."""
    START.begin("transformers' model")
    device = select_device(settings)
    kernels = _fallback_kernels(settings, checkpoint)
    remedy = "Lower option.dtype, or set option.quantize or option.device_map=auto"
    if settings.quantize:
        remedy = "Set option.device_map=auto, or allow it more memory"
    if not (settings.places_layers or settings.load_format == "dummy"):
        size = loaded_bytes(checkpoint, settings.dtype, kernels.quantize if kernels else None)
        check_weights_fit(size, device, f"They take {size / 1e9:.1f} GB. {remedy}")
    with _explain_out_of_memory(f"loading the weights. {remedy}"):
        model = TransformersModel(checkpoint, settings, device, kernels)
        batched = _try_batching(settings, model)
    _warn_about_ignored_options(settings, DECODER_ONLY_OPTIONS if batched else DECODER_ONLY_OPTIONS + PAGED_OPTIONS)
    footprint = Footprint(
        device=model.device,
        positions=model.positions,
        reachable_positions=model.reachable_positions,
        page_bytes=batched.page_bytes if batched else model.cache_bytes_per_token * PAGE_TOKENS,
        activation_bytes=ACTIVATIONS_PER_HIDDEN_UNIT * model.hidden_size * model.compute_dtype.itemsize,
        vocab_size=model.vocab_size,
    )
    sample = select_sampler(model.device, settings)
    if batched:
        with _explain_out_of_memory(LARGEST_STEP):
            footprint = with_measured_step(footprint, settings, lambda limits: batched.compile(limits.pages), sample)
    capacity = plan_capacity(settings, footprint, Memory.of(model.device))
    runner: Runner
    if batched:
        with _explain_out_of_memory("setting up the KV cache. Lower option.gpu_memory_utilization"):
            runner = DecoderRunner(batched.compile(capacity.pages), sample)
    else:
        warm_up_sampler(sample, torch.zeros(1, model.vocab_size, device=model.device))
        runner = TransformersRunner(model, sample)
        capacity = replace(capacity, kept_pages=0, draft_tokens=0)
    return LoadedModel(
        runner=runner,
        capacity=capacity,
        backend=model,
        vocab_size=model.vocab_size,
        load_adapter=_refuse_adapter,
        decoder_start=model.decoder_start,
    )


def load_adapter(spec: DecoderSpec, upload: Callable[[dict[str, LoraDelta]], Adapter], folder: Path) -> LoadedAdapter:
    """Read a LoRA adapter, check it against the model, and put it on the device with `upload`."""
    adapter = PeftAdapter(folder)
    deltas = servable_deltas(adapter, spec)
    with _explain_out_of_memory("loading it. Lower option.gpu_memory_utilization, to leave room for adapters"):
        return LoadedAdapter(
            upload(deltas), hash_deltas(deltas), adapts_vision=any(map(is_image_tensor, adapter.deltas))
        )


def check_weights_fit(size: int, device: torch.device, remedy: str) -> None:
    """Raise if the weights cannot fit. On a CPU, loading them would have the process killed without a word."""
    free = Memory.of(device).free
    if size > free:
        raise DoesNotFitError(f"The weights do not fit in the {max(free, 0) / 1e9:.1f} GB of free memory. {remedy}")


def weights_remedy(spec: DecoderSpec, backend: Backend) -> str:
    """Return the advice for weights that do not fit in memory."""
    if backend.dtype == torch.float32 and spec.quantization is None:
        remedy = "Lower option.dtype to fp16 or bf16"
    elif spec.quantization is None:
        remedy = "Set option.quantize, raise option.tensor_parallel_degree, or set option.device_map=auto"
    else:
        remedy = "Raise option.tensor_parallel_degree, or set option.device_map=auto"
    gigabytes = weight_bytes(spec, backend.float_weight_bytes) / 1e9
    return f"They take {gigabytes:.1f} GB in {weight_type(spec, backend.dtype)}. {remedy}"


def _refuse_adapter(folder: Path) -> LoadedAdapter:
    raise LoadError(f"This model runs on transformers, {NEEDS_A_MERGE}")


def _fallback_kernels(settings: Settings, checkpoint: Checkpoint) -> Kernels | None:
    """Return the kernels for the model's matrices, unless accelerate or a quantizer's own library holds those."""
    if not (settings.places_layers or "quantization_config" in checkpoint.config):
        return select_kernels(settings, stored_dtype(checkpoint))
    if settings.quantize:
        reason = "its layers are placed by accelerate" if settings.places_layers else "it is quantized already"
        logger.warning("option.quantize has no effect on this model, because %s.", reason)
    return None


def _try_batching(settings: Settings, model: TransformersModel) -> BatchedModel | None:
    # This imports transformers' modelling code, which takes seconds and which our decoder does not need.
    from utilities.fallback.batching import BatchedModel

    try:
        return BatchedModel(model, context=settings.max_model_len or model.positions)
    except UnsupportedError as reason:
        logger.warning("Requests to this model take turns, with no batching or prefix cache, because %s.", reason)
        return None


def _warn_about_ignored_options(settings: Settings, names: tuple[str, ...]) -> None:
    ignored = [f"option.{name}" for name in names if name in settings.model_fields_set and getattr(settings, name)]
    if ignored:
        logger.warning("With this model, these have no effect on transformers: %s", ", ".join(ignored))


@contextmanager
def _explain_out_of_memory(activity_and_remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DoesNotFitError(f"The GPU ran out of memory while {activity_and_remedy}") from error
