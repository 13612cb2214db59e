"""Decide when a sequence ends, and how much of its text is safe to show until then."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter

from utilities.types import FinishReason, Stopping


def finish_reason_for_token(
    stopping: Stopping, token_id: int, generated_count: int, elapsed_seconds: float
) -> FinishReason | None:
    """Return why generation ends at this token, or None if it goes on. `generated_count` includes the token.

    Stop strings need the text, so `StopStrings` checks those.
    """
    if token_id in stopping.end_tokens:
        return "eos_token"
    out_of_time = stopping.max_time is not None and elapsed_seconds >= stopping.max_time
    if out_of_time or generated_count >= stopping.max_new_tokens:
        return "length"
    return None


class StopMatcher:
    """An Aho-Corasick automaton over some stop strings, so that the work for a character does not grow with them.

    A state is made only when a text first reaches it. Making them all could take a second.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops))
        self.start = MatchState(depth=0, first=0, end=len(self._stops))

    def step(self, state: MatchState, character: str) -> MatchState:
        """Return the state of a text, given that of the text without this last character."""
        # Follow ever shorter ends of the text until one has met the character before, and then come back.
        unexplored = []
        suffix: MatchState | None = state
        while suffix and character not in suffix.following:
            unexplored.append(suffix)
            suffix = suffix.shorter
        reached = suffix.following[character] if suffix else self.start
        for suffix in reversed(unexplored):
            reached = suffix.following[character] = self._extend(suffix, character, shorter=reached)
        return reached

    def _extend(self, state: MatchState, character: str, shorter: MatchState) -> MatchState:
        """Return the state one character deeper, or `shorter` if no stop string goes on that way."""
        next_character = itemgetter(slice(state.depth, state.depth + 1))
        first = bisect_left(self._stops, character, state.first, state.end, key=next_character)
        end = bisect_right(self._stops, character, first, state.end, key=next_character)
        if first == end:
            return shorter
        depth = state.depth + 1
        match = self._stops[first] if len(self._stops[first]) == depth else shorter.match
        unfinished = depth if len(self._stops[end - 1]) > depth else shorter.unfinished
        return MatchState(depth, first, end, shorter, match, unfinished)


@dataclass(eq=False, slots=True)
class MatchState:
    """The longest end of a text that begins a stop string."""

    depth: int  # its length
    first: int  # the range of the sorted stop strings that it begins
    end: int
    shorter: MatchState | None = None  # the next longest such end
    match: str | None = None  # the longest stop string that the text ends with
    unfinished: int = 0  # the length of the longest end that may yet grow into one
    following: dict[str, MatchState] = field(default_factory=dict)


class StopStrings:
    """Finds stop strings in streamed text. The result does not depend on how the stream is cut into chunks.

    With `keep`, the output ends with the stop string. Without it, text that may be the start of a stop string is held
    back until the next chunks show whether it is one.
    """

    def __init__(self, matcher: StopMatcher, keep: bool) -> None:
        self._matcher = matcher
        self._keep = keep
        self._state = matcher.start
        self._held = ""
        self.matched: str | None = None

    def feed(self, new_text: str, can_stop: bool = True) -> tuple[str, bool]:
        """Return the text that is safe to show, and whether a stop string ended within `new_text`.

        Unless `can_stop`, such a stop string is ordinary text. Of those that end together, the longest wins.
        """
        state = self._state
        for count, character in enumerate(new_text, start=1):
            state = state.following.get(character) or self._matcher.step(state, character)
            if state.match and can_stop:
                text, self._held = self._held + new_text[:count], ""
                self.matched = state.match
                return (text if self._keep else text.removesuffix(state.match)), True
        self._state = state
        if self._keep:
            return new_text, False
        text = self._held + new_text
        safe_end = len(text) - state.unfinished
        self._held = text[safe_end:]
        return text[:safe_end], False

    def flush(self) -> str:
        """Return the text that was held back for a stop string that never came."""
        return self._held
