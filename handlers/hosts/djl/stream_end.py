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
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from djl_python import Output

POLL_SECONDS = 0.001
MAX_WAIT_SECONDS = 10


def guard_stream_end(output: Output) -> Output:
    """Return a copy of a streamed `Output` that sends its last frame by itself. Anything else is returned as it is."""
    if getattr(output, "stream_content", None) is None:  # a user's `inference` may return anything
        return output
    guarded = object.__new__(_guarded_subclass(output.__class__))
    vars(guarded).update(vars(output))
    return guarded


@cache
def _guarded_subclass(output_class: type[Output]) -> type[Output]:
    """Subclass `Output`, or a user's subclass of it. Its `send` is the only place where DJL shows us its socket."""

    class GuardedOutput(output_class):  # type: ignore[misc]
        stream_content: Iterator[Any]

        def send(self, connection: socket.socket) -> None:
            self.stream_content = _yield_then_wait(self.stream_content, connection)
            super().send(connection)

    return GuardedOutput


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
