"""Plan the memory of a draft model, and of a checkpoint's own head for multi-token prediction."""

from __future__ import annotations

import logging
from dataclasses import replace

from utilities.engine.capacity import ASSURED_CONTEXT, Capacity, Footprint, Memory, plan_capacity
from utilities.errors import LoadError
from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.interface import Backend
from utilities.model.parameters import weight_bytes
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings

logger = logging.getLogger(__name__)

MAX_DRAFT_CONTEXT = 16384  # a longer sequence gets no guesses, so that the draft model's KV cache stays small
MAX_DRAFT_SHARE_OF_MEMORY = 0.05  # for that cache
DRAFT_MODEL_STATES = 16  # of a hybrid: a few sequences' own, one for each guess, and some snapshots


def plan_draft_capacity(settings: Settings, footprint: Footprint, memory: Memory) -> Capacity:
    """Return a draft model's limits. Its KV cache holds up to two of its longest sequences."""
    lengths = [footprint.positions, footprint.long_rope_after, settings.max_model_len, MAX_DRAFT_CONTEXT]
    context = min(filter(None, lengths))
    affordable_pages = max(int(memory.free * MAX_DRAFT_SHARE_OF_MEMORY) // footprint.page_bytes, 1)
    cache_tokens = min(2 * context, affordable_pages * PAGE_TOKENS)
    with_states = cache_tokens + DRAFT_MODEL_STATES * footprint.state_pages * PAGE_TOKENS
    limits = {"max_model_len": min(context, cache_tokens), "kv_cache_tokens": with_states, "max_rolling_batch_size": 1}
    return plan_capacity(settings.model_copy(update=limits), footprint, memory)


def plan_mtp_head(
    settings: Settings, spec: DecoderSpec, backend: Backend, model: Footprint, memory: Memory
) -> tuple[Capacity, Capacity] | None:
    """Return the model's limits beside its head, and the head's own, or None if it has no head or no room for it.

    `model` and `memory` are as `plan_capacity` takes them for the model alone.
    """
    if spec.mtp is None:
        return None
    context_alone = plan_capacity(settings, model, memory, warns=False).context
    model = replace(model, page_bytes=Footprint.of(spec, backend).page_bytes)  # with the hidden states
    head = Footprint.of(spec.mtp_spec, backend)
    memory = replace(memory, free=memory.free - mtp_weight_bytes(spec, backend))
    try:
        head_capacity = plan_draft_capacity(settings, head, memory)
        memory = replace(memory, free=memory.free - head_capacity.pages * head.page_bytes)
        capacity = plan_capacity(settings, model, memory, warns=False)
    except LoadError:
        capacity = None
    if capacity is None or capacity.context < min(context_alone, ASSURED_CONTEXT):
        logger.warning("The head for multi-token prediction is left out, since the KV cache needs the memory.")
        return None
    if capacity.context < context_alone:
        logger.warning(
            "The head for multi-token prediction takes memory that would allow %d tokens per request. "
            "option.speculative_tokens=0 leaves it out.",
            context_alone,
        )
    return plan_capacity(settings, model, memory), head_capacity


def mtp_weight_bytes(spec: DecoderSpec, backend: Backend) -> int:
    """Estimate the memory that the head's own weights take."""
    with_head, alone = (weight_bytes(each, backend.float_weight_bytes) for each in (spec, replace(spec, mtp=None)))
    return with_head - alone
