"""Turn the engine's events into one request's response: JSON chunks for a server, or typed updates in process.

Everything here runs on the delivery thread, or for a large reply in a pool, and never on the engine's thread.
"""

from __future__ import annotations

import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar
from urllib.parse import quote

from utilities.errors import RequestError, as_request_error, log_failure
from utilities.formats.base import Renderer
from utilities.formats.outputs import OutputCollector, Update
from utilities.formats.request import Framing
from utilities.monitoring.request_log import ID_HEADER, RequestRecord
from utilities.system.json_values import encode_in_pieces
from utilities.types import Cancel, Chunk, Event, Failed

logger = logging.getLogger(__name__)

JSON = "application/json"
CONTENT_TYPES: dict[Framing, str] = {
    "json": JSON,
    "jsonlines": "application/jsonlines",
    "sse": "text/event-stream",
    "named_sse": "text/event-stream",
}
IGNORED_HEADER = "X-Ignored-Parameters"
CUSTOM_ATTRIBUTES_HEADER = "X-Amzn-SageMaker-Custom-Attributes"  # the only one that SageMaker passes to its caller
MAX_CUSTOM_ATTRIBUTES_LENGTH = 1024
MAX_REPORTED_KEYS = 20
MAX_KEY_LENGTH = 64
REPLY_ENCODER = json.JSONEncoder(allow_nan=False, ensure_ascii=False)
STREAM_ENCODER = json.JSONEncoder(allow_nan=False)  # ASCII, because SageMaker cuts a stream even inside a character
WORKER_DIED = RequestError("The model's worker died, and a new one is starting. Send the request again", 503)
LARGE_REPLY_THREADS = 4  # each takes a share of the GIL

Message = TypeVar("Message")


class Encoder(Protocol[Message]):
    """Decides what the receiver of a response is sent."""

    def encode(self, update: Update) -> list[Message]:
        """Return the messages for one token. There may be none, except for the request's last update."""

    def encode_error(self, error: RequestError) -> tuple[int, Message]:
        """Return the status to log, and the message that ends the response."""


@cache
def _large_reply_pool() -> SimpleQueue[Callable[[], None]]:
    """Start the threads that write large replies, and return their queue. Unlike an executor's, they delay no exit."""
    jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def work() -> None:
        while True:
            jobs.get()()

    for _ in range(LARGE_REPLY_THREADS):
        threading.Thread(target=work, name="large reply", daemon=True).start()
    return jobs


class ResponseStream(Generic[Message]):
    """Listens to one request's sequences and sends its response, which ends exactly once whatever goes wrong.

    The request is logged before its last message is sent, so a client that has its reply is already in the metrics.
    """

    def __init__(
        self,
        collector: OutputCollector,
        encoder: Encoder[Message],
        send: Callable[[Message], None],
        cancel_sequences: Cancel,
        record: RequestRecord,
    ) -> None:
        self._collector = collector
        self._encoder = encoder
        self._send = send
        self._cancel_sequences = cancel_sequences
        self._record = record
        self._has_ended = False
        self._backlog: deque[tuple[Event, float]] = deque()  # for the pool, which removes an event once it is handled
        self._backlog_lock = threading.Lock()

    def on_event(self, event: Event, step_time: float) -> None:
        """Handle an event at once, unless it would hold up the other replies, or comes after one that would."""
        if not self._backlog and (isinstance(event, Failed) or not self._collector.is_slow(event)):
            self._handle(event, step_time)
            return
        with self._backlog_lock:
            self._backlog.append((event, step_time))
            if len(self._backlog) > 1:
                return
        _large_reply_pool().put(self._handle_oldest)

    def cancel(self) -> None:
        """Stop generating because the client has left. After the last message, this changes nothing."""
        self._has_ended = True
        self._cancel_sequences()
        self._record.finish_as_cancelled()

    def _handle_oldest(self) -> None:
        """Handle one event of the backlog, and queue again for the next, so that large replies take turns."""
        try:
            if not self._has_ended:
                self._handle(*self._backlog[0])
            with self._backlog_lock:
                if self._has_ended:  # the event stays, so any later one is queued behind it and never handled
                    return
                self._backlog.popleft()
                if self._backlog:
                    _large_reply_pool().put(self._handle_oldest)
        except Exception as error:
            log_failure("Dropping a request whose reply could not be delivered", error)
            self._cancel_sequences()

    def _handle(self, event: Event, step_time: float) -> None:
        if isinstance(event, Failed):
            self._fail(event.error)
            return
        try:
            self._record.count_token(event, step_time)
            update = self._collector.add(event)
            messages = self._encoder.encode(update)
        except Exception as error:
            self._fail(as_request_error(error))
            return
        if update.final_outputs is not None:
            self._has_ended = True
            self._record.finish(200)
        try:
            for message in messages:
                self._send(message)
        except RequestError as error:  # the host takes no more of a stream that is not being read
            self._fail(error)

    def _fail(self, error: RequestError) -> None:
        self._has_ended = True
        self._cancel_sequences()  # so no further event comes, from any of the request's sequences
        status, message = self._encoder.encode_error(error)
        self._record.finish(status)
        self._send(message)


