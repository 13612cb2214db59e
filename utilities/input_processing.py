"""Read a request's bytes as a bare prompt, a JSON object or several records.

formats/registry.py then finds the format of each body.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_core import from_json

from utilities.errors import RequestError
from utilities.formats.base import Body
from utilities.formats.batch_lines import LINES_TO_RECOGNISE, BatchLine, is_batch_line, names_batch_keys
from utilities.formats.registry import EXPECTED_BODIES
from utilities.types import RawRequest

# Parsing holds the GIL, and so stalls every stream, for a time that grows with the number of values. These characters
# bound that number, and can be counted beforehand.
MAX_COMMAS = 1 << 21
SEPARATOR_LIMITS = {"commas": (b",", MAX_COMMAS), "brackets, braces and quotation marks": (b'[]{}"', 1 << 20)}
MAX_LINE_BREAKS = 1 << 20
BLOCK_BYTES = 1 << 16  # how much is scanned before another thread can have the GIL
# The depth is the parser's own limit.
JSON_ADVICE = "JSON may not be nested more than 200 deep, and several records need Content-Type: application/jsonlines"
WIDE_ENCODINGS = ("utf-16", "utf-32")  # json.detect_encoding gives these names only if there is a byte order mark
ENCODING_ADVICE = "Send UTF-8, or UTF-16 with a byte order mark"
JSON_LINES_TYPES = ("application/jsonlines", "application/jsonl", "application/x-jsonlines", "application/x-ndjson")
CSV_TYPE = "text/csv"
PROMPT_TYPES = ("text/plain", "application/x-text")
# The names by which a table's header is known. The first is the prompt, whatever other columns there are.
PROMPT_COLUMNS = tuple("inputs input prompt prompts text texts text_inputs question query sentence instruction".split())
BLANK_ROW_CHARACTERS = ", \t\r\n"  # a spreadsheet writes an empty row as commas
MAX_TITLE_ROWS = 5  # how many rows a spreadsheet may have above its header
HEADER_ATTRIBUTE = re.compile(r'\bheader\s*=\s*"?(present|absent)')  # of the content type, as in RFC 4180
MAX_RECORDS = 100_000


@dataclass(frozen=True)
class Records:
    """The lines or rows of a batch transform's body. Each is parsed only when its turn comes."""

    unparsed: Sequence[Any]
    parse: Callable[[Any], Body | BatchLine]

    @classmethod
    def of_batch_lines(cls, lines: Sequence[BatchLine]) -> Records:
        """Return lines that are already parsed."""
        return cls(lines, lambda line: line)

    def __len__(self) -> int:
        return len(self.unparsed)

    def read(self, index: int) -> Body | BatchLine:
        """Parse one record, or raise a `RequestError` that gives its number."""
        try:
            return self.parse(self.unparsed[index])
        except RequestError as error:
            raise RequestError(f"Record {index + 1}: {error}", error.status) from None


def read_body(raw_request: RawRequest, allows_list: bool = False) -> Body | Records:
    """Return the body as a bare prompt, a JSON object, or the records of JSON Lines or CSV.

    With `allows_list`, a JSON list is read as the `inputs` of an object.
    """
    body = _read_by_type(raw_request, allows_list)
    if raw_request.route == "invocations" and is_batch_line(body):  # a job may send one line at a time
        return Records.of_batch_lines([BatchLine.of("Record 1", body)])
    if isinstance(body, Records) and not 1 <= len(body) <= MAX_RECORDS:
        raise RequestError(f"The body should have 1 to {MAX_RECORDS} records, got {len(body)}")
    return body


