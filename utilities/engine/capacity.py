"""Size the engine from the options and the free memory: the context length, the batch and the KV cache."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch

from utilities.engine.kv_cache import max_held_pages, pages_for
from utilities.errors import LoadError
from utilities.kernels.batch import PAGE_TOKENS, StepLimits
from utilities.kernels.gpu.graphs import bucket_sizes
from utilities.kernels.interface import Backend
from utilities.machine import available_memory
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings

logger = logging.getLogger(__name__)

# Enough prompt tokens in a step to be compute-bound, and few enough not to stall the sequences that are decoding.
DEFAULT_PREFILL_TOKENS = {"cpu": 512, "cuda": 2048}
DEFAULT_DRAFT_TOKENS = {"cpu": 5, "cuda": 0}  # a step with draft tokens cannot replay a CUDA graph
DRAFT_MODEL_TOKENS = 5  # the default with a draft model, on any device

KV_SHARE_OF_FREE_RAM = 0.5
PREFIX_CACHE_RAM_BYTES = 1 << 30
GRAPHS_AND_LIBRARIES_BYTES = 512 << 20
SAMPLING_BYTES_PER_LOGIT = 64  # sorted and cumulative copies, some of them float64


@dataclass(frozen=True)
class Capacity:
    """The limits that the engine runs within."""

    context: int  # the maximum length of a sequence, prompt included
    sequences: int  # the maximum number of sequences in a step
    prefill_tokens: int  # the maximum number of prompt tokens in a step
    pages: int  # the size of the KV cache
    kept_pages: int = 0  # the maximum number of unused pages in the prefix cache, which 0 turns off
    draft_tokens: int = 0  # the maximum number of draft tokens in a step
    window: int | None = None  # the widest sliding window, if every layer has one: pages behind it are freed
    long_rope_after: int | None = None  # the length beyond which LongRoPE has a sequence computed again

    @property
    def step_limits(self) -> StepLimits:
        return StepLimits(
            tokens=self.prefill_tokens + self.sequences,
            sequences=self.sequences,
            pages=self.sequences * pages_for(self.context),
        )


@dataclass(frozen=True)
class Memory:
    """A device's memory, in bytes."""

    free: int
    total: int  # used only for a GPU, and 0 for a CPU

    @classmethod
    def of(cls, device: torch.device, local_ranks: int = 1) -> Memory:
        """Measure a device. The tensor-parallel ranks on one machine get equal shares of its RAM."""
        if device.type != "cuda":
            return cls(free=available_memory() // local_ranks, total=0)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return cls(free, total)


@dataclass(frozen=True)
class Footprint:
    """What capacity planning needs to know about a model."""

    device: torch.device
    positions: int  # the context length that the config states
    reachable_positions: float  # the longest context that the model can compute, which may be infinite
    page_bytes: int  # over all layers
    activation_bytes: int  # per token of a step, for one layer, since only one layer's are alive at a time
    vocab_size: int
    window: int | None = None  # these two are as in `Capacity`
    long_rope_after: int | None = None

    @classmethod
    def of(cls, spec: DecoderSpec, backend: Backend) -> Footprint:
        activation_width = 6 * spec.hidden_size + 2 * sum(spec.qkv_widths) + 3 * spec.mlp_size
        if spec.experts:  # a token has a row for each expert that it goes to
            activation_width += spec.experts.routing.top_k * (3 * spec.experts.mlp_size + 3 * spec.hidden_size)
        return cls(
            device=backend.device,
            positions=spec.max_positions,
            reachable_positions=spec.reachable_positions,
            page_bytes=backend.page_bytes(spec.cached_layers, spec.head_shape),
            activation_bytes=activation_width * backend.dtype.itemsize,
            vocab_size=spec.vocab_size,
            window=spec.max_window,
            long_rope_after=spec.long_rope_after,
        )


def plan_capacity(settings: Settings, model: Footprint, memory: Memory) -> Capacity:
    """Return the engine's limits, given the memory that is free once the weights are loaded."""
    context = settings.max_model_len or model.positions
    if context > model.reachable_positions:
        raise LoadError(
            f"option.max_model_len is {context}, but the model has only {model.reachable_positions} positions"
        )
    prefill_tokens = settings.max_rolling_batch_prefill_tokens or DEFAULT_PREFILL_TOKENS[model.device.type]
    draft_tokens = settings.draft_tokens
    if draft_tokens is None:
        draft_tokens = (
            DRAFT_MODEL_TOKENS if settings.speculative_draft_model else DEFAULT_DRAFT_TOKENS[model.device.type]
        )
    pages = _plan_pages(settings, model, memory, context, prefill_tokens)
    return Capacity(
        context=_fit_context(settings, model, context, prefill_tokens, cache_tokens=pages * PAGE_TOKENS),
        sequences=settings.max_rolling_batch_size,
        prefill_tokens=prefill_tokens,
        pages=pages,
        kept_pages=_plan_kept_pages(settings, model, context, pages),
        draft_tokens=draft_tokens,
        window=model.window,
        long_rope_after=model.long_rope_after,
    )


def _plan_pages(settings: Settings, model: Footprint, memory: Memory, context: int, prefill_tokens: int) -> int:
    """Return the size of the KV cache.

    It is option.kv_cache_tokens if that is set. Otherwise it takes its share of the memory, but no more than a full
    batch of the longest sequences can use.
    """
    sequences = settings.max_rolling_batch_size
    if model.device.type == "cuda":
        usable_bytes = memory.free - _gpu_step_bytes(model, sequences, prefill_tokens)
        default_bytes = usable_bytes - round(memory.total * (1 - settings.gpu_memory_utilization))
    else:
        usable_bytes = memory.free
        default_bytes = int(memory.free * KV_SHARE_OF_FREE_RAM)

    if not settings.kv_cache_tokens:
        useful_pages = _count_useful_pages(model, sequences, context, prefill_tokens)
        return min(useful_pages, max(default_bytes, 0) // model.page_bytes)
    pages = pages_for(settings.kv_cache_tokens)
    max_pages = max(usable_bytes, 0) // model.page_bytes
    if pages > max_pages:
        raise LoadError(
            f"option.kv_cache_tokens is {settings.kv_cache_tokens}, but only {max_pages * PAGE_TOKENS} fit in memory"
        )
    return pages


def _count_useful_pages(model: Footprint, sequences: int, context: int, prefill_tokens: int) -> int:
    """Return how many pages a full batch of the longest sequences can hold at once.

    With a sliding window it is still at least one whole sequence, so that the prefix cache can keep a prompt's start.
    """
    whole_sequence = pages_for(context)
    if model.window is None:
        return sequences * whole_sequence
    held_pages = min(whole_sequence, max_held_pages(model.window, prefill_tokens))
    return max(sequences * held_pages, whole_sequence)


def _fit_context(settings: Settings, model: Footprint, context: int, prefill_tokens: int, cache_tokens: int) -> int:
    """Return a context length at which one sequence fits in the KV cache, as the scheduler requires.

    Any length fits if the cache has a page more than the sliding window takes. Otherwise the model's own length is cut
    down with a warning. A length that option.max_model_len asks for is not.
    """
    if context <= cache_tokens:
        return context
    shortage = f"The KV cache holds {cache_tokens} tokens, fewer than one sequence of {context}"
    if model.device.type == "cuda" and not settings.kv_cache_tokens:
        remedy = "Raise option.gpu_memory_utilization or lower option.max_rolling_batch_size"
    else:
        remedy = "Raise option.kv_cache_tokens"
    if model.window is not None and model.window < context:
        chunk_tokens = cache_tokens - pages_for(model.window) * PAGE_TOKENS
        if chunk_tokens > 0:
            if chunk_tokens < prefill_tokens:
                message = "Beside the sliding window, the KV cache has room for only %d prompt tokens a step. %s."
                logger.warning(message, chunk_tokens, remedy)
            return context
        shortage += f" or its sliding window of {model.window} and one more page"
    if cache_tokens == 0:
        raise LoadError(f"{shortage}. {remedy}")
    if settings.max_model_len:
        raise LoadError(f"{shortage}. {remedy}, or lower option.max_model_len")
    logger.warning("%s, so that is the limit per request. %s for more.", shortage, remedy)
    return cache_tokens


def _plan_kept_pages(settings: Settings, model: Footprint, context: int, pages: int) -> int:
    """Return how many unused pages the prefix cache may keep.

    A GPU's pages are allocated whether they are used or not, so it may keep them all. A CPU's take RAM only once they
    are written, so there the default is a fixed size, or one sequence if that is more.
    """
    if not settings.enable_prefix_caching:
        return 0
    if settings.prefix_cache_tokens:
        return pages_for(settings.prefix_cache_tokens)
    if model.device.type == "cuda":
        return pages
    return max(PREFIX_CACHE_RAM_BYTES // model.page_bytes, pages_for(context))


def _gpu_step_bytes(model: Footprint, sequences: int, prefill_tokens: int) -> int:
    """Estimate the memory that the largest step needs, beside the weights and the KV cache."""
    limits = StepLimits(tokens=prefill_tokens + sequences, sequences=sequences, pages=0)
    activation_bytes = 2 * limits.tokens * model.activation_bytes  # doubled for fragmentation
    sampling_bytes = limits.sampled * model.vocab_size * SAMPLING_BYTES_PER_LOGIT
    # Every CUDA graph holds on to its logits, and each batch size has two graphs: with adapters and without.
    graph_logit_bytes = 2 * sum(bucket_sizes(sequences)) * model.vocab_size * torch.float32.itemsize
    return activation_bytes + sampling_bytes + graph_logit_bytes + GRAPHS_AND_LIBRARIES_BYTES
