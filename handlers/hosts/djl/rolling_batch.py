"""Serve DJL's rolling-batch mode, in which Java polls with a list of all the open requests.

Requests have no ids. The ones that were open at the last poll come first, in the same order, and new ones follow.
"""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from handlers.hosts.djl.submission import SubmitInput
from handlers.hosts.streaming import SUBMIT_POOL, cancel_submitted
from utilities.serving.djl_messages import add_frame, new_output
from utilities.system.wakeups import wake
from utilities.types import Cancel, Chunk

if TYPE_CHECKING:
    from djl_python import Input, Output

# A longer wait would delay new requests, which Java hands over only between polls. A shorter one would take CPU time
# from the engine.
MAX_POLL_SECONDS = 0.025
EMPTY_CHUNK = Chunk("", last=False)


@dataclass(frozen=True)
class _OpenRequest:
    unsent_chunks: deque[Chunk]
    submission: Future[Cancel]

    def cancel(self) -> None:
        self.submission.add_done_callback(cancel_submitted)


class RollingBatch:
    """Mirrors Java's list of open requests, and buffers their chunks between polls."""

    def __init__(self, submit: SubmitInput) -> None:
        self._submit = submit
        self._requests: list[_OpenRequest] = []
        self._chunk_arrived = threading.Event()

    def step(self, inputs: Input) -> Output:
        """Submit the poll's new requests, and return one frame for every open request.

        A frame holds one chunk at most, because some clients drop a write that holds two records.
        """
        if inputs.get_property("reset_rollingbatch"):  # after a failure, Java has forgotten every open request
            for request in self._requests:
                request.cancel()
            self._requests = []
        new_inputs = inputs.get_batches()[len(self._requests) :]
        self._requests += [self._open(new_input) for new_input in new_inputs]

        self._chunk_arrived.clear()
        if not any(request.unsent_chunks for request in self._requests):
            self._chunk_arrived.wait(MAX_POLL_SECONDS)

        output = new_output()
        still_open = []
        for index, request in enumerate(self._requests):
            chunk = request.unsent_chunks.popleft() if request.unsent_chunks else EMPTY_CHUNK
            add_frame(output, chunk, batch_index=index)
            if not chunk.last:
                still_open.append(request)
        self._requests = still_open
        return output

    def _open(self, inputs: Input) -> _OpenRequest:
        chunks: deque[Chunk] = deque()

        def send(chunk: Chunk) -> None:
            chunks.append(chunk)
            wake(self._chunk_arrived.set)

        # Off this thread, since every open stream would wait for a request that is slow to prepare.
        return _OpenRequest(chunks, SUBMIT_POOL.submit(self._submit, inputs, send))
