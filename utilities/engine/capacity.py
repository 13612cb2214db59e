"""Size the engine from the options and the free memory: the context length, the batch and the KV cache."""

from __future__ import annotations

import logging
import math
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from utilities.engine.cache.hybrid import MIN_STATES, HybridCacheManager
from utilities.engine.cache.manager import KVCacheManager
from utilities.engine.cache.pages import PagePool, Windows, fit_pages_ahead, max_held_pages, pages_ahead_for, pages_for
from utilities.errors import DoesNotFitError, LoadError
from utilities.kernels.batch import PAGE_TOKENS, StepLimits
from utilities.kernels.cache import CacheLayout
from utilities.kernels.interface import Backend
from utilities.model.spec import DecoderSpec
from utilities.settings import MAX_DEFAULT_BATCH_SIZE, Settings
from utilities.system.machine import available_memory

logger = logging.getLogger(__name__)

# Enough prompt tokens in a step to be compute-bound, and few enough not to stall the sequences that are decoding.
DEFAULT_PREFILL_TOKENS = {"cpu": 512, "cuda": 2048}
DEFAULT_DRAFT_TOKENS = {"cpu": 5, "cuda": 0}  # a step with draft tokens cannot overlap the next
DRAFT_MODEL_TOKENS = 5  # the default with a draft model, on any device

KV_SHARE_OF_FREE_RAM = 0.5
PREFIX_CACHE_RAM_BYTES = 1 << 30
ASSURED_CONTEXT = 32768  # a vision tower or a draft head may take memory only from the context beyond this
CACHE_TOKENS_PER_SEQUENCE = 256  # on a GPU, the default batch has a sequence for this much of the KV cache
USEFUL_STATES_PER_SEQUENCE = 3  # of a hybrid: its own, and the snapshots near the ends of its prompt and its reply
# For the estimate of a step's memory, where it cannot be measured.
GRAPHS_AND_LIBRARIES_BYTES = 512 << 20
BYTES_PER_LOGIT = 8  # the head's result, the copy that graphs share, and the sampler's scores in fp32


@dataclass(frozen=True)
class Capacity:
    """The limits that the engine runs within. A page here is one in each cache group, and so spans all layers."""

    context: int  # the maximum length of a sequence, prompt included
    sequences: int  # the maximum number of sequences in a step
    prefill_tokens: int  # the maximum number of prompt tokens in a step
    pages: int  # the size of the KV cache
    kept_pages: int = 0  # the maximum number of unused pages in the prefix cache, which 0 turns off
    draft_tokens: int = 0  # the maximum number of draft tokens in a step
    windows: Windows = (None,)  # pages behind these are freed
    long_rope_after: int | None = None  # the length beyond which LongRoPE has a sequence computed again
    overlaps: bool = False  # whether a step is launched before the last one is recorded
    state_pages: int = 0  # how many of the pages one recurrent state takes
    longest_span: int = 0  # of tokens that see each other. A step goes past `prefill_tokens` to finish one
    page_bytes: int = 0

    @property
    def step_limits(self) -> StepLimits:
        return StepLimits(
            tokens=self.prefill_tokens + self.longest_span + self.sequences,
            sequences=self.sequences,
            pages=self.sequences * pages_for(self.context),
            groups=len(self.windows),
            state_pages=self.state_pages,
        )

    def new_kv_cache(self) -> KVCacheManager:
        """Return a manager for the cache, in whose pool any group can take any page."""
        pool = PagePool(self.pages * len(self.windows), max_kept=self.kept_pages * len(self.windows))
        if self.state_pages:
            return HybridCacheManager(pool, self.context, self.prefill_tokens, self.state_pages, self.long_rope_after)
        chunk_tokens = self.prefill_tokens + self.longest_span
        return KVCacheManager(pool, self.context, chunk_tokens, self.windows, self.long_rope_after)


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
    page_bytes: int  # over all layers, with any hidden states that are kept for multi-token prediction
    activation_bytes: int  # per token of a step, for one layer, since only one layer's are alive at a time
    vocab_size: int
    windows: Windows = (None,)  # these four are as in `Capacity`
    long_rope_after: int | None = None
    state_pages: int = 0
    longest_span: int = 0
    vision_bytes: int = 0  # what a vision tower will take, once there is an image
    step_bytes: int | None = None  # what the largest step was measured to take, beside the weights and the KV cache

    @classmethod
    def of(cls, spec: DecoderSpec, backend: Backend) -> Footprint:
        layout = CacheLayout(spec.caches)
        page_bytes = layout.groups * layout.page_sections * layout.section_size(backend.page_bytes)
        hidden_state_bytes = layout.groups * PAGE_TOKENS * spec.hidden_size * backend.dtype.itemsize if spec.mtp else 0
        return cls(
            device=backend.device,
            positions=spec.max_positions,
            reachable_positions=spec.reachable_positions,
            page_bytes=page_bytes + hidden_state_bytes,
            activation_bytes=spec.activation_width * backend.dtype.itemsize,
            vocab_size=spec.vocab_size,
            windows=layout.windows,
            long_rope_after=spec.long_rope_after,
            state_pages=layout.state_pages(page_bytes),
            longest_span=spec.images.longest_span if spec.images else 0,
            vision_bytes=spec.images.reserved_bytes if spec.images else 0,
        )

    @property
    def reserved_pages(self) -> int:
        """The pages that even one sequence needs beside those of its tokens."""
        return MIN_STATES * self.state_pages


