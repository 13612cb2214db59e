"""Read a user's data file one row at a time: plain lines, JSON Lines, a JSON array, CSV, TSV or Parquet."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from utilities.errors import LoadError
from utilities.system.files import open_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_DELIMITERS = ",;\t|"
PARQUET_BATCH_ROWS = 1024
PLAIN_TEXT_ADVICE = ", or name the file .txt"


class Row(NamedTuple):
    location: str  # such as "line 3"
    value: Any  # a string, any other JSON value, or a table's cells by column
    problem: str = ""  # why this one row could not be read
    text: str = ""  # the line itself, if it is not the JSON that it should be


def read_rows(file: Path, columns: Sequence[str], *, other_columns: bool, detect_json: bool = False) -> Iterator[Row]:
    """Yield each row that is not blank. The file's suffix gives its format.

    A table must have one of `columns`, and its rows get the first that it has under that exact name. A Parquet file's
    others are read only if `other_columns` is true. With `detect_json`, a file whose suffix says nothing is JSON if it
    begins with a brace. A fault that leaves it unclear where the rows begin is raised as a `LoadError`.
    """
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        yield from _read_parquet(file, columns, other_columns)
        return
    with open_text(file) as text:
        lines = enumerate(text, start=1)
        first_number, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
        if not first:
            return
        lines_from_first = chain([(first_number, first)], lines)
        start = first.strip()
        if suffix in (".csv", ".tsv"):
            yield from _read_table(file, first, first_number, text, columns)
        elif suffix == ".json" and (start.startswith("[") or start == "{"):
            yield from _read_json_document(file, "\n" * (first_number - 1) + first + text.read())
        elif suffix in JSON_SUFFIXES or (detect_json and suffix != ".txt" and start.startswith("{")):
            yield from (_read_json_line(f"line {number}", line) for number, line in lines_from_first if line.strip())
        else:
            yield from (Row(f"line {number}", line.rstrip("\n")) for number, line in lines_from_first if line.strip())


def _read_json_line(location: str, line: str) -> Row:
    try:
        return Row(location, json.loads(line))
    except (ValueError, RecursionError) as error:
        return Row(location, None, f"not JSON ({error}). Write one object per line{PLAIN_TEXT_ADVICE}", line)


def _read_json_document(file: Path, text: str) -> Iterator[Row]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{file} is not JSON: {error}") from None
    for number, value in enumerate(document if isinstance(document, list) else [document], start=1):
        yield Row(f"item {number}", value)


def _read_table(
    file: Path, header: str, header_number: int, lines: Iterable[str], columns: Sequence[str]
) -> Iterator[Row]:
    """Read CSV or TSV. The header alone decides a CSV's delimiter, since the texts are full of commas."""
    csv.field_size_limit(sys.maxsize)
    delimiter = max(CSV_DELIMITERS, key=header.count) if file.suffix.lower() == ".csv" else "\t"
    names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter))]
    column, index = _find_column(columns, names, file)
    names[index] = column
    names = _make_distinct(names)
    row_lines: list[str] = []

    def remembered_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    rows = csv.reader(remembered_lines(), delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    while True:
        location = f"line {header_number + rows.line_num + 1}"
        row_lines.clear()
        try:
            cells = next(rows, None)
            if delimiter == "\t":
                _refuse_merged_rows(row_lines, len(names))
        except csv.Error as error:
            if len(row_lines) > 1:
                raise LoadError(f"{file}, {location}: {error}. Check its quotes") from None
            yield Row(location, None, f"{error}. Check its quotes")
            continue
        if cells is None:
            return
        if not any(cell.strip() for cell in cells) and '"' not in row_lines[0]:
            continue
        if len(cells) == len(names):
            yield Row(location, dict(zip(names, cells, strict=True)))
        else:
            yield Row(location, None, f"it has {len(cells)} fields, and the header {len(names)}. Check its quotes")


def _make_distinct(names: Sequence[str]) -> list[str]:
    """Number the repeats of a column's name as pandas does, as in `note` and `note.1`, so that none hides another."""
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}.{number}" for number in count(1))
        distinct.append(next(new for new in numbered if new not in (*names, *distinct)) if name in distinct else name)
    return distinct


def _refuse_merged_rows(lines: Sequence[str], width: int) -> None:
    """Raise if one quoted row's lines could each be a row. Many programs write TSV with no quoting at all."""
    if sum(1 for line in lines if line.strip() and line.count("\t") == width - 1) > 1:
        raise csv.Error(
            f"a quotation mark there is closed only {len(lines) - 1} lines later, so they may be one row or several. "
            "CSV and JSON Lines leave no such doubt"
        )


def _read_parquet(file: Path, columns: Sequence[str], other_columns: bool) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise LoadError('Parquet needs pyarrow. In a clone, run: pip install ".[parquet]"') from None
    try:
        table = parquet.ParquetFile(file)
        names = table.schema_arrow.names
        column, index = _find_column(columns, names, file)
        batches = table.iter_batches(PARQUET_BATCH_ROWS, columns=None if other_columns else [names[index]])
        for number, cells in enumerate((cells for batch in batches for cells in batch.to_pylist()), start=1):
            cells[column] = cells.pop(names[index])
            yield Row(f"row {number}", cells)
    except (OSError, ArrowException) as error:
        raise LoadError(f"{file} cannot be read as Parquet: {error}") from None


def _find_column(columns: Sequence[str], names: list[str], file: Path) -> tuple[str, int]:
    """Return the first of `columns` that is there, and its index. Case is ignored only if no name matches exactly."""
    lower_case_names = [name.lower() for name in names]
    for column in columns:
        if column in names:
            return column, names.index(column)
        if column.lower() in lower_case_names:
            return column, lower_case_names.index(column.lower())
    advice = "Choose one with --column, or remove any title above the header"
    wanted = " or ".join(map(repr, columns))
    raise LoadError(f"{file} has no column {wanted}. Its header names {names!r:.200}. {advice}")
