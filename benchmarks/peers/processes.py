"""Start contenders' processes on loopback, see that they are idle between turns, and end them."""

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
STARTING_SECONDS = 300
IDLE_WINDOW_SECONDS, IDLE_WINDOWS = 0.15, 30
IDLE_CORES = 0.1


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


@contextmanager
def serving(
    command: Sequence[object], port: int, health_route: str, variables: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Yields the server's URL once it is healthy."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("wb") as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            env={**installation.variables(), **(variables or {})},
            cwd=installation.ROOT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            deadline = time.monotonic() + STARTING_SECONDS
            while not _is_healthy(port, health_route):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"It did not start.\n{Path(log.name).read_text(errors='replace')[-2000:]}")
                time.sleep(0.2)
            yield f"http://{LOOPBACK}:{port}"
        finally:
            end(process)


def end(process: subprocess.Popen[bytes]) -> None:
    """With whatever it started."""
    family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def wait_until_idle() -> None:
    """Threads that still spin, or a JVM that still compiles, would be charged to the next contender."""
    for _ in range(IDLE_WINDOWS):
        before = _processor_seconds()
        time.sleep(IDLE_WINDOW_SECONDS)
        cores = (_processor_seconds() - before) / IDLE_WINDOW_SECONDS
        if cores < IDLE_CORES:
            return
    logger.warning("The idle contenders keep %.1f cores busy, which slows the next one.", cores)


def _processor_seconds() -> float:
    seconds, this = 0.0, psutil.Process()
    for process in [this, *this.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system
    return seconds


def _is_healthy(port: int, route: str) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(LOOPBACK, port, timeout=2)) as connection:
        connection.request("GET", route)
        return connection.getresponse().status == 200
    return False
