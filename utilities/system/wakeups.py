"""Wake a host once for all of a step's chunks.

Waking an event loop is a system call that gives up the GIL. Done for every chunk, it has the two threads take turns
with a few chunks each. Only the delivery thread knows where a step ends, and a chunk from any other must not wait.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_deferred = threading.local()


def wake(callback: Callable[[], object]) -> None:
    """Call this now, or once at the end of the `deferred_wakeups` block that this thread is in."""
    callbacks = getattr(_deferred, "callbacks", None)
    if callbacks is None:
        callback()
    else:
        callbacks[callback] = None


@contextmanager
def deferred_wakeups() -> Iterator[None]:
    _deferred.callbacks = {}
    try:
        yield
    finally:
        callbacks, _deferred.callbacks = _deferred.callbacks, None
        for callback in callbacks:
            with suppress(RuntimeError):  # its event loop has closed
                callback()
