"""Which pages of the KV cache are free. It holds no tensors."""

from __future__ import annotations

from utilities.kernels.interface import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that recently used pages are used again and the rest never become resident.
        self._free = list(reversed(range(size)))
        self._holders = [0] * size

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend `pages` to hold `tokens`, or leave it alone if that cannot be done."""
        missing = pages_for(tokens) - len(pages)
        if missing > len(self._free):
            return False
        if missing > 0:
            pages += self.share([self._free.pop() for _ in range(missing)])
        return True

    def share(self, pages: list[int]) -> list[int]:
        """The same pages, for one more holder."""
        for page in pages:
            self._holders[page] += 1
        return list(pages)

    def release(self, pages: list[int]) -> None:
        while pages:
            page = pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
