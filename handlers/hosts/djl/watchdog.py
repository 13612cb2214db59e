"""End each open stream with an error if the worker is killed, from a small process that outlives it.

DJL itself ends such a stream with an object that is no event, which clients take for a normal end. It notices a death
when the worker's socket and output close. The watchdog holds copies of both, so it has time to write first.

This file is also the watchdog's program, so it imports only the standard library.
"""

from __future__ import annotations

import pickle
import socket
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from djl_python import Output

WRITE_SECONDS = 2
READ_SECONDS = 0.25  # for Java to read the errors. It drops any that it reads after the output has closed.


class Watchdog:
    """Tells the watchdog which streams are open. Its methods are called as DJL sends their frames."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def watch(self, stream: int, first_frame: Output, failure_frame: Output, connection: socket.socket) -> None:
        """Have `failure_frame` sent if the worker dies from now on. Call it before the first frame goes out."""
        failure_frame.properties = first_frame.properties  # by now they have DJL's id for the request
        parts: list[bytes] = []
        failure_frame.send(SimpleNamespace(sendall=parts.append))
        self._tell(connection, stream, b"".join(parts))

    def forget(self, stream: int, connection: socket.socket) -> None:
        """Send nothing for a stream whose last frame has gone out."""
        self._tell(connection, stream, None)

    def _tell(self, connection: socket.socket, stream: int, failure: bytes | None) -> None:
        with suppress(OSError):  # without a watchdog, DJL still ends the streams in its own way
            if self._process is None:
                command = [sys.executable, "-I", "-S", __file__, str(connection.fileno())]
                self._process = subprocess.Popen(
                    command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[connection.fileno()], start_new_session=True
                )
            assert self._process.stdin
            self._process.stdin.write(pickle.dumps((stream, failure)))


def _outlive_the_worker(descriptor: int) -> None:
    failures: dict[int, bytes] = {}
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            stream, failure = pickle.load(sys.stdin.buffer)
            if failure:
                failures[stream] = failure
            else:
                failures.pop(stream, None)
    if failures:
        with suppress(OSError), socket.socket(fileno=descriptor) as connection:
            connection.settimeout(WRITE_SECONDS)
            connection.sendall(b"".join(failures.values()))
            time.sleep(READ_SECONDS)


if __name__ == "__main__":
    _outlive_the_worker(int(sys.argv[1]))
