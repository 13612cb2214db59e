"""What each layer keeps of a sequence, and how the layers share the pages. It imports no torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, TypeAlias

STATE_ELEMENT_BYTES = 4  # a state is in fp32, since its rounding errors would add up from token to token
MAX_GROUPS = 12  # each makes the page tables longer, and every step copies those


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
    differs_by_rank: bool = False  # whether tensor parallelism gives some ranks more of its heads than others


@dataclass(frozen=True)
class StateSpec:
    """What one recurrent layer keeps of a sequence, however long that is."""

    size: int  # in elements


AnyCacheSpec: TypeAlias = CacheSpec | StateSpec


class Place(NamedTuple):
    """Where a layer's keys and values are: in the pages of this group, and at this offset in one of their sections."""

    group: int
    section: int
    offset: int


class CacheLayout:
    """Divides the layers' caches into groups, each with one window and with pages of its own.

    A page holds its tokens for the layers of one group, so a group with a window can free pages that the others keep.
    All pages are equally large, so any group can take any of them from one pool, as in vLLM. Five windowed layers to
    each full one therefore make six groups. A page has `page_sections` sections. Each holds one of the widest layers,
    or several narrower ones side by side, such as Gemma 4's full layers.

    The recurrent layers' states lie end to end, as one array that is cut into pages of that same pool.
    """

    def __init__(self, caches: Sequence[AnyCacheSpec]) -> None:
        self.kv_caches = [cache for cache in caches if isinstance(cache, CacheSpec)]
        self.state_size = sum(cache.size for cache in caches if isinstance(cache, StateSpec))
        widths = self._largest_by_window(attrgetter("kv_width"))
        if any(cache.differs_by_rank for cache in self.kv_caches):  # all ranks use one page table, so the same groups
            widths = dict.fromkeys(widths, 1)
        self._parts = {window: max(widths.values()) // width for window, width in widths.items()}  # of one section
        layer_counts = Counter(cache.window for cache in self.kv_caches)
        section_counts = [math.ceil(layers / self._parts[window]) for window, layers in layer_counts.items()]
        self.page_sections = _choose_page_sections(section_counts)
        self._places: list[Place] = []  # with offsets that count parts
        groups: dict[tuple[int | None, int], int] = {}
        placed: Counter[int | None] = Counter()
        for cache in self.kv_caches:
            filled_sections, part = divmod(placed[cache.window], self._parts[cache.window])
            number, section = divmod(filled_sections, self.page_sections)
            placed[cache.window] += 1
            self._places.append(Place(groups.setdefault((cache.window, number), len(groups)), section, part))
        self.windows = tuple(window for window, _ in groups)  # of each group
        self.groups = len(groups)

    def section_size(self, size_of: Callable[[CacheSpec], int]) -> int:
        """Return the size of a section, given that of each layer's part in a back end's own units."""
        return max(size * self._parts[window] for window, size in self._largest_by_window(size_of).items())

    def places(self, size_of: Callable[[CacheSpec], int]) -> list[Place]:
        """Return the place of each of `kv_caches`, in those units."""
        sizes = self._largest_by_window(size_of)
        places = zip(self.kv_caches, self._places, strict=True)
        return [place._replace(offset=place.offset * sizes[cache.window]) for cache, place in places]

    def state_pages(self, page_bytes: int) -> int:
        """Return how many pages of this size one sequence's state takes."""
        return math.ceil(self.state_size * STATE_ELEMENT_BYTES / page_bytes)

    def _largest_by_window(self, size_of: Callable[[CacheSpec], int]) -> dict[int | None, int]:
        return {cache.window: size_of(cache) for cache in sorted(self.kv_caches, key=size_of)}


def for_each_group(pages: Iterable[int], groups: int) -> list[int]:
    """Turn the page table of one group into a table for several, in which no two groups have the same page."""
    return [page * groups + group for page in pages for group in range(groups)]


def _choose_page_sections(section_counts: Collection[int]) -> int:
    """Return the size of a group that leaves the least room unused, given the sections of each kind of layer."""

    def count_groups(size: int) -> list[int]:
        return [math.ceil(sections / size) for sections in section_counts]

    def worst_padding(size: int) -> float:
        return max(groups * size / needed for groups, needed in zip(count_groups(size), section_counts, strict=True))

    max_groups = max(MAX_GROUPS, len(section_counts))
    sizes = [size for size in range(max(section_counts), 0, -1) if sum(count_groups(size)) <= max_groups]
    return min(sizes, key=worst_padding)
