"""Keep each sequence's page table: fill it from the pool, the prefix cache or a parent, and give its pages back."""

from __future__ import annotations

from utilities.engine.cache.pages import PagePool, max_held_pages, new_page_table, pages_for
from utilities.engine.sequence import Sequence
from utilities.kernels.batch import PAGE_TOKENS

# Stands in a page table for a page behind the window. No kernel reads it, but it is a valid page to take an address of.
FREED_PAGE = 0


class KVCacheManager:
    """Decides which pages hold a sequence's tokens. The scheduler decides which sequences get any.

    If every layer has a sliding window, a sequence holds only the page that it is filling, the pages that the widest
    window covers before that one, and those of its next chunk. The window is counted from the start of the page, since
    that is where a beam, or a prompt that hits the prefix cache, takes over.
    """

    def __init__(self, pool: PagePool, window: int | None, max_prefill_tokens: int) -> None:
        self._pool = pool
        self._prefix_cache = pool.prefix_cache
        window = window or pool.size * PAGE_TOKENS  # without one, no sequence is longer than this
        self._window_pages = pages_for(window)
        self._max_held_pages = min(max_held_pages(window, max_prefill_tokens), pool.size)

    def count_spare_pages(self, sequences: list[Sequence]) -> int:
        """Return how many pages stay free once these sequences have all that they need, or a negative shortfall."""
        spare_pages = self._pool.free
        for sequence in sequences:
            may_lack_pages = len(sequence.tokens) >= len(sequence.pages) * PAGE_TOKENS  # which is quicker to find out
            if may_lack_pages and (missing_pages := sequence.missing_pages):
                spare_pages -= min(missing_pages, self._max_held_pages - len(sequence.held_pages))
        return spare_pages

    def max_end(self, sequence: Sequence) -> int:
        """Return the position that a sequence's next chunk can reach, within the pages that it may hold at once."""
        return (sequence.freed_pages + self._max_held_pages) * PAGE_TOKENS

    def advance(self, sequence: Sequence, end: int) -> None:
        """Count a sequence's tokens up to `end` as computed, and allocate their pages.

        The pages that they fill are offered to the prefix cache at once. They can be shared even within this step,
        because a layer stores all of a step's keys before any row reads them. A page that ends in a pending token
        is offered in the next step.
        """
        sequence.computed = end
        self._pool.grow(sequence.pages, end)
        known_pages = min(end, len(sequence.tokens)) // PAGE_TOKENS
        while self._prefix_cache.enabled and sequence.registered_pages < known_pages:
            index = sequence.registered_pages
            self._prefix_cache.cache_page(sequence.pages[index], sequence.page_hash(index))
            sequence.registered_pages += 1

    def reuse_cached_pages(self, sequence: Sequence, running: list[Sequence]) -> None:
        """Skip as much of a sequence as the prefix cache allows, and free the pages that it then has no use for."""
        if not self._prefix_cache.enabled:
            return
        hits, end = self._find_cached_pages(sequence)
        if not hits or not self._can_afford(sequence, hits, end, running):
            return
        self._pool.share(hits)  # first, since a release may evict
        full_pages = sequence.computed // PAGE_TOKENS
        self._pool.release(sequence.pages[full_pages:])
        del sequence.pages[full_pages:]
        sequence.cached_tokens += end * PAGE_TOKENS - sequence.computed
        sequence.computed = end * PAGE_TOKENS
        self.free_behind_window(sequence)
        sequence.pages.extend(hits)

    def share_pages(self, parent: Sequence, child: Sequence, tokens: int) -> None:
        """Start a beam from the pages that hold its parent's first `tokens`."""
        child.pages = parent.pages[: pages_for(tokens)]
        child.freed_pages = parent.freed_pages
        child.computed = tokens
        child.registered_pages = parent.registered_pages
        self._pool.share(child.held_pages)
        self.free_behind_window(child)

    def free_behind_window(self, sequence: Sequence) -> None:
        """Give back the pages that no later token of a sequence attends to. The prefix cache may still keep them.

        The sequence must not be in a step that has yet to run, whose earlier rows would read them.
        """
        first_needed = sequence.computed // PAGE_TOKENS - self._window_pages
        if first_needed <= sequence.freed_pages:
            return
        behind = slice(sequence.freed_pages, first_needed)
        self._pool.release(sequence.pages[behind])
        # This also fills a gap that was skipped.
        sequence.pages[behind] = new_page_table([FREED_PAGE]) * (first_needed - sequence.freed_pages)
        sequence.freed_pages = first_needed
        sequence.registered_pages = max(sequence.registered_pages, first_needed)

    def free(self, sequence: Sequence) -> None:
        """Give back all of a sequence's pages, so that it has nothing computed."""
        self._pool.release(sequence.held_pages)
        sequence.pages = new_page_table()
        sequence.freed_pages = 0
        sequence.computed = 0
        sequence.cached_tokens = 0
        sequence.registered_pages = 0

    def _find_cached_pages(self, sequence: Sequence) -> tuple[list[int], int]:
        """Return the cached pages that let a sequence skip furthest, and the index of the page that follows them.

        It can go on from any page if it has the window before that page, whatever became of the earlier ones. The
        search runs backwards, and a miss rules out every window that contains it.
        """
        first = sequence.computed // PAGE_TOKENS
        end = sequence.first_logits_position // PAGE_TOKENS  # a position whose logits are needed must be computed
        while True:
            start = max(end - self._window_pages, first)
            hits = self._prefix_cache.lookup(sequence.page_hash(index) for index in range(start, end))
            reached = start + len(hits)
            if reached == end or start == first:
                return hits, reached
            end = reached

    def _can_afford(self, sequence: Sequence, hits: list[int], end: int, running: list[Sequence]) -> bool:
        """Return whether a sequence can skip to page `end` and leave the running ones the pages that they count on.

        The pages that it leaves behind pay for those that it takes, unless another sequence shares them.
        """
        left_behind = sequence.pages[sequence.freed_pages : max(end - self._window_pages, 0)]
        still_in_use = sum(self._pool.ref_count(page) > 1 for page in left_behind)
        already_in_use = sum(self._pool.ref_count(page) > 0 for page in hits)
        cost = still_in_use - already_in_use
        return cost <= 0 or cost <= self.count_spare_pages(running)
