"""Allocate the pages of the KV cache. Only page numbers live here: the back end holds the tensors."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from utilities.engine.cache.prefix_cache import PrefixCache
from utilities.kernels.batch import PAGE_TOKENS

# A sequence's pages, in order. It is kept in the form that a batch needs, so no step has to convert it.
PageTable: TypeAlias = "array[int]"


def new_page_table(pages: Iterable[int] = ()) -> PageTable:
    return array("i", pages)


def pages_for(tokens: int) -> int:
    """Return how many pages it takes to hold this many tokens."""
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


def max_held_pages(window: int, chunk_tokens: int) -> int:
    """Return how many pages a sequence holds at most, if those behind this sliding window are freed."""
    return pages_for(window) + pages_for(chunk_tokens) + 1  # a chunk may start in the middle of a page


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

    def grow(self, pages: PageTable, tokens: int) -> bool:
        """Append pages to a page table until it holds `tokens`. If too few are free, append none and return False."""
        missing = pages_for(tokens) - len(pages)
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

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Sequences keep the pages that they use."""
        self._empty += self.prefix_cache.clear()

    def _evict(self, count: int) -> None:
        for _ in range(count):
            self._empty.append(self.prefix_cache.evict())
