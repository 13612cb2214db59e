"""Start child processes that end with their parent.

Unlike the children of `multiprocessing`, they do not import the user's script again, so it needs no `__main__` guard.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from utilities.system.interpreter import python_command

# Children talk only to processes on this machine.
LOOPBACK_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
EXIT_TIMEOUT_SECONDS = 2


class ChildProcess:
    """Runs `main(connection)` in a new process. `main` must be a module-level function."""

    def __init__(self, main: Callable[[Connection], None]) -> None:
        parent_socket, child_socket = socket.socketpair()
        script = (
            f"from {__name__} import _run_child\n"
            f"from {main.__module__} import {main.__name__} as main\n"
            f"_run_child(main, {child_socket.fileno()})"
        )
        with child_socket:
            self.process = subprocess.Popen(
                python_command(script),
                stdin=subprocess.PIPE,  # never written to: it closes when the parent ends, however that happens
                pass_fds=[child_socket.fileno()],
                env={**LOOPBACK_INTERFACES, **os.environ},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self.connection = Connection(parent_socket.detach())

    def describe_exit(self) -> str:
        """Say what became of a child that has stopped responding, such as "was killed by signal 9"."""
        try:
            status = self.process.wait(EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"

    def kill(self) -> None:
        """Kill the child, wait for it, and close the connection."""
        self.process.kill()
        self.process.communicate()
        self.connection.close()


def _run_child(main: Callable[[Connection], None], socket_descriptor: int) -> None:
    """Call `main` in the child, and exit as soon as the parent's end of stdin closes."""

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    main(Connection(socket_descriptor))
