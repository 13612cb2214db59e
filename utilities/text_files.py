"""Read a text file as an editor on any system may have saved it."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from utilities.errors import LoadError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """With every kind of line ending as a line feed."""
    try:
        with file.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as text:
            yield text
    except OSError as error:
        raise LoadError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        before = error.object[max(error.start - 30, 0) : error.start].decode(error.encoding, "ignore")
        raise LoadError(f"{file} is not valid {error.encoding.upper()} after {before!r}. Save it as UTF-8") from None


def read_text(file: Path) -> str:
    with open_text(file) as text:
        return text.read()


def parse_json_line(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{where}: not JSON ({error}). Write one object per line, or name the file .txt") from None
