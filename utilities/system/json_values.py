"""Measure, check and write JSON values, which may be large, without stalling the other threads."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_VALUES_AT_ONCE = 20_000  # about 20 ms of encoding
ITEMS_AT_ONCE = 256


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


def encode_in_pieces(value: Any, encoder: json.JSONEncoder) -> Iterator[str]:
    """Yield the text of `encoder.encode`. A large value comes in pieces, between which other threads get the GIL.

    `encoder.iterencode` would do that too, but in Python, which takes over twice as long.
    """
    if _is_small(value):
        yield encoder.encode(value)
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield ", " if number else "{"
            yield encoder.encode({key: None}).removeprefix("{").removesuffix("null}")
            yield from encode_in_pieces(item, encoder)
        yield "}"
    else:
        for start in range(0, len(value), ITEMS_AT_ONCE):
            yield ", " if start else "["
            yield from _encode_items(value[start : start + ITEMS_AT_ONCE], encoder)
        yield "]"


def _encode_items(items: list[Any], encoder: json.JSONEncoder) -> Iterator[str]:
    """Yield the text of some of a list's items, with commas between them."""
    if _is_small(items):
        yield encoder.encode(items)[1:-1]
        return
    for number, item in enumerate(items):
        if number:
            yield ", "
        yield from encode_in_pieces(item, encoder)


def _is_small(value: Any) -> bool:
    return measure(value, MAX_VALUES_AT_ONCE).values <= MAX_VALUES_AT_ONCE
