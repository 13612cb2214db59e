"""Decide when a sequence ends, and how much of its text is safe to show until then."""

from __future__ import annotations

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


class StopStrings:
    """Finds stop strings in streamed text. The result does not depend on how the stream is cut into chunks.

    With `keep`, the output ends with the stop string. Without it, text that may be the start of a stop string is held
    back until the next chunks show whether it is one.
    """

    def __init__(self, stops: tuple[str, ...], keep: bool) -> None:
        self._stops = stops
        self._keep = keep
        self._partial_match = ""  # the longest end of the text so far that is the start of a stop string
        self.matched: str | None = None

    def feed(self, new_text: str, can_stop: bool = True) -> tuple[str, bool]:
        """Return the text that is safe to show, and whether a stop string ended within `new_text`.

        Unless `can_stop`, such a stop string is ordinary text.
        """
        text = self._partial_match + new_text
        new_start = len(self._partial_match)
        match = self._first_match(text, new_start) if can_stop else None
        if match is not None:
            end, start = match
            self._partial_match = ""
            self.matched = text[start:end]
            return (text[new_start:end] if self._keep else text[:start]), True
        safe_end = min((start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._partial_match = text[safe_end:]
        return (new_text if self._keep else text[:safe_end]), False

    def flush(self) -> str:
        """Return the text that was held back for a stop string that never came."""
        return "" if self._keep else self._partial_match

    def _first_match(self, text: str, new_start: int) -> tuple[int, int] | None:
        """Return the end and start of the first stop string to end in `text[new_start:]`. The longest wins a tie."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, new_start + 1 - len(stop)))
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches) if matches else None


def start_of_partial_match(text: str, stop: str) -> int:
    """Return the index from which the rest of `text` is an unfinished `stop`, or `len(text)` if there is none."""
    start = text.find(stop[0], max(0, len(text) + 1 - len(stop)))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
