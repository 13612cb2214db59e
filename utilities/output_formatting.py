"""From the engine's events to the chunks of one reply."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from utilities.errors import RequestError, as_request_error
from utilities.formats.base import Framing, ParsedRequest, SequenceOutput
from utilities.monitoring.request_log import RequestRecord
from utilities.types import Cancel, Chunk, Event, Failed, Generated, Request, Send

logger = logging.getLogger(__name__)

JSON = "application/json"
CONTENT_TYPES: dict[Framing, str] = {"json": JSON, "jsonlines": "application/jsonlines", "sse": "text/event-stream"}
IGNORED_HEADER = "X-Ignored-Parameters"
MAX_REPORTED = 20
MAX_NAME_LENGTH = 64


class ResponseStream:
    """Listens to a call's requests. It sends exactly one last chunk, whatever happens, and one record per chunk."""

    def __init__(
        self,
        parsed: ParsedRequest,
        requests: Sequence[Request],
        send: Send,
        cancel: Cancel,
        format_output: Callable[[Any], Any],
        record: RequestRecord,
    ) -> None:
        self._record = record
        self._parsed, self._send, self._cancel, self._format_output = parsed, send, cancel, format_output
        per_prompt = parsed.parameters.sequences_per_prompt
        outputs = [
            SequenceOutput(parsed.prompts[index // per_prompt].text, len(request.source or request.prompt))
            for index, request in enumerate(requests)
        ]
        self._groups = [outputs[first : first + per_prompt] for first in range(0, len(outputs), per_prompt)]
        self._open = dict(zip(requests, enumerate(outputs), strict=True))
        self._headers = {"Content-Type": CONTENT_TYPES[parsed.framing], **_report_ignored(parsed.ignored)}
        self._started = False

    def __call__(self, event: Event) -> None:
        if event.request not in self._open:
            return
        try:
            if isinstance(event, Failed):
                raise event.error
            self._record.note(event)
            records = self._records(event)
            # A string is a marker, such as [DONE], and no business of a formatter's.
            records = [each if isinstance(each, str) else self._format_output(each) for each in records]
            framed = [_frame(record, self._parsed.framing) for record in records]
        except Exception as error:
            self._fail(as_request_error(error))
            return
        if not self._open:
            self._record.end(200)
        for count, data in enumerate(framed, start=1):
            self._send(Chunk(data, count == len(framed) and not self._open, {} if self._started else self._headers))
            self._started = True

    def abandon(self) -> None:
        """The reader has left. After the last chunk, that changes nothing."""
        self._cancel()
        self._record.end()

    def _records(self, event: Generated) -> list[Any]:
        parsed, (index, output) = self._parsed, self._open[event.request]
        output.tokens.append(event.token)
        output.text += event.token.text
        output.prompt_tokens = output.prompt_tokens or event.prompt_tokens
        output.cached_tokens += event.cached_tokens
        output.finish_reason = event.finish_reason
        if event.finish_reason:
            del self._open[event.request]
        if parsed.framing != "json":
            return parsed.stream_records(index, output) + ([] if self._open else parsed.closing_records(self._groups))
        if self._open:
            return []
        for group in self._groups if parsed.parameters.ranks else ():
            group.sort(key=self._likelihood, reverse=True)
        return [parsed.whole_reply(self._groups)]

    def _likelihood(self, output: SequenceOutput) -> float:
        total = sum(token.logprob or 0 for token in output.tokens)
        return float(total / len(output.tokens) ** self._parsed.parameters.length_penalty)

    def _fail(self, error: RequestError) -> None:
        self._open.clear()
        self._cancel()
        status, body = self._parsed.refusal(error)
        self._record.end(status)
        if self._started:  # a stream's status has already gone out
            self._send(Chunk(_frame(body, self._parsed.framing)))
        else:
            self._send(error_chunk(error, type(self._parsed)))


def error_chunk(error: RequestError, format_class: type[ParsedRequest] = ParsedRequest) -> Chunk:
    status, body = format_class.refusal(error)
    return Chunk(json.dumps(body) + "\n", headers={"Content-Type": JSON}, error=RequestError(str(error), status))


def _frame(record: Any, framing: Framing) -> str:
    # A stream is in ASCII, because SageMaker cuts it anywhere, even inside a character.
    text = (
        record.rstrip("\n")
        if isinstance(record, str)
        else json.dumps(record, allow_nan=False, ensure_ascii=framing != "json")
    )
    if framing != "sse":
        return text + "\n"
    return "".join(f"data: {line}\n" for line in text.removeprefix("data: ").split("\n")) + "\n"


def _report_ignored(keys: Sequence[str]) -> dict[str, str]:
    if not keys:
        return {}
    # The client chose these names, and they go into a header and the log.
    names = ", ".join(quote(key[:MAX_NAME_LENGTH], safe="") for key in keys[:MAX_REPORTED])
    _log_once(names)
    return {IGNORED_HEADER: names}


@lru_cache(maxsize=256)
def _log_once(names: str) -> None:
    logger.warning("Request parameters that are not supported and have no effect: %s", names)
