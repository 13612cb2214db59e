"""Decide what each step computes: first come, first served, within a token budget and the free pages."""

from __future__ import annotations

from collections import deque

from utilities.engine.pages import PagePool
from utilities.engine.sequence import Sequence, Work


class Scheduler:
    """Every sequence must fit the pool by itself. Then the oldest always advances, so all of them finish."""

    def __init__(self, pool: PagePool, max_sequences: int, prefill_budget: int) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._prefill_budget = prefill_budget

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)

    def schedule(self) -> list[Work]:
        """Decoding is outside the budget, so a long prompt delays a stream by one chunk at most."""
        self._make_room_for_running()
        budget = self._prefill_budget
        step: list[Work] = []
        while len(step) < len(self.running) or (budget > 0 and self._admit()):
            sequence = self.running[len(step)]
            count = 1
            if sequence.uncomputed > 1:  # only the newest can be part-way through, so some budget is left
                count = min(sequence.uncomputed, budget)
                budget -= count
            step.append(Work(sequence, sequence.computed, sequence.computed + count))
            sequence.computed += count
        return step

    def _make_room_for_running(self) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.pool.grow(sequence.pages, len(sequence.tokens)):
                index += 1
            else:
                self._preempt_newest()

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self.pool.release(sequence.pages)
        sequence.computed = 0
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self) -> bool:
        """A prompt gets all its pages at once, so that it is not started only to be thrown away."""
        if not self.waiting or len(self.running) == self._max_sequences:
            return False
        if not self.pool.grow(self.waiting[0].pages, len(self.waiting[0].tokens)):
            return False
        self.running.append(self.waiting.popleft())
        return True