def _read_by_type(raw_request: RawRequest, allows_list: bool) -> Body | Records:
    """Read the body as its content type says.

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
        _check_count(raw_request.body, "commas", b",", MAX_COMMAS)
        stated = HEADER_ATTRIBUTE.search(attributes)
        return _split_csv(text, has_header=stated[1] == "present" if stated else None)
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


def _check_json_separators(data: bytes) -> None:
    """Refuse JSON that has too many values to parse. What is inside its strings is text, and does not count."""
    if len(data) <= min(limit for _, limit in SEPARATOR_LIMITS.values()):
        return
    counts = dict.fromkeys(SEPARATOR_LIMITS, 0)
    for block in _without_string_contents(data):
        for name, (characters, limit) in SEPARATOR_LIMITS.items():
            counts[name] += sum(map(block.count, characters))
            if counts[name] > limit:
                raise RequestError(
                    f"The body has at least {counts[name]} {name} outside its strings, and the limit is {limit}", 413
                )


def _without_string_contents(data: bytes) -> Iterator[bytes]:
    """Yield, for each block of JSON, what is outside its strings, and then their quotation marks."""
    is_in_string = False
    open_escape = b""  # a backslash that ended the last block
    for start in range(0, len(data), BLOCK_BYTES):
        block = open_escape + data[start : start + BLOCK_BYTES]
        block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if block.endswith(b"\\") else b""
        pieces = block.split(b'"')
        yield b"".join(pieces[is_in_string::2]) + b'"' * (len(pieces) - 1)
        is_in_string ^= len(pieces) % 2 == 0


def _split_json_lines(text: str) -> Records:
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    lines = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if any(map(_looks_like_batch_line, lines[:LINES_TO_RECOGNISE])):
        return Records(range(len(lines)), lambda index: _parse_batch_line(f"Record {index + 1}", lines[index]))
    return Records(lines, _parse_record)


def _looks_like_batch_line(line: str) -> bool:
    try:
        return is_batch_line(_parse_json(line.encode()))
    except (RequestError, ValueError):
        return names_batch_keys(line)


def _parse_batch_line(location: str, line: str) -> BatchLine:
    try:
        return BatchLine.of(location, _parse_json(line.encode()))
    except RequestError as error:
        return BatchLine.unreadable(location, line, str(error))
    except ValueError as error:
        return BatchLine.unreadable(location, line, f"not JSON ({error}). Write one object per line")


def _split_csv(text: str, has_header: bool | None) -> Records:
    """Split a table that has either one column of prompts, or a header. With None, its first rows show which."""
    lines = list(io.StringIO(text, newline=""))
    first = next(filter(str.strip, lines), "")
    reader = csv.reader(lines, skipinitialspace=", " in first and '"' not in first, strict=True)
    try:
        rows = [row for row in reader if lines[reader.line_num - 1].strip(BLANK_ROW_CHARACTERS)]
    except csv.Error as error:
        raise RequestError(f"The body is not valid CSV at line {reader.line_num}: {error}") from None
    if has_header is None:
        has_header = _begins_with_header(rows)
    if not (has_header and rows):
        if rows and len(rows[0]) > 1:
            raise RequestError(
                "A CSV body should have one column, or a header that names the column inputs. Quote a text that has a "
                "comma"
            )
        return Records(rows, partial(_parse_row, PROMPT_COLUMNS[:1], 0))
    header = [name.strip().lower().replace(" ", "_") for name in rows[0]]
    return Records(rows[1:], partial(_parse_row, header, _find_prompt_column(header)))


def _begins_with_header(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row names a column of prompts. One that does so further down would be answered as a prompt."""
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        is_header = any(cell.strip().lower() in PROMPT_COLUMNS for cell in row)
        if is_header and index == 0:
            return True
        if is_header:
            raise RequestError(
                f"Row {index + 1} of the CSV body looks like its header. Remove the rows above it, or if it is a "
                "prompt, send Content-Type: text/csv; header=absent"
            )
        if any(name.strip('" ').lower() in PROMPT_COLUMNS for name in re.split(r"[;\t|]", row[0])):
            raise RequestError(
                "A CSV body's columns should be separated by commas, and not by semicolons, tabs or bars"
            )
    return False


def _find_prompt_column(header: Sequence[str]) -> int:
    names = list(filter(None, header))
    if len(set(names)) < len(names):
        raise RequestError("A CSV body's header should give each column a name of its own")
    if PROMPT_COLUMNS[0] in header:
        return header.index(PROMPT_COLUMNS[0])
    candidates = [index for index, name in enumerate(header) if name in PROMPT_COLUMNS or len(header) == 1]
    if len(candidates) != 1:
        raise RequestError("A CSV body's header leaves it unclear which column holds the prompts. Name that one inputs")
    return candidates[0]


def _parse_row(columns: Sequence[str], prompt_column: int, row: Sequence[str]) -> Body:
    """Return a row as an LMI body, whose parameters are the other cells that are not empty."""
    if len(row) != len(columns):
        raise RequestError(f"should have {len(columns)} columns, got {len(row)}. Quote a text that has a comma")
    parameters = {columns[index]: cell for index, cell in enumerate(row) if cell and index != prompt_column}
    return {"inputs": row[prompt_column], "parameters": parameters}


def _parse_record(text: str) -> dict[str, Any]:
    return _parse_json_object(text.encode())


def _parse_json(data: bytes) -> Any:
    _check_json_separators(data)
    return from_json(data)


def _parse_json_object(data: bytes, allows_list: bool = False) -> dict[str, Any]:
    if not data or data.isspace():
        raise RequestError(f"The body is empty. {EXPECTED_BODIES}")
    try:
        body = _parse_json(data)
    except ValueError as error:
        _decode(data, "utf-8")  # which raises if the encoding is the cause
        raise RequestError(f"The body is not valid JSON: {error}. {EXPECTED_BODIES}. {JSON_ADVICE}") from None
    if allows_list and isinstance(body, list):
        return {"inputs": body}
    if not isinstance(body, dict):
        raise RequestError(f"The body is JSON, but not an object. {EXPECTED_BODIES}")
    return body
