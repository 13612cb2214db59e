"""Which pages of the KV cache are held, free, or kept in case their tokens come again. It holds no tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from utilities.kernels.batch import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A full page never changes, so under a key that stands for all that led to it, anyone may share it."""

    def __init__(self, size: int, most_kept: int = 0) -> None:
        self.size = size
        self.most_kept = most_kept
        # A stack, so that recently used pages are used again and the rest never become resident.
        self._empty = list(reversed(range(size)))
        self._kept: OrderedDict[int, None] = OrderedDict()  # published but not held, least recently used first
        self._ref_counts = [0] * size
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + self.kept

    @property
    def kept(self) -> int:
        return len(self._kept)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend `pages` to hold `tokens`, or leave it alone if that cannot be done."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.free:
            return False
        if missing > 0:
            self._evict(missing - len(self._empty))
            pages += self.share([self._empty.pop() for _ in range(missing)])
        return True

    def share(self, pages: list[int]) -> list[int]:
        """The same pages, for one more holder."""
        for page in pages:
            self._ref_counts[page] += 1
            self._kept.pop(page, None)
        return list(pages)

    def release(self, pages: list[int]) -> None:
        """Last first, so that a prefix outlives what follows it."""
        while pages:
            page = pages.pop()
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._keys:
                self._kept[page] = None
            else:
                self._empty.append(page)
        self._evict(self.kept - self.most_kept)

    def cache_page(self, page: int, key: bytes) -> None:
        if key not in self._pages and page not in self._keys:
            self._pages[key], self._keys[page] = page, key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Their pages, up to the first that is missing."""
        return [self._pages[key] for key in takewhile(self._pages.__contains__, keys)]

    def unpublish_all(self) -> None:
        self._evict(self.kept)
        self._pages.clear()
        self._keys.clear()

    def _evict(self, count: int) -> None:
        for _ in range(count):
            page, _ = self._kept.popitem(last=False)
            del self._pages[self._keys.pop(page)]
            self._empty.append(page)
