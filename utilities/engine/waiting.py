"""The queue of sequences that wait for a place in the batch, and the rules by which they take turns."""

from __future__ import annotations

from bisect import insort
from operator import attrgetter

from utilities.engine.sequence import Sequence

TURN_STEPS = 128  # how long a sequence keeps its place in the batch while other requests wait
STEPS_BETWEEN_ROTATIONS = 16  # a step that ends turns cannot overlap the one before, so they end together
MAX_OVERTAKES = 256  # how many short sequences may pass one that lacks pages, which then cannot starve


class WaitingQueue(list[Sequence]):
    """Serves requests in rounds, with one sequence of each in a round, and in order of arrival within it.

    So one request's many sequences do not go before everyone else's first.
    """

    def __init__(self) -> None:
        super().__init__()
        self._current_round = 0

    def add(self, sequence: Sequence, later_rounds: int = 0) -> None:
        sequence.round = self._current_round + 1 + later_rounds
        insort(self, sequence, key=attrgetter("round"))

    def add_first(self, sequence: Sequence) -> None:
        """Put a sequence ahead of all others, because it has waited its turn already."""
        sequence.round = 0
        self.insert(0, sequence)

    def take(self, sequence: Sequence) -> None:
        if sequence is self[0]:
            self._current_round = max(self._current_round, sequence.round)
        self.remove(sequence)
        sequence.times_overtaken = 0

    def swap(self, one: Sequence, other: Sequence) -> None:
        one_index, other_index = self.index(one), self.index(other)
        self[one_index], self[other_index] = other, one
        one.round, other.round = other.round, one.round

    def find_overtaker(self) -> Sequence | None:
        """Return the shortest sequence, if it may pass the first. It must be at most half as long."""
        if not self or self[0].times_overtaken >= MAX_OVERTAKES:
            return None
        shortest = min(self, key=lambda sequence: len(sequence.tokens))
        return shortest if 2 * len(shortest.tokens) <= len(self[0].tokens) else None


def has_earned_its_pages(sequence: Sequence) -> bool:
    """Whether a sequence has generated enough that computing it again is a fair price for letting another in.

    Half of its tokens must be new since it was last computed, which keeps such work in proportion to the rest.
    """
    return len(sequence.tokens) >= 2 * sequence.prefilled_length
