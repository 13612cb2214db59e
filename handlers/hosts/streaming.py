"""Carry a response's chunks from the delivery thread to an event loop, and from there onto the wire."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from utilities.errors import RequestError
from utilities.system.wakeups import wake
from utilities.types import Cancel, Chunk, Send

# More threads than asyncio's own executor has, because requests wait in them: for an adapter, or for their preparation.
SUBMIT_POOL = ThreadPoolExecutor(1024, thread_name_prefix="submit")
MAX_UNREAD_CHARACTERS = 16 << 20
GRACE_SECONDS = 2  # for a reader to take a burst that is larger than that


class HttpPart(NamedTuple):
    """A chunk as it goes on the wire. Only the status and the headers of a response's first part are sent."""

    status: int
    headers: dict[str, str]
    body: bytes


class _LoopBridge:
    """Passes chunks from other threads to the readers on one event loop, waking it once for all that have come."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._call_soon = weakref.WeakMethod(loop.call_soon_threadsafe)
        self._pending: deque[tuple[_Inbox, Chunk]] = deque()
        self._is_waking = False

    def send(self, inbox: _Inbox, chunk: Chunk) -> None:
        """Pass a chunk on. If the reader has stopped reading, raise instead, unless it is the reply's last chunk."""
        if inbox.unread_characters > MAX_UNREAD_CHARACTERS and not chunk.last:
            inbox.raise_if_stalled()
        self._pending.append((inbox, chunk))
        if not self._is_waking:
            self._is_waking = True
            wake(self._wake_loop)

    def _wake_loop(self) -> None:
        if call_soon := self._call_soon():
            call_soon(self._distribute)

    def _distribute(self) -> None:
        self._is_waking = False
        while self._pending:
            inbox, chunk = self._pending.popleft()
            inbox.put(chunk)


class _Inbox:
    """One response's unread chunks."""

    def __init__(self) -> None:
        self.unread_characters = 0
        self._unread_since = 0.0
        self._chunks: list[Chunk] = []
        self._arrival: asyncio.Future[None] | None = None

    def raise_if_stalled(self) -> None:
        if time.monotonic() - self._unread_since > GRACE_SECONDS:
            raise RequestError(
                f"The client left {self.unread_characters} characters of the stream unread, and the limit is "
                f"{MAX_UNREAD_CHARACTERS}",
                408,
            )

    def put(self, chunk: Chunk) -> None:
        if not self._chunks:
            self._unread_since = time.monotonic()
        self._chunks.append(chunk)
        self.unread_characters += len(chunk.data)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def take_all(self) -> list[Chunk]:
        if not self._chunks:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        chunks, self._chunks = self._chunks, []
        self.unread_characters = 0
        return chunks


_BRIDGES: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopBridge] = weakref.WeakKeyDictionary()


async def stream_chunks(submit: Callable[[Send], Cancel]) -> AsyncGenerator[list[Chunk], None]:
    """Submit a request and yield its chunks, as many at a time as have come. A reader that leaves early cancels it."""
    loop = asyncio.get_running_loop()
    inbox = _Inbox()
    send = partial(_BRIDGES.setdefault(loop, _LoopBridge(loop)).send, inbox)

    # Submit off the loop, so that tokenizing a long prompt does not stall other streams.
    submission = loop.run_in_executor(SUBMIT_POOL, submit, send)
    try:
        await asyncio.shield(submission)
        while True:
            chunks = await inbox.take_all()
            yield chunks
            if chunks[-1].last:
                return
    finally:
        submission.add_done_callback(cancel_submitted)  # the reader may leave before the submission has finished


def cancel_submitted(submission: asyncio.Future[Cancel] | Future[Cancel]) -> None:
    cancel = submission.result()
    cancel()
