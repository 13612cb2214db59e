"""Let a plain-mode stream's last frame reach Java by itself.

If one of Java's reads ends inside that frame, its decoder takes the rest for a new reply. The stream then never ends,
and every later reply is misread. A read can only end there when earlier frames have piled up ahead of it.
"""

from __future__ import annotations

import fcntl
import socket
import termios
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from djl_python import Output

POLL_SECONDS = 0.001
MAX_WAIT_SECONDS = 10


def with_lone_end(output: Output) -> Output:
    if (pieces := getattr(output, "stream_content", None)) is None:  # a user's `inference` may return anything
        return output
    send = output.send

    def pieces_then_wait(connection: socket.socket) -> Iterator[object]:
        yield from pieces
        _wait_until_read(connection)

    def send_with_lone_end(connection: socket.socket) -> None:
        output.stream_content = pieces_then_wait(connection)
        send(connection)

    output.send = send_with_lone_end  # the only place where DJL shows us its socket
    return output


def _wait_until_read(connection: socket.socket) -> None:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    with suppress(OSError):  # not every kernel will count a socket's unread bytes
        while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
