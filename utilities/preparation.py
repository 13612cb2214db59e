"""Keep a request's preparation to its deadline, and end it when its client leaves.

Preparation is all that comes before the engine's queue: parsing, the chat template, the grammar and tokenizing. A
thread cannot be stopped from outside, so each of those calls `check_interrupted` between its steps.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from utilities.errors import CLIENT_CLOSED_REQUEST, RequestError, timeout_error

POLL_SECONDS = 0.05


class Deadline(NamedTuple):
    arrival_time: float  # by `time.monotonic`
    timeout: float
    client_left: threading.Event


_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


@contextmanager
def preparing(deadline: Deadline) -> Iterator[None]:
    """Make this the deadline that `check_interrupted` reads on this thread."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_interrupted() -> None:
    """Raise if the request that this thread is preparing has run out of time, or has no client any more."""
    deadline = _deadline.get()
    if deadline is None:
        return
    if deadline.client_left.is_set():
        raise RequestError("The client has left", CLIENT_CLOSED_REQUEST)
    if time.monotonic() - deadline.arrival_time > deadline.timeout:
        raise timeout_error(deadline.timeout)


@contextmanager
def holding(slots: threading.Semaphore) -> Iterator[None]:
    """Wait for one of these slots, unless the request is interrupted first, and hold it for the block."""
    check_interrupted()
    while not slots.acquire(timeout=POLL_SECONDS):
        check_interrupted()
    try:
        yield
    finally:
        slots.release()
