"""Read the texts of a data file one at a time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from utilities.errors import LoadError
from utilities.system.data_files import read_rows
from utilities.system.json_values import find_broken_character


def read_texts(file: Path, column: str) -> Iterator[str]:
    """Yield the text of each row. Blank lines are skipped.

    A row that has no text is an error, since skipping it would shift the numbers of all later rows.
    """
    for location, value, problem, _ in read_rows(file, [column], other_columns=False):
        text = value.get(column) if isinstance(value, dict) else value
        if not (problem or (isinstance(text, str) and text.strip())):
            problem = f"{column!r} should be some text, got {text!r:.80}. --column names another"
        if problem := problem or find_broken_character(text):
            raise LoadError(f"{file}, {location}: {problem}")
        yield str(text)