def largest_capacity(settings: Settings, model: Footprint) -> Capacity:
    """Return the limits that the engine would have if memory were no concern, but with a KV cache of one page."""
    context = settings.max_model_len or model.positions
    if context > model.reachable_positions:
        raise LoadError(
            f"option.max_model_len is {context}, but the model has only {model.reachable_positions} positions"
        )
    prefill_tokens = settings.max_rolling_batch_prefill_tokens or DEFAULT_PREFILL_TOKENS[model.device.type]
    sequences = MAX_DEFAULT_BATCH_SIZE if _batch_follows_memory(settings, model) else settings.max_rolling_batch_size
    return Capacity(
        context,
        sequences,
        prefill_tokens,
        pages=1,
        windows=model.windows,
        state_pages=model.state_pages,
        longest_span=model.longest_span,
    )


def plan_capacity(settings: Settings, model: Footprint, memory: Memory, *, warns: bool = True) -> Capacity:
    """Return the engine's limits, given the memory that is free once the weights are loaded."""
    largest = largest_capacity(settings, model)
    context, sequences, prefill_tokens = largest.context, largest.sequences, largest.prefill_tokens
    draft_tokens = settings.draft_tokens
    if draft_tokens is None:
        draft_tokens = (
            DRAFT_MODEL_TOKENS if settings.speculative_draft_model else DEFAULT_DRAFT_TOKENS[model.device.type]
        )
    pages = _plan_pages(settings, model, memory, replace(largest, draft_tokens=draft_tokens))
    if _batch_follows_memory(settings, model):
        tokens_each = min(CACHE_TOKENS_PER_SEQUENCE, context) + model.state_pages * PAGE_TOKENS
        affordable = pages * PAGE_TOKENS // tokens_each
        sequences = min(max(affordable, settings.max_rolling_batch_size), sequences)
    return replace(
        largest,
        context=_fit_context(settings, model, context, prefill_tokens, max(pages - model.reserved_pages, 0), warns),
        sequences=sequences,
        pages=pages,
        kept_pages=_plan_kept_pages(settings, model, context, pages),
        draft_tokens=draft_tokens,
        long_rope_after=model.long_rope_after,
        page_bytes=model.page_bytes,
    )


def leave_room_for_tower(settings: Settings, model: Footprint, memory: Memory) -> Memory:
    """Return the memory that is left beside a vision tower, or all of it if text cannot do without the tower's part."""
    if not model.vision_bytes:
        return memory
    context_alone = plan_capacity(settings, model, memory, warns=False).context
    rest = replace(memory, free=memory.free - model.vision_bytes)
    with suppress(LoadError):
        if plan_capacity(settings, model, rest, warns=False).context >= min(context_alone, ASSURED_CONTEXT):
            return rest
    logger.warning(
        "Images may fail, since the KV cache needs the %.1f GB that would be set aside for the vision tower. "
        "Lower option.max_model_len or option.kv_cache_tokens.",
        model.vision_bytes / 1e9,
    )
    return memory


def _batch_follows_memory(settings: Settings, model: Footprint) -> bool:
    return model.device.type == "cuda" and "max_rolling_batch_size" not in settings.model_fields_set


