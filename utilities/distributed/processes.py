"""Child processes that end with their parent. Unlike multiprocessing's, they do not import the user's script again."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

# They talk only to processes on this machine.
LOOPBACK_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
GRACE_SECONDS = 2


class ChildProcess:
    """Calls `main(connection)`, which must be importable."""

    def __init__(self, main: Callable[[Connection], None]) -> None:
        ours, theirs = socket.socketpair()
        script = f"from {__name__} import _run; from {main.__module__} import {main.__name__} as main; _run(main)"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", script, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # never written: it closes when we end, however we end
                pass_fds=[theirs.fileno()],
                env={
                    **LOOPBACK_INTERFACES,
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
                },
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self.connection = Connection(ours.detach())

    def describe_exit(self) -> str:
        """For a child that has gone quiet."""
        try:
            status = self.process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.connection.close()


def _run(main: Callable[[Connection], None]) -> None:
    def end_with_the_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    main(Connection(int(sys.argv[1])))
