"""Read the texts of a data file one at a time. The file holds plain lines, JSON Lines, CSV, TSV or Parquet."""

from __future__ import annotations

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from utilities.errors import LoadError
from utilities.files import JSON_SUFFIXES, open_text, parse_json_line

LocatedValues: TypeAlias = Iterator[tuple[str, Any]]  # each record's place in its file, such as "line 3", and its value

CSV_DELIMITERS = ",;\t|"
PARQUET_BATCH_ROWS = 1024


def read_texts(file: Path, column: str) -> Iterator[str]:
    """Yield the text of each record. Blank lines are skipped.

    A record that has no text is an error, since skipping it would shift the numbers of all later rows.
    """
    readers = {".parquet": _read_parquet, ".csv": _read_table, ".tsv": _read_table}
    read = readers.get(file.suffix.lower(), _read_lines)
    for location, text in read(file, column):
        if not (isinstance(text, str) and text.strip()):
            raise LoadError(
                f"{file}, {location}: {column!r} should be some text, got {text!r:.80}. --column names another"
            )
        yield text


def _read_lines(file: Path, column: str) -> LocatedValues:
    """Read plain text or JSON Lines, in which a record is a string or an object."""
    is_json = file.suffix.lower() in JSON_SUFFIXES
    with open_text(file) as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            record = parse_json_line(line, f"{file}, line {number}") if is_json else line.removesuffix("\n")
            yield f"line {number}", record.get(column) if isinstance(record, dict) else record


def _read_table(file: Path, column: str) -> LocatedValues:
    """Read CSV or TSV. The header alone decides a CSV's delimiter, since the texts are full of commas."""
    csv.field_size_limit(sys.maxsize)
    with open_text(file) as lines:
        non_blank_lines = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
        header_number, header = next(non_blank_lines, (0, ""))
        delimiter = max(CSV_DELIMITERS, key=header.count) if file.suffix.lower() == ".csv" else "\t"
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
        index = _find_column(column, names, file)

        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
        try:
            for row in rows:
                if not any(cell.strip() for cell in row):
                    continue
                if len(row) != len(names):
                    raise csv.Error(f"it has {len(row)} fields, and the header {len(names)}")
                yield f"line {header_number + rows.line_num}", row[index]
        except csv.Error as error:
            raise LoadError(f"{file}, line {header_number + rows.line_num}: {error}. Check its quotes") from None


def _read_parquet(file: Path, column: str) -> LocatedValues:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise LoadError('Parquet needs pyarrow. In a clone, run: pip install ".[parquet]"') from None
    try:
        table = parquet.ParquetFile(file)
        names = table.schema_arrow.names
        batches = table.iter_batches(PARQUET_BATCH_ROWS, columns=[names[_find_column(column, names, file)]])
        texts = (text for batch in batches for text in batch.column(0).to_pylist())
        for number, text in enumerate(texts, start=1):
            yield f"row {number}", text
    except (OSError, ArrowException) as error:
        raise LoadError(f"{file} cannot be read as Parquet: {error}") from None


def _find_column(column: str, names: list[str], file: Path) -> int:
    """Return the column's index. Case is ignored only if no name matches exactly."""
    if column in names:
        return names.index(column)
    lower_case_names = [name.lower() for name in names]
    if column.lower() in lower_case_names:
        return lower_case_names.index(column.lower())
    raise LoadError(f"{file} has no column {column!r}. Its header names {names!r:.200}. Choose one with --column")
