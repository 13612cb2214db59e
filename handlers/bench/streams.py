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

PATIENCE_SECONDS = 600  # of silence, which a request in a long queue may well meet
MAX_QUOTE = 300


class ReplyError(Exception):
    """A request failed. `status` is set if the server refused it outright."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(" ".join(message.split()))
        self.status = status


@dataclass(frozen=True)
class Reply:
    """Times are `time.perf_counter`'s."""

    sent: float
    arrivals: list[float]  # of the records that carry tokens
    usage: Mapping[str, Any]  # OpenAI's, if the server gave it

    @property
    def new_tokens(self) -> int:
        return self.usage.get("completion_tokens") or len(self.arrivals)


def post(url: str, body: Mapping[str, Any], api_key: str | None = None) -> Iterator[bytes]:
    """The reply's lines, as they arrive."""
    parts = urlsplit(url)
    connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        with closing(connect(parts.netloc, timeout=PATIENCE_SECONDS)) as connection:
            target = f"{parts.path}?{parts.query}" if parts.query else parts.path
            connection.request("POST", target, json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                _require_success(response)
                yield from response
    except (OSError, HTTPException, UnicodeError) as error:
        raise ReplyError(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}") from None


def stream(url: str, body: Mapping[str, Any], api_key: str | None = None) -> Reply:
    """Reads OpenAI's, LMI's and TGI's records, as server-sent events or as JSON lines."""
    arrivals: list[float] = []
    usage: Mapping[str, Any] = {}
    sent, finished = time.perf_counter(), False
    for line in post(url, body, api_key):
        arrived, payload = time.perf_counter(), line.removeprefix(b"data:").strip()
        if not payload.startswith(b"{"):  # a blank line, a comment, an event's name or [DONE]
            continue
        try:
            record = json.loads(payload)
            carries_tokens, finish_reason = _read(record)
        except (ValueError, LookupError, AttributeError):
            raise ReplyError(f"the reply is not a stream of tokens: {_quote(payload)}") from None
        if record.get("error") or finish_reason == "error":
            raise ReplyError(f"the stream ended in an error: {_quote(payload)}")
        # OpenAI's last record may or may not hold a token. If it is the only sign of one, it did.
        if carries_tokens or (finish_reason and not arrivals):
            arrivals.append(arrived)
        usage = record.get("usage") or usage
        finished |= bool(finish_reason)
    if not finished:
        raise ReplyError("the stream was cut short" if arrivals else "the reply is not a stream of tokens")
    return Reply(sent, arrivals, usage)


def _read(record: Mapping[str, Any]) -> tuple[bool, str | None]:
    """Whether a record carries tokens, and why it is the last, if it is."""
    if "token" in record:
        unexplained = None if record.get("generated_text") is None else "unknown"
        return True, (record.get("details") or {}).get("finish_reason", unexplained)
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
        raise ReplyError(f"HTTP {response.status} {_quote(response.read(MAX_QUOTE))}", response.status)


def _quote(data: bytes) -> str:
    """What a server says goes to a terminal, so control characters stay behind."""
    return "".join(each if each.isprintable() else " " for each in data[:MAX_QUOTE].decode(errors="replace"))
