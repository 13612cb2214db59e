"""Speculative decoding by prompt lookup, also called n-gram speculation. draft_model.py has the other kind.

A `Proposer` guesses draft tokens. The scheduler adds them to a step, and `GenerationTask.record` verifies them.
"""

from __future__ import annotations

import sys
from itertools import cycle, islice
from typing import Protocol

# The length of a matching n-gram, and how many draft tokens it earns, longest first. Draft tokens make a step slower,
# and a short match is often chance.
DRAFT_LENGTH_BY_NGRAM = {8: 32, 4: 3}


class Proposer(Protocol):
    """Guesses one sequence's next tokens. A wrong guess costs time, and changes nothing else."""

    proposes_every_step: bool  # then it gets an even share of a step's draft tokens, and otherwise all that are left

    def propose(self, tokens: list[int], max_tokens: int) -> tuple[int, ...]:
        """Return up to `max_tokens` draft tokens. `tokens` must extend those of the previous call."""

    def release(self) -> None:
        """Free what is held for the sequence, which has ended or been preempted."""


class PromptLookup:
    """Proposes the tokens that followed the last time that one sequence ended in the same n-gram."""

    proposes_every_step = False

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length  # of the sequence, prompt included
        self._text = ""  # one character per token, so that `str.rfind` does the searching

    def propose(self, tokens: list[int], max_tokens: int) -> tuple[int, ...]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        max_tokens = min(max_tokens, self._max_length - 1 - len(tokens))  # the final token is never an input
        for ngram_size, draft_length in DRAFT_LENGTH_BY_NGRAM.items():
            match_start = self._text.rfind(self._text[-ngram_size:], 0, -1)
            if match_start >= 0:
                match_end = match_start + ngram_size
                continuation = tokens[match_end : match_end + draft_length]
                # A continuation that runs into the end of the sequence means that the text is looping.
                return tuple(islice(cycle(continuation), min(draft_length, max_tokens)))
        return ()

    def release(self) -> None:
        """Do nothing: the text goes with this object."""
