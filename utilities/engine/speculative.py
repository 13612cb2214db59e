"""Guess a sequence's next tokens from what followed the last time that it ended this way."""

from __future__ import annotations

import sys
from itertools import cycle, islice

# How long a match is, and how many guesses it earns. A step with guesses is slower, and short matches are often chance.
GUESSES_BY_MATCH = ((8, 32), (4, 3))


class PromptLookup:
    def __init__(self, final_length: int) -> None:
        self._final_length = final_length
        self._text = ""  # a character per token, so that `rfind` does the searching

    def propose(self, tokens: list[int], most: int) -> tuple[int, ...]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        most = min(most, self._final_length - 1 - len(tokens))  # the last token is never an input
        for length, earned in GUESSES_BY_MATCH:
            if (start := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                followers = tokens[start + length : start + length + earned]
                return tuple(islice(cycle(followers), min(earned, most)))  # a recent match means a loop
        return ()
