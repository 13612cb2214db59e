"""Time one streamed reply. The client may share its cores with the server, so it does as little as it can."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

READ_TIMEOUT_SECONDS = 600  # a request in a long queue may hear nothing for minutes
MAX_QUOTED_BYTES = 300


class StreamError(Exception):
    """A request failed. `status` is set if the server refused it outright."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(" ".join(message.split()))
        self.status = status


@dataclass(frozen=True)
class TimedStream:
    """When a request was sent and when its tokens arrived, by `time.perf_counter`."""

    sent: float
    arrivals: list[float]  # of the records that carry tokens
    usage: Mapping[str, Any]  # OpenAI's, if the server gave it

    @property
    def new_tokens(self) -> int:
        return self.usage.get("completion_tokens") or len(self.arrivals)


def post(url: str, body: Mapping[str, Any], api_key: str | None = None) -> Iterator[bytes]:
    """Post a JSON body, and yield the reply's lines as they arrive."""
    parts = urlsplit(url)
    connection_class = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    try:
        with closing(connection_class(parts.netloc, timeout=READ_TIMEOUT_SECONDS)) as connection:
            target = f"{parts.path}?{parts.query}" if parts.query else parts.path
            connection.request("POST", target, json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                _require_success(response)
                yield from response
    except (OSError, HTTPException, UnicodeError) as error:
        raise StreamError(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}") from None


def stream(url: str, body: Mapping[str, Any], api_key: str | None = None) -> TimedStream:
    """Time a stream of OpenAI's, LMI's or TGI's records, framed as server-sent events or as JSON lines."""
    arrivals: list[float] = []
    usage: Mapping[str, Any] = {}
    finished = False
    sent = time.perf_counter()
    for line in post(url, body, api_key):
        arrived = time.perf_counter()
        payload = line.removeprefix(b"data:").strip()
        if not payload.startswith(b"{"):  # a blank line, a comment, an event's name or [DONE]
            continue
        try:
            record = json.loads(payload)
            carries_tokens, finish_reason = _parse_record(record)
        except (ValueError, LookupError, AttributeError):
            raise StreamError(f"the reply is not a stream of tokens: {_quote(payload)}") from None
        if record.get("error") or finish_reason == "error":
            raise StreamError(f"the stream ended in an error: {_quote(payload)}")
        # OpenAI's last record may or may not hold a token. If no earlier record held one, it did.
        if carries_tokens or (finish_reason and not arrivals):
            arrivals.append(arrived)
        usage = record.get("usage") or usage
        if finish_reason:
            finished = True
    if not finished:
        raise StreamError("the stream was cut short" if arrivals else "the reply is not a stream of tokens")
    return TimedStream(sent, arrivals, usage)


def _parse_record(record: Mapping[str, Any]) -> tuple[bool, str | None]:
    """Return whether a record carries tokens, and its finish reason if it is the last."""
    if "token" in record:  # LMI or TGI, whose last record has the whole text but gives a reason only with details
        is_last = record.get("generated_text") is not None
        details = record.get("details") or {}
        return True, details.get("finish_reason", "unknown" if is_last else None)
    if not record.get("choices"):
        return False, None
    choice = record["choices"][0]
    if "message" in choice:  # a whole chat reply
        return False, None
    delta = choice.get("delta") or {}
    text = choice.get("text") or any(value for key, value in delta.items() if key != "role")
    return bool(text), choice.get("finish_reason")


def _require_success(response: HTTPResponse) -> None:
    if response.status != 200:
        raise StreamError(f"HTTP {response.status} {_quote(response.read(MAX_QUOTED_BYTES))}", response.status)


def _quote(data: bytes) -> str:
    """Return the start of a server's reply, without the control characters that a terminal would act on."""
    text = data[:MAX_QUOTED_BYTES].decode(errors="replace")
    return "".join(character if character.isprintable() else " " for character in text)
