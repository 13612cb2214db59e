"""From the engine's events to the chunks of one reply."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import quote

from utilities.errors import RequestError, as_request_error
from utilities.exchange import Cancel, Chunk, Send
from utilities.formats.order import Answer, Order
from utilities.generation import Event, Failed, Generated, Request

logger = logging.getLogger(__name__)

JSON = "application/json"
JSON_LINES = "application/jsonlines"
IGNORED_HEADER = "X-Ignored-Parameters"
MOST_REPORTED = 20
LONGEST_NAME = 64


class Reply:
    """Listens to a call's requests. It sends exactly one last chunk, whatever happens."""

    def __init__(self, order: Order, requests: Sequence[Request], send: Send, cancel: Cancel) -> None:
        self._order = order
        self._send = send
        self._cancel = cancel
        per_prompt = order.parameters.num_return_sequences
        self._groups = [[Answer(prompt) for _ in range(per_prompt)] for prompt in order.prompts]
        self._open = dict(zip(requests, (answer for group in self._groups for answer in group), strict=True))
        self._headers = {"Content-Type": JSON_LINES if order.stream else JSON, **_report_ignored(order.ignored)}
        self._started = False

    def __call__(self, event: Event) -> None:
        if event.request not in self._open:
            return
        try:
            chunk = self._fail(event.error) if isinstance(event, Failed) else self._render(event)
        except Exception as error:
            chunk = self._fail(as_request_error(error))
        if chunk:
            self._started = True
            self._send(chunk)

    def _render(self, event: Generated) -> Chunk | None:
        answer = self._open[event.request]
        answer.tokens.append(event.token)
        answer.finish_reason = event.finish_reason
        if event.finish_reason:
            del self._open[event.request]
        if self._order.stream:
            # In ASCII, because SageMaker cuts a stream anywhere, even inside a character.
            data = json.dumps(self._order.stream_record(answer), allow_nan=False)
        elif not self._open:
            data = json.dumps(self._order.whole_reply(self._groups), allow_nan=False, ensure_ascii=False)
        else:
            return None
        return Chunk(data + "\n", last=not self._open, headers={} if self._started else self._headers)

    def _fail(self, error: RequestError) -> Chunk:
        self._open.clear()
        self._cancel()
        chunk = error_chunk(error)
        return Chunk(chunk.data) if self._started else chunk  # a stream's status has already gone out


def error_chunk(error: RequestError) -> Chunk:
    """The same body that DJL writes for us where it insists on writing it."""
    body = json.dumps({"code": error.status, "error": str(error)})
    return Chunk(body + "\n", headers={"Content-Type": JSON}, error=error)


def _report_ignored(keys: Sequence[str]) -> dict[str, str]:
    if not keys:
        return {}
    # The client chose these names, and they go into a header and the log.
    names = ", ".join(quote(key[:LONGEST_NAME], safe="") for key in keys[:MOST_REPORTED])
    _log_once(names)
    return {IGNORED_HEADER: names}


@lru_cache(maxsize=256)
def _log_once(names: str) -> None:
    logger.warning("Request parameters that are not supported and have no effect: %s", names)
