"""Keep each sequence's page tables: fill them from the pool, the prefix cache or a parent, and give pages back."""

from __future__ import annotations

import sys
from array import array

from utilities.engine.cache.pages import PagePool, Windows, fit_pages_ahead, pages_for
from utilities.engine.cache.prefix_cache import hash_page
from utilities.engine.sequence import CacheState, ScheduledSequence, Sequence
from utilities.kernels.batch import PAGE_TOKENS

# Stands in a page table for a page behind the window. No kernel reads it, but it is a valid page to take an address of.
FREED_PAGE = 0


class KVCacheManager:
    """Decides which pages hold a sequence's tokens. The scheduler decides which sequences get any.

    A sequence has a page table for each group of layers, and `windows` has each group's sliding window. A group with a
    window holds only the page that it is filling, the pages that the window covers before that one, and those of its
    next chunk. The window is counted from the start of the page, since that is where a beam, or a prompt that hits the
    prefix cache, takes over. The pool must hold one sequence of `context` tokens in that way.

    With LongRoPE, a sequence of more than `long_rope_after` tokens has other keys and values at all of its positions.
    """

    def __init__(
        self,
        pool: PagePool,
        context: int,
        max_prefill_tokens: int,
        windows: Windows = (None,),
        long_rope_after: int | None = None,
    ) -> None:
        self.pool = pool
        self.groups = len(windows)
        self.paused: list[Sequence] = []  # beams that keep their pages for their children, while there is room
        self._prefix_cache = pool.prefix_cache
        self._has_window = any(windows)
        self._recomputes_cached_pages = self.groups > 1  # since a miss in one group has the pages of all computed again
        self._window_pages = [pages_for(window or context) for window in windows]
        self._pages_ahead = fit_pages_ahead(windows, context, max_prefill_tokens, pool.size)
        self._long_rope_after = long_rope_after or sys.maxsize

    @property
    def longest_chunk(self) -> int:
        """How many tokens one step can always compute of a sequence, wherever in a page they start."""
        return (self._pages_ahead - 1) * PAGE_TOKENS if self._has_window else sys.maxsize

    def add(self, sequence: Sequence) -> None:
        """Take note of a new sequence, which gets no pages until it starts."""
        sequence.cache.long_context = self._has_outgrown_rope(sequence)
        parent = sequence.parent
        if parent and parent.cache.long_context == sequence.cache.long_context:
            sequence.cache.page_hashes = parent.cache.page_hashes.copy()
            parent.cache.waiting_children += 1
        elif parent:
            self.free(parent)  # its pages are of no use to its children

    def start(self, sequence: Sequence, running: list[Sequence]) -> None:
        """Give a sequence that has nothing computed the pages that its parent and the prefix cache have for it."""
        if sequence.parent and sequence.parent.cache.pages:
            self._inherit_pages(sequence, sequence.parent)
        self.reuse_cached_pages(sequence, running)

    def count_spare_pages(self, sequences: list[Sequence]) -> int:
        """Return how many pages stay free once these sequences have all that they need, or a negative shortfall."""
        spare_pages, groups = self.pool.free, self.groups
        for sequence in sequences:
            may_lack_pages = len(sequence.tokens) * groups >= len(sequence.cache.pages) * PAGE_TOKENS  # a quick test
            if may_lack_pages and (needed := pages_for(sequence.length)) * groups > len(sequence.cache.pages):
                spare_pages += len(sequence.cache.pages)
                for window in self._window_pages:
                    spare_pages -= min(needed, self._table_limit(sequence, window))
        return spare_pages

    def max_end(self, sequence: Sequence) -> int:
        """Return the position that a sequence's next step can reach, within the pages that it may hold at once."""
        end = self._table_limit(sequence, min(self._window_pages)) * PAGE_TOKENS
        return end if sequence.cache.long_context else min(end, self._long_rope_after)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give a sequence the pages for this many tokens. If too few are free, give it none and return False."""
        return self.pool.grow(sequence.cache.pages, pages_for(tokens) * self.groups)

    def grow_for_drafts(self, scheduled: ScheduledSequence, count: int) -> bool:
        """Give a sequence room for this many draft tokens after those of its step, and return whether there was any."""
        return self.grow(scheduled.sequence, scheduled.end + count)

    def advance(self, sequence: Sequence, end: int) -> None:
        """Count a sequence's tokens up to `end` as computed, and allocate their pages.

        The pages that they fill are offered to the prefix cache at once. They can be shared even within this step,
        because a layer stores all of a step's keys before any row reads them. A page that ends in a pending token
        is offered in the next step.
        """
        sequence.computed = end
        self.grow(sequence, end)
        self._cache_full_pages(sequence)

    def save_snapshots(self, step: list[ScheduledSequence], running: list[Sequence]) -> None:
        """Have a step save what later sequences need in order to share its pages. Keys and values need nothing."""

    def reuse_cached_pages(self, sequence: Sequence, running: list[Sequence]) -> None:
        """Skip as much of a sequence as the prefix cache allows, and free the pages that it then has no use for."""
        if not self._prefix_cache.enabled:
            return
        if self.groups > 1:
            self._note_shared_prefix(sequence)
        hits, end = self._find_cached_pages(sequence)
        if hits[0] and self._can_afford(sequence, hits, end, running):
            self._skip_to(sequence, hits, end)

    def would_restart(self, sequences: list[Sequence]) -> bool:
        """Whether `free_unneeded` would have any of these sequences computed again."""
        return self._long_rope_after < sys.maxsize and any(map(self._has_outgrown_rope, sequences))

    def free_unneeded(self, sequences: list[Sequence]) -> list[Sequence]:
        """Give back the pages that no later token attends to, and return the sequences that lost all of theirs.

        Those have outgrown LongRoPE's short frequencies, and are computed again. No sequence may be in a step that has
        yet to run, whose earlier rows would read the pages.
        """
        restarted = []
        has_long_rope = self._long_rope_after < sys.maxsize
        if self._has_window or has_long_rope:
            for sequence in sequences:
                if has_long_rope and self._has_outgrown_rope(sequence):
                    self.free(sequence)
                    sequence.cache = CacheState(long_context=True)
                    restarted.append(sequence)
                elif sequence.computed // PAGE_TOKENS > sequence.cache.window_end:
                    self._free_behind_windows(sequence)
        return restarted

    def free(self, sequence: Sequence) -> None:
        """Give back all of a sequence's pages, so that it has nothing computed. The prefix cache may keep them."""
        if sequence in self.paused:
            self.paused.remove(sequence)
        self._release(sequence, self.held_pages(sequence))
        sequence.computed = 0
        sequence.cache = CacheState(page_hashes=sequence.cache.page_hashes, long_context=sequence.cache.long_context)

    def held_pages(self, sequence: Sequence) -> list[int]:
        """Return the pages of all groups that a sequence has not freed, in the order of their tokens."""
        pages, groups = sequence.cache.pages, self.groups
        freed = [max(sequence.cache.window_end - window, 0) for window in self._window_pages]
        partly_freed = range(min(freed) * groups, max(freed) * groups)
        held = [pages[entry] for entry in partly_freed if entry // groups >= freed[entry % groups]]
        return held + pages[partly_freed.stop :].tolist()

    def _cache_full_pages(self, sequence: Sequence) -> None:
        cache, known_pages = sequence.cache, min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        if not self._prefix_cache.enabled or known_pages <= cache.registered_pages:
            return
        for group, window in enumerate(self._window_pages):
            for index in range(max(cache.registered_pages, cache.window_end - window), known_pages):
                page_hash = hash_of_page(sequence, index, group)
                # An old copy would be evicted long before the new pages that follow it, which could then not be found.
                if self._recomputes_cached_pages:
                    self.pool.drop_kept_page(page_hash)
                self._prefix_cache.cache_page(cache.pages[index * self.groups + group], page_hash)
        cache.registered_pages = known_pages

    def _skip_to(self, sequence: Sequence, hits: dict[int, list[int]], end: int) -> None:
        """Move a sequence on to page `end`, with the cached pages that each group needs there."""
        for found in hits.values():
            self.pool.share(found)  # first, since a release may evict
        pages, groups = sequence.cache.pages, self.groups
        partial_pages = slice(sequence.computed // PAGE_TOKENS * groups, None)
        self.pool.release(pages[partial_pages])
        del pages[partial_pages]
        sequence.cache.cached_tokens += end * PAGE_TOKENS - sequence.computed
        sequence.computed = end * PAGE_TOKENS
        self._free_behind_windows(sequence)
        pages.extend([FREED_PAGE] * (end * groups - len(pages)))
        for group, found in hits.items():
            pages[(end - len(found)) * groups + group :: groups] = array("i", found)

    def _has_outgrown_rope(self, sequence: Sequence) -> bool:
        return not sequence.cache.long_context and sequence.length > self._long_rope_after

    def _table_limit(self, sequence: Sequence, window_pages: int) -> int:
        """Return how long the page table of a group with this window may grow before more of it is freed."""
        return max(sequence.cache.window_end, window_pages) + self._pages_ahead

    def _entries_behind(self, sequence: Sequence, window_end: int) -> list[int]:
        """Return where a sequence's tables have the pages that it leaves behind when its windows end at this page."""
        cache, groups = sequence.cache, self.groups
        entries: list[int] = []
        for group, window in enumerate(self._window_pages):
            first, end = (
                max(cache.window_end - window, 0) * groups,
                min((window_end - window) * groups, len(cache.pages)),
            )
            entries += range(first + group, end, groups)
        return sorted(entries)

    def _free_behind_windows(self, sequence: Sequence) -> None:
        cache = sequence.cache
        window_end = max(sequence.computed // PAGE_TOKENS, cache.window_end)
        entries = self._entries_behind(sequence, window_end)
        self._release(sequence, [cache.pages[entry] for entry in entries])
        for entry in entries:
            cache.pages[entry] = FREED_PAGE
        cache.window_end = window_end

    def _note_shared_prefix(self, sequence: Sequence) -> None:
        """Note how far the group with the widest window finds a sequence's prompt, whatever the other groups have."""
        widest = self._window_pages.index(max(self._window_pages))
        found, end = self._find_in_group(sequence, widest, sequence.first_logits_position // PAGE_TOKENS)
        if found:
            sequence.cache.shared_pages = end

    def _release(self, sequence: Sequence, pages: list[int]) -> None:
        """Release some of a sequence's pages, and have the windows at the end of its shared prefix outlast them.

        Those were freed early, and would be evicted first. Yet without them the next prompt can reuse none of it.
        """
        end = sequence.cache.shared_pages
        windows: list[int] = []
        for group, window in enumerate(self._window_pages if end else ()):
            if window < max(self._window_pages):
                hashes = (hash_of_page(sequence, index, group) for index in range(max(end - window, 0), end))
                windows += self._prefix_cache.lookup(hashes)
        self.pool.share(windows)
        self.pool.release(pages)
        self.pool.release(windows)

    def _fork_position(self, parent: Sequence) -> int:
        """Return the position up to which a beam's children can all share what it has computed."""
        return parent.computed // PAGE_TOKENS * PAGE_TOKENS

    def _inherit_pages(self, child: Sequence, parent: Sequence) -> None:
        """Start a beam from its parent's pages.

        Full pages never change, so all the children share them. The last child also takes over the partial page, and
        the others compute its tokens again, so no page is ever copied.
        """
        parent.cache.waiting_children -= 1
        is_last = parent.cache.waiting_children <= 0
        child.computed = parent.computed if is_last else self._fork_position(parent)
        child.cache.pages = parent.cache.pages[: pages_for(child.computed) * self.groups]
        child.cache.window_end = parent.cache.window_end
        child.cache.registered_pages = parent.cache.registered_pages
        self.pool.share(self.held_pages(child))
        self._free_behind_windows(child)
        if is_last:
            self.free(parent)

    def _find_cached_pages(self, sequence: Sequence) -> tuple[dict[int, list[int]], int]:
        """Return each group's cached pages that let a sequence skip furthest, and the index of the page after them."""
        end = sequence.first_logits_position // PAGE_TOKENS  # a position whose logits are needed must be computed
        hits: dict[int, list[int]] = {}
        while len(hits) < self.groups:
            group = next(group for group in range(self.groups) if group not in hits)
            found, reached = self._find_in_group(sequence, group, end)
            if reached < end:  # the other groups must look again
                hits, end = {}, reached
            hits[group] = found
        return hits, end

    def _find_in_group(self, sequence: Sequence, group: int, end: int) -> tuple[list[int], int]:
        """Return the cached pages that take one group furthest towards page `end`, and the page that they reach.

        It can go on from any page if it has the window before that page, whatever became of the earlier ones. The
        search runs backwards, and a miss rules out every window that contains it.
        """
        first = sequence.computed // PAGE_TOKENS
        while True:
            start = max(end - self._window_pages[group], first)
            hits = self._prefix_cache.lookup(hash_of_page(sequence, index, group) for index in range(start, end))
            reached = start + len(hits)
            if reached == end or start == first:
                return hits, reached
            end = reached

    def _can_afford(self, sequence: Sequence, hits: dict[int, list[int]], end: int, running: list[Sequence]) -> bool:
        """Return whether a sequence can skip to page `end` and leave the running ones the pages that they count on.

        The pages that it leaves behind pay for those that it takes, unless another sequence shares them.
        """
        left_behind = [sequence.cache.pages[entry] for entry in self._entries_behind(sequence, end)]
        still_in_use = sum(self.pool.ref_count(page) > 1 for page in left_behind)
        already_in_use = sum(self.pool.ref_count(page) > 0 for found in hits.values() for page in found)
        cost = still_in_use - already_in_use
        return cost <= 0 or cost <= self.count_spare_pages(running)


def hash_of_page(sequence: Sequence, index: int, group: int) -> bytes:
    """Return a hash of a full page's caller and group, and all it depends on: adapter, RoPE, tokens and images."""
    hashes = sequence.cache.page_hashes
    while len(hashes) <= index:
        root_hash = sequence.caller + (sequence.adapter.digest if sequence.adapter else b"")
        if sequence.cache.long_context:
            root_hash += b"long context"
        start, end = len(hashes) * PAGE_TOKENS, (len(hashes) + 1) * PAGE_TOKENS
        context = hashes[-1] if hashes else root_hash
        for image in sequence.images:  # the first page that has any of an image passes it on to the later ones
            if start <= image.span.start < end:
                context += image.digest + image.span.start.to_bytes(4, "little")
        hashes.append(hash_page(context, sequence.tokens[start:end]))
    return hashes[index] + group.to_bytes(1, "little")
