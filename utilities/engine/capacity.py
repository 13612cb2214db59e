"""How much the engine takes on: sequence length, batch size and KV pages."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch

from utilities.engine.pages import pages_for
from utilities.errors import LoadError
from utilities.kernels.interface import PAGE_TOKENS, Backend
from utilities.machine import available_memory
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings

logger = logging.getLogger(__name__)

KV_SHARE_OF_FREE_MEMORY = 0.5


@dataclass(frozen=True)
class Capacity:
    context: int  # the most tokens in one sequence, prompt included
    sequences: int
    prefill_tokens: int
    pages: int

    @property
    def step_tokens(self) -> int:
        return self.prefill_tokens + self.sequences


def plan_capacity(settings: Settings, spec: DecoderSpec, backend: Backend) -> Capacity:
    """Call this once the weights are loaded: the cache is sized from the memory that they leave."""
    context = settings.max_model_len or spec.max_positions
    if context > spec.max_positions and not spec.extrapolates:
        raise LoadError(f"option.max_model_len is {context}, but the model has only {spec.max_positions} positions")

    page_bytes = backend.page_bytes(spec.layers, spec.attention)
    free = torch.cuda.mem_get_info(backend.device)[0] if backend.device.type == "cuda" else available_memory()
    if settings.kv_cache_tokens:
        pages = pages_for(settings.kv_cache_tokens)
        if pages * page_bytes > free:
            fits = free // page_bytes * PAGE_TOKENS
            raise LoadError(f"option.kv_cache_tokens is {settings.kv_cache_tokens}, but only {fits} fit in memory")
    else:
        affordable = int(free * KV_SHARE_OF_FREE_MEMORY) // page_bytes
        pages = min(settings.max_rolling_batch_size * pages_for(context), affordable)

    held = pages * PAGE_TOKENS
    if held < context:
        shortage = f"The KV cache holds {max(held, 0)} tokens, fewer than one sequence of {context}"
        if settings.max_model_len or held <= 0:
            raise LoadError(f"{shortage}. Lower option.max_model_len, raise option.kv_cache_tokens or free some memory")
        logger.warning("%s, so that is the limit per request. Raise option.kv_cache_tokens for more.", shortage)
    return Capacity(
        min(context, held), settings.max_rolling_batch_size, settings.max_rolling_batch_prefill_tokens, pages
    )
