"""Load transformers' own model into a runner, for a checkpoint that our decoder cannot run."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from utilities.checkpoint.reader import Checkpoint
from utilities.engine.capacity import Footprint, Memory, plan_capacity
from utilities.engine.measurement import warm_up_sampler, with_measured_step
from utilities.engine.runners.decoder import DecoderRunner
from utilities.engine.runners.interface import Runner
from utilities.errors import LoadError, UnsupportedError
from utilities.fallback.dtype import loaded_bytes, stored_dtype
from utilities.fallback.matrices import Kernels
from utilities.fallback.model import TransformersModel
from utilities.fallback.runner import TransformersRunner
from utilities.kernels.batch import PAGE_TOKENS
from utilities.loading.backend_selection import select_device, select_sampler
from utilities.loading.loaded_model import LoadedModel
from utilities.loading.matrix_kernels import select_kernels
from utilities.loading.memory import LARGEST_STEP, check_weights_fit, explain_out_of_memory
from utilities.lora.registry import LoadedAdapter
from utilities.lora.serving import NEEDS_A_MERGE
from utilities.settings import Settings
from utilities.system.timeline import START

if TYPE_CHECKING:
    from utilities.fallback.batching import BatchedModel

logger = logging.getLogger(__name__)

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
    with explain_out_of_memory(f"loading the weights. {remedy}"):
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
        with explain_out_of_memory(LARGEST_STEP):
            footprint = with_measured_step(footprint, settings, lambda limits: batched.compile(limits.pages), sample)
    capacity = plan_capacity(settings, footprint, Memory.of(model.device))
    runner: Runner
    if batched:
        with explain_out_of_memory("setting up the KV cache. Lower option.gpu_memory_utilization"):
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
