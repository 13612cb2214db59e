"""Answer a body that holds several records, as SageMaker's batch transform sends them, with one line for each.

A line of an OpenAI batch file is answered with a result line, and any other record with its bare reply.
"""

from __future__ import annotations

import json
import reprlib
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from pydantic_core import from_json

from utilities.errors import RequestError
from utilities.formats.base import Body, new_id
from utilities.formats.batch_lines import BatchLine, write_error, write_response
from utilities.formats.registry import POST_ROUTES
from utilities.input_processing import Records
from utilities.monitoring.request_log import ID_HEADER
from utilities.output_formatting import CONTENT_TYPES, error_chunk
from utilities.types import Cancel, Chunk, Route, Send

QUEUE_FULL = 429
RETRY_SECONDS = 0.5
RESULT_ID_PREFIX = "batch_req_"
MAX_UNSENT_CHARACTERS = 16 << 20  # of the replies that wait for an earlier record's


class RunningRecord(NamedTuple):
    cancel: Cancel
    share_of_limits: float = 0.0  # as in `RequestRecord`


SubmitRecord = Callable[[Body, Send, threading.Event, Route], RunningRecord]  # its reply must be a single chunk


class RecordBatch:
    """Runs each record as a request of its own, and sends the replies in order. A bad record fails alone.

    Only `max_open` records run at once, and together they cost about what one request may, so that a large body does
    not keep others out. A record that finds the engine's queue full is tried again, because SageMaker retries nothing
    in a reply whose status is 200.
    """

    def __init__(self, records: Records, submit: SubmitRecord, send: Send, max_open: int) -> None:
        self._records = records
        self._unstarted = deque(range(len(records)))
        self._submit = submit
        self._send = send
        self._max_open = max_open
        self._running: dict[int, RunningRecord] = {}  # by the record's index
        self._custom_ids: dict[int, str | int | None] = {}  # of the batch lines that are running, by their index
        self._replies: SimpleQueue[tuple[int, Chunk] | None] = SimpleQueue()  # None says that the client has left
        self._client_left = threading.Event()
        self._unsent_characters = 0

    def start(self) -> Cancel:
        """Begin on a thread of its own, since parsing and tokenizing the records takes time."""
        threading.Thread(target=self._run, name="records", daemon=True).start()
        return self._cancel

    def _cancel(self) -> None:
        self._client_left.set()
        self._replies.put(None)

    def _run(self) -> None:
        try:
            self._answer_records()
        except RequestError as error:  # the host takes no more of a stream that is not being read
            self._send(Chunk(error_chunk(error).data))
        finally:
            for record in self._running.values():
                record.cancel()

    def _answer_records(self) -> None:
        unsent: dict[int, Chunk] = {}
        next_to_send = 0
        self._start_records(self._max_open)
        while next_to_send < len(self._records) and (reply := self._replies.get()):
            index, chunk = reply
            del self._running[index]
            if chunk.status == QUEUE_FULL:
                self._retry_later(index)
                continue
            unsent[index] = chunk._replace(data=self._write_line(index, chunk))
            self._unsent_characters += len(unsent[index].data)
            while next_to_send in unsent:
                self._unsent_characters -= len(unsent[next_to_send].data)
                self._send_line(next_to_send, unsent.pop(next_to_send))
                next_to_send += 1
            self._start_records(2)  # more than the one that ended, to win back the room that a full queue took

    def _has_room(self) -> bool:
        if not self._running:
            return True
        share = sum(record.share_of_limits for record in self._running.values())
        return len(self._running) < self._max_open and share < 1 and self._unsent_characters < MAX_UNSENT_CHARACTERS

    def _retry_later(self, index: int) -> None:
        """Put a record back, to start when another ends, or after a pause if no other is running."""
        self._unstarted.appendleft(index)
        if not self._running:
            time.sleep(RETRY_SECONDS)
            self._start_records(1)

    def _start_records(self, count: int) -> None:
        for _ in range(count):
            if not (self._unstarted and self._has_room()):
                return
            index = self._unstarted.popleft()
            try:
                record = self._records.read(index)
            except RequestError as error:
                self._answer_at_once(index, error_chunk(error))
                continue
            if isinstance(record, BatchLine):
                self._start_batch_line(index, record)
            else:
                self._start_request(index, record, "invocations")

    def _start_batch_line(self, index: int, line: BatchLine) -> None:
        route = POST_ROUTES.get(line.url) or POST_ROUTES.get(f"/v1{line.url}")  # Azure's files leave out the version
        if route and line.body is not None:
            self._custom_ids[index] = line.custom_id
            self._start_request(index, line.body, route)
            return
        problem = line.problem or f"url: should be one of {', '.join(POST_ROUTES)}, got {reprlib.repr(line.url)}"
        result = write_error(new_id(RESULT_ID_PREFIX), line.custom_id, f"{line.location}: {problem}")
        self._answer_at_once(index, Chunk(result))

    def _start_request(self, index: int, body: Body, route: Route) -> None:
        self._running[index] = self._submit(body, partial(self._keep_reply, index), self._client_left, route)

    def _answer_at_once(self, index: int, reply: Chunk) -> None:
        self._running[index] = RunningRecord(cancel=lambda: None)
        self._keep_reply(index, reply)

    def _keep_reply(self, index: int, chunk: Chunk) -> None:
        self._replies.put((index, chunk))

    def _write_line(self, index: int, reply: Chunk) -> str:
        """Return a record's reply on one line. An output formatter's own text is quoted where it has to be."""
        text = reply.data.removesuffix("\n")
        if index not in self._custom_ids:
            return json.dumps(text) if "\n" in text else text
        custom_id, request_id = self._custom_ids.pop(index), reply.headers.get(ID_HEADER, "")
        return write_response(new_id(RESULT_ID_PREFIX), custom_id, reply.status, request_id, _as_json_line(text))

    def _send_line(self, index: int, reply: Chunk) -> None:
        headers = {**reply.headers, "Content-Type": CONTENT_TYPES["jsonlines"]} if index == 0 else {}
        self._send(Chunk(reply.data + "\n", last=index == len(self._records) - 1, headers=headers))


def _as_json_line(text: str) -> str:
    with suppress(ValueError):
        from_json(text, allow_inf_nan=False)
        return text.replace("\n", " ").replace("\r", " ")  # in JSON, those can only be between the values
    return json.dumps(text)
