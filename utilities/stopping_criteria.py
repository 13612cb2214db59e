"""Decide when a sequence ends, and how much of its text is safe to show until then."""

from __future__ import annotations

from utilities.types import FinishReason, Stopping


class StopStrings:
    """Finds stop strings in text that arrives in pieces. The outcome does not depend on where the pieces are cut."""

    def __init__(self, stops: tuple[str, ...], keep: bool) -> None:
        self._stops = stops
        self._keep = keep
        self._open = ""  # the end of the text so far, as far back as a stop could have begun

    def feed(self, piece: str, armed: bool = True) -> tuple[str, bool]:
        """The text to release, and whether a stop ended within `piece`. Unless `armed`, none counts."""
        text = self._open + piece
        shown = len(self._open) if self._keep else 0  # a stop that is kept need not be held back
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self._open) + 1 - len(stop)))) >= 0
        ]
        if matches and armed:
            end, start = min(matches)
            self._open = ""
            return text[shown : end if self._keep else start], True
        settled = min((start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._open = text[settled:]
        return piece if self._keep else text[:settled], False

    def flush(self) -> str:
        """What was held back for a stop that never came."""
        return "" if self._keep else self._open


def start_of_partial_match(text: str, stop: str) -> int:
    start = max(0, len(text) + 1 - len(stop))
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)


def finish_by_token(stopping: Stopping, token_id: int, generated: int, seconds: float) -> FinishReason | None:
    if token_id in stopping.end_tokens:
        return "eos_token"
    out_of_time = stopping.max_time is not None and seconds >= stopping.max_time
    return "length" if generated >= stopping.max_new_tokens or out_of_time else None
