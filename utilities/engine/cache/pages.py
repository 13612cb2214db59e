"""Count how many pages of the KV cache a sequence needs, and allocate them from a pool."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import TypeAlias

from utilities.engine.cache.prefix_cache import PrefixCache
from utilities.kernels.batch import PAGE_TOKENS

Windows: TypeAlias = tuple[int | None, ...]  # the sliding window of each group of layers, if it has one


def pages_for(tokens: int) -> int:
    """Return how many pages it takes to hold this many tokens."""
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


def pages_ahead_for(chunk_tokens: int) -> int:
    """Return how many pages beyond its window a sequence needs for a chunk, which may start in the middle of one."""
    return pages_for(chunk_tokens) + 1


def max_held_pages(windows: Windows, context: int, pages_ahead: int) -> int:
    """Return how many pages one sequence holds at most, in all groups, if those behind the windows are freed."""
    return sum(min(pages_for(context), pages_for(window or context) + pages_ahead) for window in windows)


def fit_pages_ahead(windows: Windows, context: int, chunk_tokens: int, pool_pages: int) -> int:
    """Return how many of a chunk's pages fit in a pool beside the longest sequence. With 0, that cannot finish."""
    counts = range(pages_ahead_for(chunk_tokens), 0, -1)
    return next((count for count in counts if max_held_pages(windows, context, count) <= pool_pages), 0)


class PagePool:
    """Hands out reference-counted pages.

    A page is in use by some sequences, or kept by the prefix cache in case its tokens come again, or empty. Kept pages
    count as free, since they are evicted when the empty ones run out. With `max_kept` 0, the prefix cache is off.
    """

    def __init__(self, size: int, max_kept: int = 0) -> None:
        self.size = size
        self.prefix_cache = PrefixCache(max_kept)
        # A stack, so that recently used pages are used again and the others never become resident in RAM.
        self._empty = list(reversed(range(size)))
        self._ref_counts = [0] * size

    @property
    def free(self) -> int:
        return len(self._empty) + self.prefix_cache.kept

    @property
    def kept(self) -> int:
        return self.prefix_cache.kept

    def ref_count(self, page: int) -> int:
        return self._ref_counts[page]

    def grow(self, pages: array[int], length: int) -> bool:
        """Append pages to a table until it has this length. If too few are free, append none and return False."""
        missing = length - len(pages)
        if missing <= 0:
            return True
        if missing > self.free:
            return False
        self._evict(missing - len(self._empty))
        new_pages = [self._empty.pop() for _ in range(missing)]
        self.share(new_pages)
        pages.extend(new_pages)
        return True

    def share(self, pages: Sequence[int]) -> None:
        """Add a reference to each of these pages."""
        for page in pages:
            self._ref_counts[page] += 1
            self.prefix_cache.mark_used(page)

    def release(self, pages: Sequence[int]) -> None:
        """Drop a reference to each of these pages.

        The last page goes first, so that a prefix stays in the cache for longer than the tokens that follow it.
        """
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self.prefix_cache:
                self.prefix_cache.mark_unused(page)
            else:
                self._empty.append(page)
        self._evict(self.prefix_cache.kept - self.prefix_cache.max_kept)

    def drop_kept_page(self, page_hash: bytes) -> None:
        """Evict the page with this hash, if the prefix cache has it and no sequence uses it."""
        for page in self.prefix_cache.lookup([page_hash]):
            if not self._ref_counts[page]:
                self._empty.append(self.prefix_cache.evict(page))

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Sequences keep the pages that they use."""
        self._empty += self.prefix_cache.clear()

    def _evict(self, count: int) -> None:
        for _ in range(count):
            self._empty.append(self.prefix_cache.evict())
