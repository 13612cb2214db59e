"""Read a request's bytes as a bare prompt or a JSON object. formats/registry.py then finds the body's format."""

from __future__ import annotations

import json
from typing import Any

from pydantic_core import from_json

from utilities.errors import RequestError
from utilities.formats.base import Body
from utilities.formats.registry import EXPECTED_BODIES
from utilities.types import RawRequest

MAX_COMMAS = 1 << 22
MAX_JSON_DEPTH = 200  # the parser's own limit
WIDE_ENCODINGS = ("utf-16", "utf-32")  # json.detect_encoding gives these names only if there is a byte order mark
ENCODING_ADVICE = "Send UTF-8, or UTF-16 with a byte order mark"


def read_body(raw_request: RawRequest) -> Body:
    """Return the body as a bare prompt or as a JSON object.

    Clients label JSON with all sorts of content types, so anything that is not clearly text is read as JSON. The
    label's charset is not used, because many clients claim Latin-1 by default and send UTF-8.
    """
    if raw_request.body is None:
        raise RequestError(
            "DJL splits a form body apart before we see it. Send the header Content-Type: application/json"
        )
    encoding = json.detect_encoding(raw_request.body)
    try:
        text = raw_request.body.decode(encoding)
    except UnicodeDecodeError:
        raise RequestError(f"The body is not valid {encoding!r}. {ENCODING_ADVICE}") from None

    media_type, _, attributes = raw_request.headers.get("content-type", "").lower().partition(";")
    if not _is_bare_prompt(text, media_type.strip()):
        return _parse_json_object(text)
    # JSON starts with ASCII, which gives its encoding away. A prompt need not, and could be misread.
    claims_wide_encoding = any(name in attributes for name in WIDE_ENCODINGS)
    if claims_wide_encoding and encoding not in WIDE_ENCODINGS:
        raise RequestError(f"The body has no byte order mark, so its encoding is uncertain. {ENCODING_ADVICE}")
    return text


def _is_bare_prompt(text: str, media_type: str) -> bool:
    if media_type == "text/plain":
        return not text.lstrip().startswith("{")
    return media_type == "application/x-text"


def _parse_json_object(text: str) -> dict[str, Any]:
    if not text.strip():
        raise RequestError(f"The body is empty. {EXPECTED_BODIES}")
    # Parsing holds the GIL, and so stalls every stream, for a time that grows with the number of values.
    commas = text.count(",")
    if commas > MAX_COMMAS:
        raise RequestError(f"The body has {commas} commas, and the limit is {MAX_COMMAS}", 413)
    try:
        body = from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise RequestError(
                f"The body's JSON is nested more than {MAX_JSON_DEPTH} deep, which is the limit"
            ) from None
        raise RequestError(f"The body is not valid JSON: {error}. {EXPECTED_BODIES}") from None
    if not isinstance(body, dict):
        raise RequestError(f"The body is JSON, but not an object. {EXPECTED_BODIES}")
    return body
