"""What each layer keeps of a sequence, and how the layers share the pages. It imports no torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

STATE_ELEMENT_BYTES = 4  # a state is in fp32, since its rounding errors would add up from token to token
MAX_GROUPS = 8  # each makes the page tables longer, and every step copies those


@dataclass(frozen=True)
class HeadShape:
    """The sizes of a layer's attention heads, which also decide the size of its KV cache."""

    heads: int
    kv_heads: int
    head_dim: int

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def queries_per_kv_head(self) -> int:
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class CacheSpec(HeadShape):
    """The keys and values that one layer stores."""

    window: int | None = None  # the widest sliding window of the layers that read them, if each of those has one


@dataclass(frozen=True)
class StateSpec:
    """What one recurrent layer keeps of a sequence, however long that is."""

    size: int  # in elements


AnyCacheSpec: TypeAlias = CacheSpec | StateSpec


class CacheLayout:
    """Divides the layers' caches into groups, each with one window and with pages of its own.

    A page holds its tokens for the layers of one group, so a group with a window can free pages that the others keep.
    All pages are equally large, so any group can take any of them from one pool, as in vLLM. Five windowed layers to
    each full one therefore make six groups. A page has room for `page_layers` layers of the widest head shape.

    The recurrent layers' states lie end to end, as one array that is cut into pages of that same pool.
    """

    def __init__(self, caches: Sequence[AnyCacheSpec]) -> None:
        self.kv_caches = [cache for cache in caches if isinstance(cache, CacheSpec)]
        self.state_size = sum(cache.size for cache in caches if isinstance(cache, StateSpec))
        layer_counts = Counter(cache.window for cache in self.kv_caches)
        self.page_layers = _choose_page_layers(layer_counts.values())
        self.places: list[tuple[int, int]] = []  # each KV cache's group, and its place in that group's pages
        groups: dict[tuple[int | None, int], int] = {}
        placed: Counter[int | None] = Counter()
        for cache in self.kv_caches:
            number, place = divmod(placed[cache.window], self.page_layers)
            placed[cache.window] += 1
            self.places.append((groups.setdefault((cache.window, number), len(groups)), place))
        self.windows = tuple(window for window, _ in groups)  # of each group
        self.groups = len(groups)

    def state_pages(self, page_bytes: int) -> int:
        """Return how many pages of this size one sequence's state takes."""
        return math.ceil(self.state_size * STATE_ELEMENT_BYTES / page_bytes)


def for_each_group(pages: Iterable[int], groups: int) -> list[int]:
    """Turn the page table of one group into a table for several, in which no two groups have the same page."""
    return [page * groups + group for page in pages for group in range(groups)]


def _choose_page_layers(layer_counts: Collection[int]) -> int:
    """Return the size of a group that leaves the least room unused, given how many layers there are of each kind."""

    def count_groups(size: int) -> list[int]:
        return [math.ceil(layers / size) for layers in layer_counts]

    def worst_padding(size: int) -> float:
        return max(groups * size / layers for groups, layers in zip(count_groups(size), layer_counts, strict=True))

    max_groups = max(MAX_GROUPS, len(layer_counts))
    sizes = [size for size in range(max(layer_counts), 0, -1) if sum(count_groups(size)) <= max_groups]
    return min(sizes, key=worst_padding)
