"""Keep a request's preparation to its deadline, and end it when its client leaves.

Preparation is all that comes before the engine's queue: parsing, the chat template, the grammar and tokenizing. A
thread cannot be stopped from outside, so each of those calls `check_interrupted` between its steps.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from utilities.errors import CLIENT_CLOSED_REQUEST, RequestError, timeout_error

POLL_SECONDS = 0.2
MAX_WAITING = 256  # for each kind of slot. Each takes a thread, and quick requests need threads too.


class Deadline(NamedTuple):
    arrival_time: float  # by `time.monotonic`
    timeout: float
    client_left: threading.Event


_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)
_held: ContextVar[tuple[threading.Semaphore, ...]] = ContextVar("held", default=())  # the slots that this thread has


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


class Slots:
    """Lets a few requests at a time do some costly work, and a bounded number wait for it."""

    def __init__(self, count: int, work: str) -> None:
        self._slots = threading.Semaphore(count)
        self._places = threading.Semaphore(count + MAX_WAITING)
        self._work = work

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Wait for a slot, unless the request is interrupted first, and hold it for the block."""
        if not self._places.acquire(blocking=False):
            raise RequestError(f"{MAX_WAITING} requests are waiting to {self._work}, which is the limit", 429)
        with ExitStack() as releases:
            releases.callback(self._places.release)
            check_interrupted()
            while not self._slots.acquire(timeout=POLL_SECONDS):
                check_interrupted()
            releases.callback(self._slots.release)
            releases.callback(_held.reset, _held.set((*_held.get(), self._slots)))
            yield


@contextmanager
def without_slots() -> Iterator[None]:
    """Let others have this thread's slots during the block, for slow work that has a limit of its own."""
    held = _held.get()
    token = _held.set(())
    for slots in held:
        slots.release()
    try:
        yield
    finally:
        for slots in held:
            slots.acquire()
        _held.reset(token)
