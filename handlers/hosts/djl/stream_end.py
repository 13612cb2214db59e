"""Hold back the last frame of a plain-mode stream until DJL's Java side has read all the others.

If one of Java's reads ends inside the last frame, its decoder takes the remainder for a new reply. The stream then
never ends, and every later reply is misread. A read can end there only when earlier frames have piled up ahead of it.
"""

from __future__ import annotations

import fcntl
import socket
import termios
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from handlers.hosts.djl.sending import with_callbacks

if TYPE_CHECKING:
    from djl_python import Output

POLL_SECONDS = 0.001
MAX_WAIT_SECONDS = 10


def guard_stream_end(output: Output) -> Output:
    """Return a copy of a streamed `Output` that sends its last frame by itself. Anything else is returned as it is."""
    if getattr(output, "stream_content", None) is None:  # a user's `inference` may return anything
        return output

    def hold_back(connection: socket.socket) -> None:
        guarded.stream_content = _yield_then_wait(guarded.stream_content, connection)

    guarded = with_callbacks(output, before=[hold_back])
    return guarded


def _yield_then_wait(items: Iterator[Any], connection: socket.socket) -> Iterator[Any]:
    """Yield the items, then wait until Java has read them. DJL sends the last frame once this iterator ends."""
    yield from items
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    with suppress(OSError):  # not every kernel will count a socket's unread bytes
        while _has_unread_bytes(connection) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def _has_unread_bytes(connection: socket.socket) -> bool:
    zero = bytes(4)  # a C int
    return fcntl.ioctl(connection, termios.TIOCOUTQ, zero) != zero
