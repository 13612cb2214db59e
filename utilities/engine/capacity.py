"""How much the engine takes on: sequence length, batch size and KV pages."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch

from utilities.engine.kv_cache import pages_for
from utilities.errors import LoadError
from utilities.kernels.batch import PAGE_TOKENS, StepLimits
from utilities.kernels.gpu.graphs import bucket_sizes
from utilities.kernels.interface import Backend
from utilities.machine import available_memory
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings

logger = logging.getLogger(__name__)

KV_SHARE_OF_FREE_RAM = 0.5
PREFILL_TOKENS = {"cpu": 512, "cuda": 2048}  # enough to be bound by arithmetic, few enough not to stall streams
GUESSES = {"cpu": 5, "cuda": 0}  # a step with guesses cannot replay a CUDA graph
KEPT_RAM_BYTES = 1 << 30
GRAPHS_AND_LIBRARIES_BYTES = 512 << 20
SAMPLING_BYTES_PER_LOGIT = 64  # sorted and cumulative copies, some of them float64


@dataclass(frozen=True)
class Capacity:
    context: int  # the most tokens in one sequence, prompt included
    sequences: int
    prefill_tokens: int
    pages: int
    kept_pages: int = 0  # the most that the prefix cache keeps while nobody holds them
    draft_tokens: int = 0  # the most in one step

    @property
    def step_limits(self) -> StepLimits:
        return StepLimits(
            self.prefill_tokens + self.sequences, self.sequences, self.sequences * pages_for(self.context)
        )


@dataclass(frozen=True)
class Memory:
    free: int
    total: int

    @classmethod
    def of(cls, device: torch.device, sharing_the_machine: int = 1) -> Memory:
        if device.type != "cuda":
            return cls(available_memory() // sharing_the_machine, total=0)
        torch.cuda.empty_cache()
        return cls(*torch.cuda.mem_get_info(device))


@dataclass(frozen=True)
class Footprint:
    """What a loaded model asks of its device."""

    device: torch.device
    positions: int
    reachable_positions: float
    page_bytes: int
    activation_bytes: int  # per token of a step. Only one layer's are alive at a time
    vocab_size: int

    @classmethod
    def of(cls, spec: DecoderSpec, backend: Backend) -> Footprint:
        activations = (6 * spec.hidden_size + 2 * sum(spec.qkv_widths) + 3 * spec.mlp_size) * backend.dtype.itemsize
        page_bytes = backend.page_bytes(len(spec.layers), spec.head_shape)
        return cls(
            backend.device, spec.max_positions, spec.reachable_positions, page_bytes, activations, spec.vocab_size
        )


def plan_capacity(settings: Settings, model: Footprint, memory: Memory) -> Capacity:
    """`memory` is what the weights leave."""
    context = settings.max_model_len or model.positions
    if context > model.reachable_positions:
        raise LoadError(
            f"option.max_model_len is {context}, but the model has only {model.reachable_positions} positions"
        )
    sequences = settings.max_rolling_batch_size
    prefill_tokens = settings.max_rolling_batch_prefill_tokens or PREFILL_TOKENS[model.device.type]

    page_bytes = model.page_bytes
    if model.device.type == "cuda":
        usable = memory.free - _working_bytes(model, StepLimits(prefill_tokens + sequences, sequences, pages=0))
        budget = usable - round(memory.total * (1 - settings.gpu_memory_utilization))
        remedy = "Raise option.gpu_memory_utilization or lower option.max_rolling_batch_size"
    else:
        usable, budget = memory.free, int(memory.free * KV_SHARE_OF_FREE_RAM)
        remedy = "Raise option.kv_cache_tokens"
    if settings.kv_cache_tokens:
        pages, remedy = pages_for(settings.kv_cache_tokens), "Raise option.kv_cache_tokens"
        if pages * page_bytes > usable:
            fits = max(usable, 0) // page_bytes * PAGE_TOKENS
            raise LoadError(f"option.kv_cache_tokens is {settings.kv_cache_tokens}, but only {fits} fit in memory")
    else:
        pages = min(sequences * pages_for(context), max(budget, 0) // page_bytes)

    held = pages * PAGE_TOKENS
    if held < context:
        shortage = f"The KV cache holds {held} tokens, fewer than one sequence of {context}"
        if settings.max_model_len or not held:
            raise LoadError(f"{shortage}. {remedy}{', or lower option.max_model_len' if held else ''}")
        logger.warning("%s, so that is the limit per request. %s for more.", shortage, remedy)
    draft_tokens = GUESSES[model.device.type] if settings.speculative_tokens is None else settings.speculative_tokens
    kept_pages = _kept_pages(settings, model, context, pages)
    return Capacity(min(context, held), sequences, prefill_tokens, pages, kept_pages, draft_tokens)


def _kept_pages(settings: Settings, model: Footprint, context: int, pages: int) -> int:
    """A GPU's pages are paid for already. A CPU's take memory once they are used."""
    if not settings.enable_prefix_caching:
        return 0
    if settings.prefix_cache_tokens:
        return pages_for(settings.prefix_cache_tokens)
    return pages if model.device.type == "cuda" else max(KEPT_RAM_BYTES // model.page_bytes, pages_for(context))


def _working_bytes(model: Footprint, limits: StepLimits) -> int:
    """What a step needs beside the weights and the cache."""
    activations = 2 * limits.tokens * model.activation_bytes  # doubled for fragmentation
    kept_by_graphs = 2 * 4 * sum(bucket_sizes(limits.sequences))  # with adapters and without
    logit_bytes = limits.sampled * SAMPLING_BYTES_PER_LOGIT + kept_by_graphs
    return activations + logit_bytes * model.vocab_size + GRAPHS_AND_LIBRARIES_BYTES
