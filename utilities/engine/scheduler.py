"""Decide what each step computes: first come, first served, within a token budget and the free pages."""

from __future__ import annotations

from collections import deque

from utilities.engine.pages import PagePool
from utilities.engine.sequence import Sequence, Work
from utilities.kernels.interface import PAGE_TOKENS, SCORED_ROWS


class Scheduler:
    """Every sequence must fit the pool by itself. Then the oldest always advances, so all of them finish."""

    def __init__(self, pool: PagePool, max_sequences: int, prefill_budget: int) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.resting: list[Sequence] = []  # done, but keeping pages for their heirs until someone needs the room
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._prefill_budget = prefill_budget

    def add(self, sequence: Sequence) -> None:
        """An heir carries on work that had its turn already, so it goes first."""
        (self.waiting.appendleft if sequence.origin else self.waiting.append)(sequence)

    def rest(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.resting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        for place in (self.running, self.resting, self.waiting):
            if sequence in place:
                place.remove(sequence)
                break
        self._forget_pages(sequence)

    def schedule(self) -> list[Work]:
        """Decoding is outside the budget, so a long prompt delays a stream by one chunk at most."""
        self._make_room_for_running()
        budget = self._prefill_budget
        step: list[Work] = []
        while len(step) < len(self.running) or (budget > 0 and self._admit()):
            sequence = self.running[len(step)]
            start, first_sampled = sequence.computed, len(sequence.tokens) - 1 - sequence.unscored
            end = start + 1
            if sequence.uncomputed > 1:  # only the newest can be part-way through, so some budget is left
                end = min(len(sequence.tokens), start + budget, first_sampled + SCORED_ROWS)
                budget = 0 if sequence.unscored else budget - (end - start)  # a step has room to score only one
            step.append(Work(sequence, start, end, sampled=max(end - first_sampled, 0)))
            sequence.computed = end
        return step

    def _make_room_for_running(self) -> None:
        index = 0
        while index < len(self.running):
            if self._grow(self.running[index]):
                index += 1
            else:
                self._preempt_newest()

    def _grow(self, sequence: Sequence) -> bool:
        while not self.pool.grow(sequence.pages, len(sequence.tokens)):
            if not self.resting:
                return False
            self.remove(self.resting[-1])
        return True

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._forget_pages(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self) -> bool:
        """A prompt gets all its pages at once, so that it is not started only to be thrown away."""
        if not self.waiting or len(self.running) == self._max_sequences:
            return False
        sequence = self.waiting[0]
        if sequence.origin and sequence.origin.pages:
            self._inherit(sequence, sequence.origin)
        if not self._grow(sequence):
            self._forget_pages(sequence)
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _inherit(self, heir: Sequence, origin: Sequence) -> None:
        """Full pages never change, so all heirs share them. The last takes the open page too, and the rest redo it."""
        origin.heirs -= 1
        if origin.heirs:
            heir.pages = self.pool.share(origin.pages[: origin.computed // PAGE_TOKENS])
            heir.computed = len(heir.pages) * PAGE_TOKENS
        else:
            heir.pages, heir.computed = self.pool.share(origin.pages), origin.computed
            self.remove(origin)

    def _forget_pages(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.computed = 0
