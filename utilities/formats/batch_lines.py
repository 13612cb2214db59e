"""The lines of OpenAI's batch files: each input line holds one request and its URL, and each result line its reply."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from utilities.errors import RequestError, validated

LINE_KEYS = ("custom_id", "method", "url", "body")
ROW_PROMPT_KEYS = ("messages", "prompt", "inputs", "text_inputs", "text")  # the first that a row has is its prompt
LINES_TO_RECOGNISE = 5  # a file is a batch file if one of its first lines shows it, since the very first may be broken
CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,1024}")')


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True)

    method: Literal["POST", "post"] = "POST"
    url: str
    body: dict[str, Any]


class BatchLine(NamedTuple):
    """One line of a batch file. If it has a `problem`, then it holds no request."""

    location: str  # such as "line 3"
    custom_id: str | int | None
    url: str = ""
    body: dict[str, Any] | None = None
    problem: str = ""

    @classmethod
    def of(cls, location: str, value: Any) -> BatchLine:
        """Check a line's JSON value."""
        if not isinstance(value, dict):
            return cls(location, None, problem=f"should be an object with {', '.join(LINE_KEYS)}")
        custom_id = value.get("custom_id")
        if type(custom_id) not in (str, int):  # a table's index is often saved as a number
            return cls(location, None, problem="custom_id: should be a string")
        try:
            fields = validated(_Fields, {key: value[key] for key in LINE_KEYS if key in value})
        except RequestError as error:
            return cls(location, custom_id, problem=str(error))
        return cls(location, custom_id, fields.url, fields.body)

    @classmethod
    def unreadable(cls, location: str, text: str, problem: str) -> BatchLine:
        """Return a line that is not JSON, with its `custom_id` if that much of it can be read."""
        custom_id = None
        if found := CUSTOM_ID.search(text):
            with suppress(ValueError):
                custom_id = from_json(found[1])
        return cls(location, custom_id, problem=problem)


def is_batch_line(value: Any) -> bool:
    """Whether a JSON value is meant as a batch line, even if it lacks a key."""
    if not isinstance(value, dict) or any(value.get(key) is not None for key in (*ROW_PROMPT_KEYS, "input")):
        return False
    return sum(key in value for key in LINE_KEYS) >= 3 or ("custom_id" in value and isinstance(value.get("body"), dict))


def names_batch_keys(text: str) -> bool:
    """Whether a line that cannot be read as JSON has the keys of a batch line."""
    return sum(f'"{key}"' in text for key in LINE_KEYS) >= 3


def write_response(result_id: str, custom_id: Any, status: int, request_id: str, reply: str) -> str:
    """Return the result line of a request that was answered, with any status. `reply` is JSON on one line."""
    response = {"status_code": status, "request_id": request_id, "body": None}
    line = json.dumps({"id": result_id, "custom_id": custom_id, "response": response, "error": None})
    before, _, after = line.rpartition('"body": null')
    return f'{before}"body": {reply}{after}'  # to encode a large reply again would hold up the other requests


def write_error(result_id: str, custom_id: Any, message: str) -> str:
    """Return the result line of a line that held no request."""
    error = {"code": "invalid_request", "message": message}
    return json.dumps({"id": result_id, "custom_id": custom_id, "response": None, "error": error})


def status_of(result: dict[str, Any]) -> int:
    """Return the HTTP status in a result line, or 400 if it has none because it held no request."""
    return int((result.get("response") or {}).get("status_code", 400))
