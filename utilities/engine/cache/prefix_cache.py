"""The prefix cache finds pages of the KV cache by the tokens that they hold, so that prompts can share them."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import sha256


def hash_page(previous_hash: bytes, tokens: list[int]) -> bytes:
    """Hash one full page's tokens, chained to the hash of everything that comes before them."""
    return sha256(previous_hash + array("i", tokens).tobytes()).digest()


class PrefixCache:
    """Maps hashes to full pages, and orders for eviction the cached pages that no sequence uses.

    A full page never changes, so any sequence with the same hash can share it. A cached page that no sequence uses is
    called kept. `PagePool` counts the references, and says when a page starts and stops being kept.
    """

    def __init__(self, max_kept: int) -> None:
        self.max_kept = max_kept
        self.enabled = max_kept > 0
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._kept: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def __contains__(self, page: int) -> bool:
        return page in self._hash_by_page

    @property
    def kept(self) -> int:
        return len(self._kept)

    def cache_page(self, page: int, page_hash: bytes) -> None:
        """Make a full page findable by its hash, unless the page or the hash is cached already."""
        if page_hash not in self._page_by_hash and page not in self._hash_by_page:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the pages with these hashes, up to the first miss."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_by_hash:
                break
            pages.append(self._page_by_hash[page_hash])
        return pages

    def mark_unused(self, page: int) -> None:
        """Keep a cached page whose last reference is gone. It is the last in line for eviction."""
        self._kept[page] = None

    def mark_used(self, page: int) -> None:
        """Protect a page from eviction, because a sequence uses it."""
        self._kept.pop(page, None)

    def evict(self, page: int | None = None) -> int:
        """Forget a kept page, by default the least recently used, and return it."""
        page = next(iter(self._kept)) if page is None else page
        del self._kept[page]
        del self._page_by_hash[self._hash_by_page.pop(page)]
        return page

    def clear(self) -> list[int]:
        """Forget every page, and return those that were kept."""
        kept_pages = list(self._kept)
        self._kept.clear()
        self._page_by_hash.clear()
        self._hash_by_page.clear()
        return kept_pages
