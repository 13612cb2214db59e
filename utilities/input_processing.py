"""Read a request's bytes as a bare prompt, a JSON object or several records.

formats/registry.py then finds the format of each body.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_core import from_json

from utilities.errors import RequestError
from utilities.formats.base import Body
from utilities.formats.registry import EXPECTED_BODIES
from utilities.types import RawRequest

# Parsing holds the GIL, and so stalls every stream, for a time that grows with the number of values. These characters
# bound that number, and can be counted beforehand.
SEPARATOR_LIMITS = {"commas": (b",", 1 << 21), "brackets, braces and quotation marks": (b'[]{}"', 1 << 20)}
MAX_LINE_BREAKS = 1 << 20
MAX_JSON_DEPTH = 200  # the parser's own limit
WIDE_ENCODINGS = ("utf-16", "utf-32")  # json.detect_encoding gives these names only if there is a byte order mark
ENCODING_ADVICE = "Send UTF-8, or UTF-16 with a byte order mark"
JSON_LINES_TYPES = ("application/jsonlines", "application/jsonl", "application/x-jsonlines", "application/x-ndjson")
CSV_TYPE = "text/csv"
PROMPT_TYPES = ("text/plain", "application/x-text")
PROMPT_COLUMN = "inputs"
MAX_RECORDS = 100_000


@dataclass(frozen=True)
class Records:
    """The lines or rows of a batch transform's body. Each is parsed only when its turn comes."""

    unparsed: Sequence[Any]
    parse: Callable[[Any], Body]

    def __post_init__(self) -> None:
        if not 1 <= len(self) <= MAX_RECORDS:
            raise RequestError(f"The body should have 1 to {MAX_RECORDS} records, got {len(self)}")

    def __len__(self) -> int:
        return len(self.unparsed)

    def read(self, index: int) -> Body:
        """Parse one record, or raise a `RequestError` that gives its number."""
        try:
            return self.parse(self.unparsed[index])
        except RequestError as error:
            raise RequestError(f"Record {index + 1}: {error}", error.status) from None


def read_body(raw_request: RawRequest, allows_list: bool = False) -> Body | Records:
    """Return the body as a bare prompt, a JSON object, or the records of JSON Lines or CSV.

    With `allows_list`, a JSON list is read as the `inputs` of an object.

    Clients label JSON with all sorts of content types, so anything that is not clearly text is read as JSON. The
    label's charset is not used, because many clients claim Latin-1 by default and send UTF-8.
    """
    if raw_request.body is None:
        raise RequestError(
            "DJL splits a form body apart before we see it. Send the header Content-Type: application/json"
        )
    encoding = json.detect_encoding(raw_request.body)
    media_type, _, attributes = raw_request.headers.get("content-type", "").lower().partition(";")
    media_type = media_type.strip()
    if encoding == "utf-8" and media_type not in (*JSON_LINES_TYPES, CSV_TYPE, *PROMPT_TYPES):
        return _parse_json_object(raw_request.body, allows_list)  # as a `str`, it could take four times the memory

    text = _decode(raw_request.body, encoding)
    if media_type in (*JSON_LINES_TYPES, CSV_TYPE):
        with suppress(RequestError):
            return _parse_record(text)  # a lone object is an ordinary request, whatever its label
        _check_count(raw_request.body, "line breaks", b"\r\n", MAX_LINE_BREAKS)
        if media_type != CSV_TYPE:
            return _split_json_lines(text)
        _check_count(raw_request.body, "commas", *SEPARATOR_LIMITS["commas"])
        return _split_csv(text)
    if not _is_bare_prompt(text, media_type):
        return _parse_json_object(text.encode(), allows_list)
    # JSON starts with ASCII, which gives its encoding away. A prompt need not, and could be misread.
    claims_wide_encoding = any(name in attributes for name in WIDE_ENCODINGS)
    if claims_wide_encoding and encoding not in WIDE_ENCODINGS:
        raise RequestError(f"The body has no byte order mark, so its encoding is uncertain. {ENCODING_ADVICE}")
    return text


def _decode(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        raise RequestError(f"The body is not valid {encoding!r}. {ENCODING_ADVICE}") from None


def _is_bare_prompt(text: str, media_type: str) -> bool:
    if media_type == "text/plain":
        return not text.lstrip().startswith("{")
    return media_type in PROMPT_TYPES


def _check_count(data: bytes, name: str, characters: bytes, limit: int) -> None:
    count = sum(data.count(character) for character in characters) if len(data) > limit else 0
    if count > limit:
        raise RequestError(f"The body has {count} {name}, and the limit is {limit}", 413)


def _split_json_lines(text: str) -> Records:
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    return Records([line for line in text.split("\n") if line.strip()], _parse_record)


def _split_csv(text: str) -> Records:
    """Split a table that has either one column of prompts, or a header that names the column `inputs`."""
    reader = csv.reader(io.StringIO(text, newline=""), strict=True)
    try:
        rows = [row for row in reader if row]
    except csv.Error as error:
        raise RequestError(f"The body is not valid CSV at line {reader.line_num}: {error}") from None
    header = [name.strip().lower() for name in rows[0]] if rows else []
    if PROMPT_COLUMN in header:
        return Records(rows[1:], partial(_parse_row, header))
    if len(header) > 1:
        raise RequestError(f"A CSV body should have one column, or a header that names the column {PROMPT_COLUMN}")
    if header and PROMPT_COLUMN in re.split(r'["\s]*[;\t]["\s]*', header[0]):
        raise RequestError("A CSV body's columns should be separated by commas, and not by semicolons or tabs")
    return Records(rows, partial(_parse_row, [PROMPT_COLUMN]))


def _parse_row(columns: Sequence[str], row: Sequence[str]) -> Body:
    """Return a row as an LMI body, whose parameters are the other cells that are not empty."""
    if len(row) != len(columns):
        raise RequestError(f"should have {len(columns)} columns, got {len(row)}. Quote a text that has a comma")
    cells = dict(zip(columns, row, strict=True))
    prompt = cells.pop(PROMPT_COLUMN)
    return {"inputs": prompt, "parameters": {name: cell for name, cell in cells.items() if cell}}


def _parse_record(text: str) -> dict[str, Any]:
    return _parse_json_object(text.encode())


def _parse_json_object(data: bytes, allows_list: bool = False) -> dict[str, Any]:
    if not data or data.isspace():
        raise RequestError(f"The body is empty. {EXPECTED_BODIES}")
    for name, (characters, limit) in SEPARATOR_LIMITS.items():
        _check_count(data, name, characters, limit)
    try:
        body = from_json(data)
    except ValueError as error:
        _decode(data, "utf-8")  # which raises if the encoding is the cause
        if "recursion limit" in str(error):
            raise RequestError(
                f"The body's JSON is nested more than {MAX_JSON_DEPTH} deep, which is the limit"
            ) from None
        if "trailing characters" in str(error) and b"}\n" in data.replace(b"\r", b""):
            raise RequestError(
                f"The body is not valid JSON: {error}. Send several records as Content-Type: application/jsonlines"
            ) from None
        raise RequestError(f"The body is not valid JSON: {error}. {EXPECTED_BODIES}") from None
    if allows_list and isinstance(body, list):
        return {"inputs": body}
    if not isinstance(body, dict):
        raise RequestError(f"The body is JSON, but not an object. {EXPECTED_BODIES}")
    return body
