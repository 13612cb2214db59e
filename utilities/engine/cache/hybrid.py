"""Keep the recurrent states of a hybrid model's sequences, in the same pool of pages as their keys and values."""

from __future__ import annotations

from array import array
from collections.abc import Iterator

from utilities.engine.cache.manager import KVCacheManager, hash_of_page
from utilities.engine.cache.pages import PagePool, pages_for
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.kernels.batch import PAGE_TOKENS

MIN_STATES = 2  # one sequence needs room for its own, and for the snapshot that it starts from
REWRITTEN_TOKENS = 16  # a chat template may end a prompt with so many tokens that it leaves out of the next turn's
PAGES_PER_SNAPSHOT_PAGE = 2  # a long sequence leaves snapshots at intervals, which take half the room of its keys


class HybridCacheManager(KVCacheManager):
    """Adds recurrent states to a KV cache with no sliding window. A state takes `state_pages` pages.

    A state cannot be rewound, so a sequence can go back only to a position whose state was saved. A step loads one
    state for each sequence, and saves it after any tokens that are chosen here:

    - After the last. That is done in place, unless the state that was loaded is shared or still wanted.
    - After each draft token, so that the sequence can go on from whichever is the last to be accepted.
    - After some full pages. Such a snapshot never changes again, so beams and the prefix cache can share it.

    Only the first is counted on. The others are saved while there are pages to spare.
    """

    def __init__(
        self, pool: PagePool, context: int, max_prefill_tokens: int, state_pages: int, long_rope_after: int | None
    ) -> None:
        super().__init__(pool, context, max_prefill_tokens, long_rope_after=long_rope_after)
        self._state_pages = state_pages
        self._recomputes_cached_pages = True

    def count_spare_pages(self, sequences: list[Sequence]) -> int:
        without_state = sum(not self._owns_state(sequence) for sequence in sequences)
        return super().count_spare_pages(sequences) - without_state * self._state_pages

    def advance(self, sequence: Sequence, end: int) -> None:
        states = sequence.cache.states
        states[end] = states.pop(sequence.computed) if self._owns_state(sequence) else self._new_state()
        super().advance(sequence, end)

    def grow_for_drafts(self, scheduled: ScheduledSequence, count: int) -> bool:
        """Also save the state after each draft token, and keep the one before the step, in case that is run again."""
        sequence, start, end = scheduled.sequence, scheduled.start, scheduled.end
        positions = [start] if start and start not in sequence.cache.states else []
        positions += range(end + 1, end + count + 1)
        if not super().grow_for_drafts(scheduled, count) or self.pool.free < len(positions) * self._state_pages:
            return False
        for position in positions:
            self._keep_state(scheduled, position)
        return True

    def save_snapshots(self, step: list[ScheduledSequence], running: list[Sequence]) -> None:
        wanted = [
            (scheduled, position)
            for scheduled in step
            for position in range(pages_for(scheduled.start) * PAGE_TOKENS, scheduled.end, PAGE_TOKENS)
            if self._wants_snapshot(scheduled.sequence, position)
        ]
        if wanted:
            for scheduled, position in wanted[: max(self.count_spare_pages(running), 0) // self._state_pages]:
                self._keep_state(scheduled, position)

    def free_unneeded(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            if len(sequence.cache.states) > 1:
                self._drop_past_states(sequence)
        return super().free_unneeded(sequences)

    def free(self, sequence: Sequence) -> None:
        """Also have the snapshots that the next prompt is likeliest to start from outlast the sequence's pages.

        Those were released early, and would be evicted first. Yet without them none of its pages is of any use.
        """
        states = sequence.cache.states
        for position in sorted(states):
            self._cache_snapshot(sequence, position)
        lasting = []
        if states and self._prefix_cache.enabled:
            for end in (sequence.cache.shared_pages, _stable_pages(sequence), sequence.cache.last_snapshot):
                lasting += self._find_snapshot(sequence, end)
        self.pool.share(lasting)
        for state in states.values():
            self.pool.release(state)
        super().free(sequence)
        self.pool.release(lasting)

    def _owns_state(self, sequence: Sequence) -> bool:
        """Whether a sequence has a state that its next step may overwrite."""
        state = sequence.cache.states.get(sequence.computed)
        return state is not None and self.pool.ref_count(state[0]) == 1 and state[0] not in self._prefix_cache

    def _new_state(self) -> array[int]:
        state = array("i")
        if not self.pool.grow(state, self._state_pages):  # the kernels would save the state over another's pages
            raise RuntimeError(f"A recurrent state needs {self._state_pages} pages, and {self.pool.free} are free")
        return state

    def _keep_state(self, scheduled: ScheduledSequence, position: int) -> None:
        """Have a step leave the state at one more position. At its start, that means not overwriting it."""
        states = scheduled.sequence.cache.states
        if position == scheduled.start:
            states[position], states[scheduled.end] = states[scheduled.end], self._new_state()
        else:
            states[position] = self._new_state()

    def _drop_past_states(self, sequence: Sequence) -> None:
        """Release the states that a sequence cannot go on from. The prefix cache may keep the snapshots among them."""
        states = sequence.cache.states
        needed = {sequence.computed, self._fork_position(sequence)} if sequence.forks else {sequence.computed}
        for position in sorted(states.keys() - needed):
            self._cache_snapshot(sequence, position)
            self.pool.release(states.pop(position))

    def _wants_snapshot(self, sequence: Sequence, position: int) -> bool:
        """Whether to save the state after a full page: the last one so far, or one at which it lasts."""
        if not position or position in sequence.cache.states:
            return False
        is_last = position + PAGE_TOKENS >= sequence.length
        if is_last and sequence.forks:
            return True
        end = position // PAGE_TOKENS
        is_useful = self._prefix_cache.enabled and (is_last or self._is_lasting(sequence, end))
        return is_useful and not self._find_snapshot(sequence, end)

    def _is_lasting(self, sequence: Sequence, end: int) -> bool:
        """Whether a snapshot after this many pages stays in the prefix cache when the sequence makes a later one."""
        interval = PAGES_PER_SNAPSHOT_PAGE * self._state_pages
        return end in (_stable_pages(sequence), sequence.cache.shared_pages) or end % interval == 0

    def _cache_snapshot(self, sequence: Sequence, position: int) -> None:
        """Offer a state to the prefix cache, if it follows a full page of the sequence's own tokens.

        A step reads its states before it saves any, so this must wait until the step that saves it has been launched.
        """
        end, is_within_page = divmod(position, PAGE_TOKENS)
        is_known = position <= min(sequence.computed, len(sequence.tokens))
        if is_within_page or not is_known or not self._prefix_cache.enabled or self._find_snapshot(sequence, end):
            return
        self._cache_full_pages(sequence)
        cache = sequence.cache
        for page, page_hash in zip(cache.states[position], self._snapshot_hashes(sequence, end), strict=True):
            self.pool.drop_kept_page(page_hash)  # of a copy that was partly evicted
            self._prefix_cache.cache_page(page, page_hash)
        if cache.last_snapshot and not self._is_lasting(sequence, cache.last_snapshot):
            for page_hash in self._snapshot_hashes(sequence, cache.last_snapshot):
                self.pool.drop_kept_page(page_hash)
        cache.last_snapshot = end

    def _find_snapshot(self, sequence: Sequence, end: int) -> list[int]:
        """Return the cached state that follows this many of a sequence's pages, or no pages if it is not whole."""
        pages = self._prefix_cache.lookup(self._snapshot_hashes(sequence, end)) if end else []
        return pages if len(pages) == self._state_pages else []

    def _snapshot_hashes(self, sequence: Sequence, end: int) -> Iterator[bytes]:
        last_page = hash_of_page(sequence, end - 1, group=0)
        return (last_page + number.to_bytes(4, "little") for number in range(self._state_pages))

    def _fork_position(self, parent: Sequence) -> int:
        snapshots = (position for position in parent.cache.states if position % PAGE_TOKENS == 0)
        return max((position for position in snapshots if position <= parent.computed), default=0)

    def _inherit_pages(self, child: Sequence, parent: Sequence) -> None:
        """Like the partial page, the parent's own state goes to its last child. The others start from its snapshot."""
        states = parent.cache.states.copy()
        for state in states.values():
            self.pool.share(state)
        super()._inherit_pages(child, parent)
        child.cache.states = states
        self._drop_past_states(child)

    def _find_cached_pages(self, sequence: Sequence) -> tuple[dict[int, list[int]], int]:
        """Stop at the last snapshot. If the cached pages go further, the sequence will leave one where they end."""
        hits, end = super()._find_cached_pages(sequence)
        first = sequence.computed // PAGE_TOKENS
        if hits[0]:
            sequence.cache.shared_pages = end
        while end > first and not self._find_snapshot(sequence, end):
            end -= 1
        return {0: hits[0][: end - first]}, end

    def _can_afford(self, sequence: Sequence, hits: dict[int, list[int]], end: int, running: list[Sequence]) -> bool:
        """A sequence holds a snapshot beside its own state until it has been read."""
        is_in_use = self.pool.ref_count(self._find_snapshot(sequence, end)[0]) > 0
        return is_in_use or self.count_spare_pages(running) >= self._state_pages

    def _skip_to(self, sequence: Sequence, hits: dict[int, list[int]], end: int) -> None:
        snapshot = array("i", self._find_snapshot(sequence, end))
        self.pool.share(snapshot)
        super()._skip_to(sequence, hits, end)
        sequence.cache.states[sequence.computed] = snapshot
        self._drop_past_states(sequence)


def _stable_pages(sequence: Sequence) -> int:
    """Return how many pages of a sequence's prompt the next turn of its chat would start with."""
    return max(sequence.prompt_length - REWRITTEN_TOKENS, 0) // PAGE_TOKENS
