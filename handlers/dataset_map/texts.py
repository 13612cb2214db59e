"""The texts of a data file, one at a time: plain lines, JSON Lines, CSV or Parquet."""

from __future__ import annotations

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from utilities.errors import LoadError
from utilities.files import JSON_SUFFIXES, open_text, parse_json_line

DELIMITERS = ",;\t|"


def read_texts(file: Path, column: str) -> Iterator[str]:
    """A blank line is no record. A record with no text is an error, since the rows after it would shift."""
    suffix = file.suffix.lower()
    reader = _parquet if suffix == ".parquet" else _table if suffix in (".csv", ".tsv") else _lines
    for where, text in reader(file, column):
        if not (isinstance(text, str) and text.strip()):
            raise LoadError(
                f"{file}, {where}: {column!r} should be some text, got {text!r:.80}. --column names another"
            )
        yield text


def _lines(file: Path, column: str) -> Iterator[tuple[str, Any]]:
    as_json = file.suffix.lower() in JSON_SUFFIXES
    with open_text(file) as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            record = parse_json_line(line, f"{file}, line {number}") if as_json else line.removesuffix("\n")
            yield f"line {number}", record.get(column) if isinstance(record, dict) else record


def _table(file: Path, column: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(sys.maxsize)
    with open_text(file) as lines:
        # The header says what the delimiter is. The texts, which are full of commas, would mislead a guess.
        skipped, header = next(((number, line) for number, line in enumerate(lines, start=1) if line.strip()), (0, ""))
        delimiter = max(DELIMITERS, key=header.count) if file.suffix.lower() == ".csv" else "\t"
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
        index = _index_of(column, names, file)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
        try:
            for row in (row for row in rows if any(cell.strip() for cell in row)):
                if len(row) != len(names):
                    raise csv.Error(f"it has {len(row)} fields, and the header {len(names)}")
                yield f"line {skipped + rows.line_num}", row[index]
        except csv.Error as error:
            raise LoadError(f"{file}, line {skipped + rows.line_num}: {error}. Check its quotes") from None


def _parquet(file: Path, column: str) -> Iterator[tuple[str, Any]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise LoadError('Parquet needs pyarrow. In a clone, run: pip install ".[parquet]"') from None
    try:
        table = parquet.ParquetFile(file)
        name = table.schema_arrow.names[_index_of(column, table.schema_arrow.names, file)]
        texts = (text for batch in table.iter_batches(1024, columns=[name]) for text in batch.column(0).to_pylist())
        yield from ((f"row {number}", text) for number, text in enumerate(texts, start=1))
    except (OSError, ArrowException) as error:
        raise LoadError(f"{file} cannot be read as Parquet: {error}") from None


def _index_of(column: str, names: list[str], file: Path) -> int:
    for spellings, wanted in [(names, column), ([name.lower() for name in names], column.lower())]:
        if wanted in spellings:
            return spellings.index(wanted)
    raise LoadError(f"{file} has no column {column!r}. Its header names {names!r:.200}. Choose one with --column")
