"""Carry a reply's chunks from the engine's thread to an event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor

from utilities.types import Cancel, Chunk, Send

# More than asyncio's own, since requests for an adapter that is loading wait in them.
_STARTERS = ThreadPoolExecutor(256, thread_name_prefix="start")


async def stream_chunks(start: Callable[[Send], Cancel]) -> AsyncGenerator[Chunk, None]:
    """Yields up to the last chunk. A reader that leaves early cancels the work."""
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[Chunk] = asyncio.Queue()

    def send(chunk: Chunk) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, chunk)

    # Off the loop, so that tokenizing a long prompt does not stall other streams.
    starting = loop.run_in_executor(_STARTERS, start, send)
    try:
        await asyncio.shield(starting)
        while not (chunk := await queue.get()).last:
            yield chunk
        yield chunk
    finally:
        starting.add_done_callback(lambda started: started.result()())
