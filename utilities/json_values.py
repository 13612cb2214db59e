"""Measure, check and write JSON values, which may be large, without stalling the other threads."""

from __future__ import annotations

import io
import json
import math
from typing import Any, NamedTuple

MAX_VALUES_AT_ONCE = 20_000  # about 20 ms of encoding


class Size(NamedTuple):
    values: int  # in its lists and objects, at any depth
    characters: int  # of its strings and keys


def measure(value: Any, max_values: float = math.inf) -> Size:
    """Return the size of a JSON value. Counting stops once there are more than `max_values`."""
    values = characters = 0
    unvisited = [value]
    while unvisited and values <= max_values:
        current = unvisited.pop()
        if isinstance(current, str):
            characters += len(current)
        elif isinstance(current, dict):
            values += len(current)
            unvisited += current
            unvisited += current.values()
        elif isinstance(current, list):
            values += len(current)
            unvisited += current
    return Size(values, characters)


def find_broken_character(value: Any) -> str:
    """Return a complaint if a string in the value is not Unicode, which no tokenizer takes, or else ""."""
    try:
        json.dumps(value, ensure_ascii=False, skipkeys=True, default=str).encode()
    except UnicodeEncodeError as error:
        return f"the text has {error.object[error.start]!a}, which is only part of a character"
    return ""


def encode_without_stalling(value: Any, encoder: json.JSONEncoder) -> str:
    """Do as `encoder.encode` does, but in Python if the value is large. That is slower, and it shares the GIL."""
    if measure(value, MAX_VALUES_AT_ONCE).values <= MAX_VALUES_AT_ONCE:
        return encoder.encode(value)
    text = io.StringIO()
    text.writelines(encoder.iterencode(value))
    return text.getvalue()