def _plan_pages(settings: Settings, model: Footprint, memory: Memory, largest: Capacity) -> int:
    """Return the size of the KV cache.

    It is option.kv_cache_tokens if that is set, with room for one sequence's states. Otherwise it takes its share of
    the memory, but no more than a full batch of the longest sequences can use.
    """
    usable_bytes = memory.free - settings.reserved_memory
    if model.device.type == "cuda":
        usable_bytes -= model.step_bytes or _estimate_step_bytes(model, largest.step_limits)
        default_bytes = usable_bytes - round(memory.total * (1 - settings.gpu_memory_utilization))
    else:
        default_bytes = int(usable_bytes * KV_SHARE_OF_FREE_RAM)
    default_bytes = int(default_bytes * settings.kv_cache_share)

    if not settings.kv_cache_tokens:
        useful_pages = _count_useful_pages(model, largest.sequences, largest.context, largest.prefill_tokens)
        useful_states = USEFUL_STATES_PER_SEQUENCE * largest.sequences + largest.draft_tokens
        return min(useful_pages + useful_states * model.state_pages, max(default_bytes, 0) // model.page_bytes)
    pages = pages_for(settings.kv_cache_tokens)
    max_pages = max(usable_bytes // model.page_bytes - model.reserved_pages, 0)
    if pages > max_pages:
        raise DoesNotFitError(
            f"option.kv_cache_tokens is {settings.kv_cache_tokens}, but only {max_pages * PAGE_TOKENS} fit in memory"
        )
    return pages + model.reserved_pages


def _count_useful_pages(model: Footprint, sequences: int, context: int, prefill_tokens: int) -> int:
    """Return how many pages a full batch of the longest sequences can hold at once.

    With a sliding window it is still at least one whole sequence, so that the prefix cache can keep a prompt's start.
    """
    held_pages = max_held_pages(model.windows, context, pages_ahead_for(prefill_tokens))
    return max(math.ceil(sequences * held_pages / len(model.windows)), pages_for(context))


def _fit_context(
    settings: Settings, model: Footprint, context: int, prefill_tokens: int, pages: int, warns: bool
) -> int:
    """Return a context length at which one sequence fits in the KV cache, as the scheduler requires.

    A group with a sliding window needs only that and one more page, and leaves the rest of its share to the others. If
    the model's own length does not fit, it is cut down with a warning. One that option.max_model_len asks for is not.
    """
    windows, cache_tokens, pool_pages = model.windows, pages * PAGE_TOKENS, pages * len(model.windows)
    if context <= cache_tokens:
        return context
    shortage = f"The KV cache holds {cache_tokens} tokens, fewer than one sequence of {context}"
    if model.device.type == "cuda" and not settings.kv_cache_tokens:
        remedy = "Raise option.gpu_memory_utilization or lower option.max_rolling_batch_size"
    elif cache_tokens == 0:
        remedy = "The model does not fit, since its weights leave no memory. Set option.quantize, or allow it more"
    else:
        remedy = "Raise option.kv_cache_tokens"
    if chunk_tokens := fit_pages_ahead(windows, context, prefill_tokens, pool_pages) * PAGE_TOKENS:
        if warns and chunk_tokens < prefill_tokens:
            message = "Beside the sliding window, the KV cache has room for only %d prompt tokens a step. %s."
            logger.warning(message, chunk_tokens, remedy)
        return context
    if (widest := max(window or context for window in windows)) < context:
        shortage += f" or its sliding window of {widest} and one more page"
    if cache_tokens == 0:
        raise DoesNotFitError(f"{shortage}. {remedy}")
    if settings.max_model_len:
        raise DoesNotFitError(f"{shortage}. {remedy}, or lower option.max_model_len")
    count_held = partial(max_held_pages, windows, pages_ahead=pages_ahead_for(prefill_tokens))
    limit = bisect_right(range(1, context), pool_pages, key=count_held)
    if warns:
        with_windows = " with the sliding windows" if any(windows) else ""
        logger.warning("%s, so the limit per request is %d%s. %s for more.", shortage, limit, with_windows, remedy)
    return limit


def _plan_kept_pages(settings: Settings, model: Footprint, context: int, pages: int) -> int:
    """Return how many unused pages the prefix cache may keep.

    A GPU's pages are allocated whether they are used or not, so it may keep them all. A CPU's take RAM only once they
    are written, so there the default is a fixed size, or one sequence if that is more.
    """
    if not settings.enable_prefix_caching:
        return 0
    if settings.prefix_cache_tokens:
        return pages_for(settings.prefix_cache_tokens) + model.reserved_pages
    if model.device.type == "cuda":
        return pages
    return max(PREFIX_CACHE_RAM_BYTES // model.page_bytes, pages_for(context) + model.reserved_pages)


def _estimate_step_bytes(model: Footprint, limits: StepLimits) -> int:
    """Estimate the GPU memory that the largest step needs. `djl-llm doctor` has no weights to measure it with."""
    activation_bytes = 2 * limits.tokens * model.activation_bytes  # doubled for fragmentation
    return activation_bytes + limits.sampled * model.vocab_size * BYTES_PER_LOGIT + GRAPHS_AND_LIBRARIES_BYTES
