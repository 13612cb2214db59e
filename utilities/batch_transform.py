"""Answer a body that holds several records, as SageMaker's batch transform sends them, with one line for each."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from functools import partial
from itertools import islice
from queue import SimpleQueue

from utilities.errors import RequestError
from utilities.formats.base import Body
from utilities.input_processing import Records
from utilities.output_formatting import CONTENT_TYPES, error_chunk
from utilities.types import Cancel, Chunk, Send

SubmitRecord = Callable[[Body, Send], Cancel]  # its reply must be a single chunk


class RecordBatch:
    """Runs each record as a request of its own, and sends the replies in order. A bad record fails alone.

    Only `max_open` records run at once, so that a large body neither overflows the engine's queue nor keeps others out.
    """

    def __init__(self, records: Records, submit: SubmitRecord, send: Send, max_open: int) -> None:
        self._record_count = len(records)
        self._unstarted = enumerate(records)
        self._submit = submit
        self._send = send
        self._max_open = max_open
        self._running: dict[int, Cancel] = {}  # by the record's index
        self._replies: SimpleQueue[tuple[int, Chunk] | None] = SimpleQueue()  # None says that the client has left

    def start(self) -> Cancel:
        """Begin on a thread of its own, since parsing and tokenizing the records takes time."""
        threading.Thread(target=self._run, name="records", daemon=True).start()
        return partial(self._replies.put, None)

    def _run(self) -> None:
        unsent: dict[int, Chunk] = {}
        next_to_send = 0
        self._start_records(self._max_open)
        while next_to_send < self._record_count and (reply := self._replies.get()):
            index, chunk = reply
            unsent[index] = chunk
            self._running.pop(index, None)
            self._start_records(1)
            while next_to_send in unsent:
                self._send_line(next_to_send, unsent.pop(next_to_send))
                next_to_send += 1
        for cancel in self._running.values():
            cancel()

    def _start_records(self, count: int) -> None:
        for index, record in islice(self._unstarted, count):
            if isinstance(record, RequestError):
                self._keep_reply(index, error_chunk(record))
            else:
                self._running[index] = self._submit(record, partial(self._keep_reply, index))

    def _keep_reply(self, index: int, chunk: Chunk) -> None:
        self._replies.put((index, chunk))

    def _send_line(self, index: int, reply: Chunk) -> None:
        line = reply.data.removesuffix("\n")
        if "\n" in line:  # an output formatter's own text
            line = json.dumps(line)
        headers = {**reply.headers, "Content-Type": CONTENT_TYPES["jsonlines"]} if index == 0 else {}
        self._send(Chunk(line + "\n", last=index == self._record_count - 1, headers=headers))
