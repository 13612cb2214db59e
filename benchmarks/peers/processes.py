"""Start contenders' processes on loopback, wait for them to be idle between turns, and stop them."""

from __future__ import annotations

import logging
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from benchmarks.peers import installation

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
START_TIMEOUT_SECONDS = 300
POLL_SECONDS = 0.02  # short, because starts are timed
IDLE_WINDOW_SECONDS = 0.15
MAX_IDLE_WINDOWS = 30
IDLE_CORES = 0.1  # processes that keep fewer cores than this busy count as idle


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


@contextmanager
def serving(
    command: Sequence[object], port: int, health_route: str, variables: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Start a server, yield its URL once it is healthy, and stop it afterwards."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("wb") as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            env={**installation.offline_environment(), **(variables or {})},
            cwd=installation.ROOT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _is_healthy(port, health_route):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"It did not start.\n{Path(log.name).read_text(errors='replace')[-2000:]}")
                time.sleep(POLL_SECONDS)
            yield f"http://{LOOPBACK}:{port}"
        finally:
            stop_process_tree(process)


def stop_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Stop a process and every process that it started."""
    descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()


def wait_until_idle() -> None:
    """Wait until this process and its descendants stop using the CPU.

    Threads that are still spinning, or a JVM that is still compiling, would slow down the next contender.
    """
    for _ in range(MAX_IDLE_WINDOWS):
        before = _cpu_seconds()
        time.sleep(IDLE_WINDOW_SECONDS)
        cores = (_cpu_seconds() - before) / IDLE_WINDOW_SECONDS
        if cores < IDLE_CORES:
            return
    logger.warning("The idle contenders keep %.1f cores busy, which slows the next one.", cores)


def _cpu_seconds() -> float:
    """Return the CPU time that this process and its descendants have used."""
    seconds = 0.0
    current = psutil.Process()
    for process in [current, *current.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system
    return seconds


def _is_healthy(port: int, route: str) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(LOOPBACK, port, timeout=2)) as connection:
        connection.request("GET", route)
        return connection.getresponse().status == 200
    return False