class ChunkEncoder:
    """Renders updates, passes each record through the user's output formatter, and frames it as one chunk."""

    def __init__(self, renderer: Renderer, format_output: Callable[[Any], Any]) -> None:
        self._renderer = renderer
        self._parsed = renderer.parsed
        self._streams = renderer.parsed.streams
        self._format_output = format_output
        self._has_started = False

    def encode(self, update: Update) -> list[Chunk]:
        if not self._streams and update.final_outputs is None:
            return []
        may_be_large = update.final_outputs is not None or not self._has_started or bool(update.output.prompt_tokens)
        chunks = []
        for record in self._render(update):  # quicker than a comprehension, before Python 3.12
            chunks.append(Chunk(self._frame_record(record, may_be_large), last=False))
        # Had a record failed, the response would not have started, and could still have had a status.
        if chunks and not self._has_started:
            chunks[0] = chunks[0]._replace(headers=self._headers(), failure_record=self._failure_record())
            self._has_started = True
        if update.final_outputs is not None:
            chunks[-1] = chunks[-1]._replace(last=True)
        return chunks

    def encode_error(self, error: RequestError) -> tuple[int, Chunk]:
        if not self._has_started:
            chunk = error_chunk(error, type(self._renderer), self._renderer.request_id)
            return chunk.status, chunk
        # A stream's status has already gone out, so the error becomes its last record.
        status, body = self._renderer.render_stream_error(error)
        return status, Chunk(frame(body, self._parsed.framing))

    def _render(self, update: Update) -> list[Any]:
        renderer, final_outputs = self._renderer, update.final_outputs
        if final_outputs is not None and not self._streams:
            return [renderer.render_reply(final_outputs)]
        records = renderer.render_delta(update.output, update.delta)
        if final_outputs is not None:
            records += renderer.render_stream_end(final_outputs)
        return records

    def _frame_record(self, record: Any, may_be_large: bool) -> str:
        is_marker = isinstance(record, str)  # such as [DONE], which a formatter does not expect
        return frame(record if is_marker else self._format_output(record), self._parsed.framing, may_be_large)

    def _failure_record(self) -> str:
        if not self._streams:
            return ""
        _, body = self._renderer.render_error(WORKER_DIED)
        return frame(body, self._parsed.framing)

    def _headers(self) -> dict[str, str]:
        return reply_headers(self._parsed.framing, self._parsed.ignored, self._renderer.request_id)


class UpdateEncoder:
    """Passes updates on as they are, to a caller in this process. Unless it streams, it gets only the last."""

    def __init__(self, streams: bool) -> None:
        self._streams = streams

    def encode(self, update: Update) -> list[Update | RequestError]:
        return [update] if self._streams or update.final_outputs is not None else []

    def encode_error(self, error: RequestError) -> tuple[int, Update | RequestError]:
        # One error may fail many requests, and each caller raises its own copy on its own thread.
        return error.status, RequestError(str(error), error.status)


def reply_headers(framing: Framing, ignored: Sequence[str], request_id: str) -> dict[str, str]:
    """Return the headers of a successful reply. `ignored` are the request's keys that had no effect."""
    headers = {"Content-Type": CONTENT_TYPES[framing]}
    if ignored:
        names = report_ignored_keys(ignored)
        attribute = f"ignored_parameters={names.replace(' ', '')}"
        headers |= {IGNORED_HEADER: names, CUSTOM_ATTRIBUTES_HEADER: attribute[:MAX_CUSTOM_ATTRIBUTES_LENGTH]}
    return headers | {ID_HEADER: request_id}


def whole_reply(body: Any, record: RequestRecord, ignored: Sequence[str] = ()) -> Chunk:
    """Log a request that has been answered without generating, and return its response."""
    chunk = Chunk(frame(body, "json", may_be_large=True), headers=reply_headers("json", ignored, record.id))
    record.finish(200)
    return chunk


def error_chunk(error: RequestError, renderer: type[Renderer] = Renderer, request_id: str | None = None) -> Chunk:
    """Return a whole response that holds only an error, in a format's own shape."""
    status, body = renderer.render_error(error)
    headers = {"Content-Type": JSON}
    if request_id is not None:
        headers[ID_HEADER] = request_id
    # DJL may write the body itself, from the chunk's error. So that has the format's words too, which clients look for.
    message = body["error"]["message"] if isinstance(body["error"], dict) else body["error"]
    return Chunk(json.dumps(body) + "\n", headers=headers, error=RequestError(message, status))


def refuse(error: Exception, renderer: type[Renderer], record: RequestRecord) -> Chunk:
    """Log a request that never reached the engine, and return its response."""
    chunk = error_chunk(as_request_error(error), renderer, record.id)
    record.finish(chunk.status)
    return chunk


def frame(record: Any, framing: Framing, may_be_large: bool = False) -> str:
    """Return a record as it goes on the wire. A string is sent as it is, and anything else as JSON."""
    encoder = REPLY_ENCODER if framing == "json" else STREAM_ENCODER
    if isinstance(record, str):
        pieces = [record.rstrip("\n")]
    else:
        pieces = list(encode_in_pieces(record, encoder)) if may_be_large else [encoder.encode(record)]
    if framing in ("json", "jsonlines"):
        return "".join([*pieces, "\n"])
    text = "".join(pieces)
    name = record.get("type") if framing == "named_sse" and isinstance(record, dict) else None
    data = text.removeprefix("data: ").replace("\n", "\ndata: ")  # a formatter may have added the prefix itself
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


def report_ignored_keys(keys: Sequence[str]) -> str:
    """Log the keys that had no effect, and return them as a header's value. They are the client's, so are escaped."""
    names = ", ".join(quote(key[:MAX_KEY_LENGTH], safe="") for key in keys[:MAX_REPORTED_KEYS])
    _warn_once(names)
    return names


@lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    logger.warning("Request parameters that are not supported and have no effect: %s", names)
