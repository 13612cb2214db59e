"""Have the streams take turns in DJL's output queue.

In async mode, all frames pass through one queue, which has no limit. When the engine writes them faster than DJL sends
them, a new reply would wait there behind every other stream's backlog. So each stream keeps its backlog to itself.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from handlers.hosts.djl.sending import with_callbacks

if TYPE_CHECKING:
    from djl_python import Output

FRAMES_PER_TURN = 8
MAX_WAIT_SECONDS = 2  # in case a user's `handle` drops the frame that is awaited


async def take_turns(frames: AsyncIterator[Output]) -> AsyncIterator[Output]:
    """Yield a stream's frames, and after every few, wait until DJL has sent them.

    There is no wait until the first has been sent, since a user's `handle` may read the frames and send none of them.
    """
    loop = asyncio.get_running_loop()
    first_sent = loop.create_future()
    count = 0
    async for frame in frames:
        count += 1
        if count == 1:
            yield _resolving(first_sent, frame)
        elif count % FRAMES_PER_TURN == 0 and first_sent.done():
            sent = loop.create_future()
            yield _resolving(sent, frame)
            await asyncio.wait([sent], timeout=MAX_WAIT_SECONDS)
        else:
            yield frame


def _resolving(sent: asyncio.Future[None], frame: Output) -> Output:
    """Return the frame as one that resolves this future once DJL's sending thread has written it."""
    return with_callbacks(frame, after=[lambda _: sent.get_loop().call_soon_threadsafe(sent.set_result, None)])
