"""Which sequences are in the batch and which wait for a place, and the rules by which they take turns."""

from __future__ import annotations

import math
from bisect import insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from utilities.engine.sequence import Sequence

TURN_STEPS = 128  # how long a sequence keeps its place in the batch while other requests wait
STEPS_BETWEEN_ROTATIONS = 16  # a step that ends turns cannot overlap the one before, so they end together
MAX_OVERTAKES = 256  # how many short sequences may pass one that lacks pages, which then cannot starve


@dataclass(slots=True)
class _Turn:
    round: int = 0  # the sequence's place in the queue, while it waits
    times_overtaken: int = 0  # by shorter sequences, while it is first in the queue and lacks pages
    start: int = 0  # the step at which it last joined the batch
    prefilled_length: int = 0  # how many tokens it had when it last started from nothing


class Turns:
    """Serves requests in rounds, with one sequence of each in a round, and in order of arrival within it.

    So one request's many sequences do not go before everyone else's first. While requests wait, a sequence that has had
    its turn is suspended: it goes back to the queue, and keeps its pages for as long as there is room.

    `find_pages` says whether a waiting sequence has room to run. It may take the pages of those that it is given.
    """

    def __init__(self, max_sequences: int, find_pages: Callable[[Sequence, list[Sequence]], bool]) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # in the order in which they joined the batch
        self.suspended: list[Sequence] = []  # those of the waiting that hold pages
        self._max_sequences = max_sequences
        self._find_pages = find_pages
        self._turns: dict[Sequence, _Turn] = {}
        self._current_round = 0
        self._steps = 0

    def add(self, sequence: Sequence) -> None:
        """Queue a new sequence. A beam's child goes to the front, except at the end of each of its search's turns."""
        self._turns[sequence] = _Turn()
        if sequence.parent is None:
            self._queue(sequence, later_rounds=sequence.number)
        elif len(sequence.tokens) % TURN_STEPS:
            self.waiting.insert(0, sequence)
        else:
            self._queue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self._turns.pop(sequence, None):
            (self.running if sequence in self.running else self.waiting).remove(sequence)

    def requeue_newest(self) -> Sequence:
        """Move the batch's newest sequence to the front of the queue, since it has waited its turn, and return it."""
        sequence = self.running.pop()
        self._turns[sequence].round = 0
        self.waiting.insert(0, sequence)
        return sequence

    def may_end(self) -> bool:
        """Whether turns can end in the next step: one of a few, in which several requests compete for the batch."""
        if self._steps % STEPS_BETWEEN_ROTATIONS or not self.waiting:
            return False
        group = self.waiting[0].group
        return any(sequence.group is not group for sequence in chain(self.running, self.waiting))

    def fill_batch(self) -> None:
        """Choose the sequences of the next step."""
        self._admit_waiting()
        if self.may_end():
            self._end_turns()
            self._admit_waiting()
        self._steps += 1

    def _queue(self, sequence: Sequence, later_rounds: int = 0) -> None:
        self._turns[sequence].round = self._current_round + 1 + later_rounds
        insort(self.waiting, sequence, key=lambda queued: self._turns[queued].round)

    def _admit_waiting(self) -> None:
        """Fill the batch from the front of the queue.

        If the first sequence lacks pages, others go ahead of it: short ones that fit, and those that have their own.
        """
        while self.waiting and self._admit(self._prefer_suspended(self.waiting[0])):
            pass
        if len(self.running) == self._max_sequences:
            return
        while (short := self._find_overtaker()) and self._admit(short):
            self._turns[self.waiting[0]].times_overtaken += 1
        while self.suspended and self._admit(self.suspended[0]):
            pass

    def _prefer_suspended(self, sequence: Sequence) -> Sequence:
        """Return a waiting sequence, or a suspended one of the same request, which then takes its place in the queue.

        Otherwise each turn would start one more, until all of a request's sequences were half done and held memory.
        """
        sibling = next((other for other in self.suspended if other.group is sequence.group), None)
        if sibling is None or sequence.parent or sequence in self.suspended:
            return sequence
        place, siblings_place = self.waiting.index(sequence), self.waiting.index(sibling)
        self.waiting[place], self.waiting[siblings_place] = sibling, sequence
        turn, siblings_turn = self._turns[sequence], self._turns[sibling]
        turn.round, siblings_turn.round = siblings_turn.round, turn.round
        return sibling

    def _find_overtaker(self) -> Sequence | None:
        """Return the shortest waiting sequence, if it may pass the first. It must be at most half as long."""
        if not self.waiting or self._turns[self.waiting[0]].times_overtaken >= MAX_OVERTAKES:
            return None
        shortest = min(self.waiting, key=lambda sequence: len(sequence.tokens))
        return shortest if 2 * len(shortest.tokens) <= len(self.waiting[0].tokens) else None

    def _admit(self, sequence: Sequence) -> bool:
        """Move a waiting sequence into the batch if there is room, and return whether there was."""
        if len(self.running) == self._max_sequences:
            return False
        is_suspended = sequence in self.suspended
        evictable = [other for other in self.suspended if other is not sequence]
        # A suspended sequence may take any other's pages to join an empty batch, so something always runs.
        if self.running or not is_suspended:
            evictable = list(filter(self._has_earned_its_pages, evictable))
        if not self._find_pages(sequence, evictable):
            return False
        turn = self._turns[sequence]
        if is_suspended:
            self.suspended.remove(sequence)
        else:
            turn.prefilled_length = len(sequence.tokens)
        if sequence is self.waiting[0]:
            self._current_round = max(self._current_round, turn.round)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        turn.start, turn.times_overtaken = self._steps, 0
        return True

    def _has_earned_its_pages(self, sequence: Sequence) -> bool:
        """Whether a sequence has generated enough that computing it again is a fair price for letting another in.

        Half of its tokens must be new since it was last computed, which keeps such work in proportion to the rest.
        """
        return len(sequence.tokens) >= 2 * self._turns[sequence].prefilled_length

    def _end_turns(self) -> None:
        """Suspend each sequence whose turn is over, for as long as another request is waiting to take its place."""
        while sequence := self._find_turn_to_end():
            successor = next((other for other in self.waiting if other.group is not sequence.group), None)
            if successor is None:
                break
            self.running.remove(sequence)
            self.suspended.append(sequence)
            self._queue(sequence)
            self._admit(self._prefer_suspended(successor))

    def _find_turn_to_end(self) -> Sequence | None:
        """Return the oldest sequence if it has had its turn, or else one of a request that has over half the batch."""
        if not self.running:
            return None
        if self._steps - self._turns[self.running[0]].start >= TURN_STEPS:
            return self.running[0]
        ((group, count),) = Counter(sequence.group for sequence in self.running).most_common(1)
        if count <= math.ceil(self._max_sequences / 2):
            return None
        return next(sequence for sequence in self.running if sequence.group is group)
