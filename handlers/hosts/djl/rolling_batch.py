"""Rolling-batch mode: Java polls with every live request, and a request is known only by its position."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from handlers.hosts.djl.submission import Start
from utilities.djl_messages import add_frame, new_output
from utilities.types import Cancel, Chunk

if TYPE_CHECKING:
    from djl_python import Input, Output

# Java hands over new requests only between polls, and each poll takes some CPU from the engine.
MAX_POLL_SECONDS = 0.025
NOTHING_YET = Chunk("", last=False)


@dataclass(frozen=True)
class _Slot:
    chunks: deque[Chunk]
    cancel: Cancel


class RollingBatch:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._slots: list[_Slot] = []
        self._news = threading.Event()

    def step(self, inputs: Input) -> Output:
        """One frame per request, with one record at most: some clients drop a write that holds two."""
        if inputs.get_property("reset_rollingbatch"):  # Java has failed and forgotten every live request
            for slot in self._slots:
                slot.cancel()
            self._slots = []
        self._slots += [self._open(item) for item in inputs.get_batches()[len(self._slots) :]]

        self._news.clear()
        if not any(slot.chunks for slot in self._slots):
            self._news.wait(MAX_POLL_SECONDS)
        chunks = [slot.chunks.popleft() if slot.chunks else NOTHING_YET for slot in self._slots]
        self._slots = [slot for slot, chunk in zip(self._slots, chunks, strict=True) if not chunk.last]

        output = new_output()
        for index, chunk in enumerate(chunks):
            add_frame(output, chunk, batch_index=index)
        return output

    def _open(self, item: Input) -> _Slot:
        chunks: deque[Chunk] = deque()

        def send(chunk: Chunk) -> None:
            chunks.append(chunk)
            self._news.set()

        return _Slot(chunks, self._start(item, send))
