"""Carry a response's chunks from the delivery thread to an event loop, and from there onto the wire."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from utilities.types import Cancel, Chunk, Send

# More threads than asyncio's own executor has, because a request for an adapter that is still loading waits in one.
_SUBMIT_POOL = ThreadPoolExecutor(256, thread_name_prefix="submit")


class HttpPart(NamedTuple):
    """A chunk as it goes on the wire. Only the status and the headers of a response's first part are sent."""

    status: int
    headers: dict[str, str]
    body: bytes


async def stream_chunks(submit: Callable[[Send], Cancel]) -> AsyncGenerator[Chunk, None]:
    """Submit a request and yield its chunks, up to the last. A reader that leaves early cancels the request."""
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[Chunk] = asyncio.Queue()

    def send(chunk: Chunk) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, chunk)

    # Submit off the loop, so that tokenizing a long prompt does not stall other streams.
    submission = loop.run_in_executor(_SUBMIT_POOL, submit, send)
    try:
        await asyncio.shield(submission)
        while True:
            chunk = await queue.get()
            yield chunk
            if chunk.last:
                return
    finally:
        submission.add_done_callback(_cancel_request)  # the reader may leave before the submission has finished


def _cancel_request(submission: asyncio.Future[Cancel]) -> None:
    cancel = submission.result()
    cancel()
