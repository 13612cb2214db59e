"""Load a model that pools into an engine: on our trunk, or on transformers' own model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from utilities.checkpoint.reader import Checkpoint
from utilities.engine.cache.pages import pages_for
from utilities.engine.capacity import Capacity, Footprint, Memory, plan_capacity
from utilities.engine.engine import Engine
from utilities.engine.pooling import TableSizes
from utilities.engine.runners.pooling import Pooler, TrunkRunner
from utilities.fallback.dtype import loaded_bytes, stored_dtype
from utilities.fallback.pooling import PaddedModel, PaddedRunner
from utilities.loading.backend_selection import select_device
from utilities.loading.decoder import load_onto_backend, open_weights
from utilities.loading.matrix_kernels import select_kernels
from utilities.loading.memory import check_weights_fit
from utilities.model.loading import weight_type
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings
from utilities.system.timeline import START

# On a CPU our trunk is fastest while a step's activations stay in the caches. Padding needs more texts to choose from.
STEP_TOKENS = {"cpu": 320, "cuda": 16384}
PADDED_STEP_TOKENS = {"cpu": 1024, "cuda": 16384}


def load_trunk(
    settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec, pool: Pooler, context: int
) -> tuple[Engine, str]:
    """Return an engine for texts of up to `context` tokens, and its description for the log."""
    backend, decoder = load_onto_backend(settings, spec, open_weights(settings, checkpoint, spec))
    footprint = replace(Footprint.of(spec, backend), positions=context, vocab_size=spec.hidden_size)
    capacity = _plan_capacity(settings, footprint, STEP_TOKENS, whole_texts=spec.is_bidirectional)
    cache = backend.new_cache(spec.caches, capacity.pages)
    limits = replace(capacity.step_limits, samples_every_row=not pool.reads_only_last_token)
    runner = TrunkRunner(backend.compile(partial(decoder.forward, cache=cache), limits), pool, spec.padding_id)
    sizes = TableSizes(spec.vocab_size, spec.token_types)
    description = f"{backend.description}, {weight_type(spec, backend.dtype)} weights"
    return Engine(runner, sizes, capacity, settings.request_timeout), description


def load_padded_model(
    settings: Settings, checkpoint: Checkpoint, pool: Pooler | None, answer_ids: tuple[int, ...]
) -> PaddedModel:
    """Load transformers' model, with its matrices on our kernels where those are faster."""
    START.begin("transformers' model")
    device, size = select_device(settings), loaded_bytes(checkpoint, settings.dtype, settings.quantize)
    check_weights_fit(size, device, f"They take at least {size / 1e9:.1f} GB")
    kernels = select_kernels(settings, torch.float32 if device.type == "cpu" else stored_dtype(checkpoint))
    return PaddedModel(checkpoint, settings, device, kernels, pool, answer_ids)


def padded_engine(settings: Settings, model: PaddedModel, context: int) -> Engine:
    """Return an engine for transformers' model. That keeps nothing between steps, so its pages are only numbers."""
    footprint = Footprint(model.device, context, context, page_bytes=1, activation_bytes=0, vocab_size=0)
    capacity = _plan_capacity(settings, footprint, PADDED_STEP_TOKENS, whole_texts=True)
    return Engine(PaddedRunner(model), model.sizes, capacity, settings.request_timeout)


def _plan_capacity(settings: Settings, model: Footprint, default_tokens: dict[str, int], whole_texts: bool) -> Capacity:
    """Plan as for generation, but with no prefix cache, and with only the pages that one step's texts need."""
    step_tokens = settings.max_rolling_batch_prefill_tokens or default_tokens[model.device.type]
    options = {"max_rolling_batch_prefill_tokens": step_tokens, "kv_cache_tokens": None}
    capacity = plan_capacity(settings.model_copy(update=options), model, Memory.of(model.device))
    useful_pages = pages_for(capacity.context + step_tokens) + capacity.sequences * (1 + model.reserved_pages)
    return replace(
        capacity,
        pages=min(capacity.pages, useful_pages),
        kept_pages=0,
        draft_tokens=0,
        longest_span=capacity.context if whole_texts else 0,
    )
