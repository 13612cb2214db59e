"""Keep each sequence's page table: fill it from the pool, the prefix cache or a parent, and give its pages back."""

from __future__ import annotations

from utilities.engine.kv_cache import PagePool, pages_for
from utilities.engine.sequence import Sequence
from utilities.kernels.batch import PAGE_TOKENS


class KVCacheManager:
    """Decides which pages hold a sequence's tokens. The scheduler decides which sequences get any."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._prefix_cache = pool.prefix_cache

    def count_spare_pages(self, sequences: list[Sequence]) -> int:
        """Return how many pages stay free once these sequences have all that they need, or a negative shortfall."""
        return self._pool.free - sum(sequence.missing_pages for sequence in sequences)

    def advance(self, sequence: Sequence, end: int) -> None:
        """Count a sequence's tokens up to `end` as computed, and allocate their pages.

        The pages that they fill are offered to the prefix cache at once. They can be shared even within this step,
        because a layer stores all of a step's keys before any row reads them.
        """
        sequence.computed = end
        self._pool.grow(sequence.pages, end)
        while self._prefix_cache.enabled and sequence.registered_pages < end // PAGE_TOKENS:
            index = sequence.registered_pages
            self._prefix_cache.cache_page(sequence.pages[index], sequence.page_hash(index))
            sequence.registered_pages += 1

    def reuse_cached_pages(self, sequence: Sequence) -> None:
        """Skip the next pages of a sequence that the prefix cache has, and free a partial page that one replaces."""
        if not self._prefix_cache.enabled:
            return
        first = sequence.computed // PAGE_TOKENS
        limit = sequence.first_sampled // PAGE_TOKENS  # a position whose logits are needed must be computed
        hits = self._prefix_cache.lookup(sequence.page_hash(index) for index in range(first, limit))
        if not hits:
            return
        end = first + len(hits)
        replaced = sequence.pages[first:end]
        sequence.pages[first:end] = self._pool.share(hits)
        self._pool.release(replaced)
        sequence.cached_tokens += end * PAGE_TOKENS - sequence.computed
        sequence.computed = end * PAGE_TOKENS

    def share_pages(self, parent: Sequence, child: Sequence, tokens: int) -> None:
        """Start a beam from the pages that hold its parent's first `tokens`."""
        child.pages = self._pool.share(parent.pages[: pages_for(tokens)])
        child.computed = tokens
        child.registered_pages = parent.registered_pages

    def free(self, sequence: Sequence) -> None:
        """Give back all of a sequence's pages, so that it has nothing computed."""
        self._pool.release(sequence.pages)
        sequence.computed = 0
        sequence.cached_tokens = 0
        sequence.registered_pages = 0
