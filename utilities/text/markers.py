"""Find markers, such as <think> or <tool_call>, in text that arrives in pieces."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

TAG = re.compile(r"([<\[][^<>\[\]]+[>\]])")  # the shape of nearly every added token, such as <|im_end|> or [INST]
MAX_HELD_LENGTH = 64  # more than any marker has


class Found(NamedTuple):
    """Text that has been cut at a marker. With no marker, `after` may still become one, and must be read again."""

    before: str
    marker: str | None
    after: str


def find_marker(text: str, markers: Sequence[str]) -> Found:
    """Cut the text at its first marker, or else where one may be starting."""
    matches = [(text.find(marker), marker) for marker in markers if marker in text]
    if matches:
        start, marker = min(matches)
        return Found(text[:start], marker, text[start + len(marker) :])
    start = min((start_of_partial_match(text, marker) for marker in markers), default=len(text))
    return Found(text[:start], None, text[start:])


def start_of_partial_match(text: str, marker: str) -> int:
    """Return the index from which the rest of `text` is an unfinished `marker`, or `len(text)` if there is none."""
    start = text.find(marker[0], max(0, len(text) + 1 - len(marker)))
    while start >= 0:
        if marker.startswith(text[start:]):
            return start
        start = text.find(marker[0], start + 1)
    return len(text)


def may_become(text: str, markers: Sequence[str]) -> bool:
    """Whether the text is so far only white space and the beginning of a marker."""
    return any(marker.startswith(text.lstrip()) for marker in markers)


def unfinished_marker_as_text(held: str) -> str:
    """Return what to show of a marker that the reply's end cut off. One that has a whole tag in it was not text."""
    return "" if ">" in held else held


class BlankRun:
    """Keeps a long run of white space from a reader, which would otherwise read all of it again at every token."""

    def __init__(self) -> None:
        self._parts: list[str] = []

    def pass_on(self, text: str, held: str, is_last: bool) -> str:
        """Return the text that the reader should add to what it holds. It gets none until such a run has ended."""
        if len(held) > MAX_HELD_LENGTH and not text.strip() and not is_last:
            self._parts.append(text)
            return ""
        if self._parts:
            text, self._parts = "".join(self._parts) + text, []
        return text
