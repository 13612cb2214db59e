"""Have the streams take turns in DJL's output queue.

In async mode, all frames pass through one queue, which has no limit. When the engine writes them faster than DJL sends
them, a new reply would wait there behind every other stream's backlog. So each stream keeps its backlog to itself.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from djl_python import Output

FRAMES_PER_TURN = 8
MAX_WAIT_SECONDS = 2  # in case a user's `handle` drops the frame that is awaited


async def take_turns(frames: AsyncIterator[Output]) -> AsyncIterator[Output]:
    """Yield a stream's frames, and after every few, wait until DJL has sent them.

    There is no wait until the first has been sent, since a user's `handle` may read the frames and send none of them.
    """
    first_sent = None
    count = 0
    async for frame in frames:
        count += 1
        first_sent = first_sent or _when_sent(frame)
        sent = _when_sent(frame) if count % FRAMES_PER_TURN == 0 and first_sent.done() else None
        yield frame
        if sent:
            await asyncio.wait([sent], timeout=MAX_WAIT_SECONDS)


def _when_sent(frame: Output) -> asyncio.Future[None]:
    """Return a future that is done once DJL's sending thread has written this frame."""
    loop = asyncio.get_running_loop()
    sent = loop.create_future()
    send = frame.send

    def send_and_tell(connection: socket.socket) -> None:
        send(connection)
        vars(frame).pop("send", None)  # the watchdog's own hook, if there is one, has removed it already
        loop.call_soon_threadsafe(sent.set_result, None)

    frame.send = send_and_tell
    return sent
