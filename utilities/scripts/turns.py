"""Let several requests share a script that is not thread-safe.

Each request has a thread, but only the one whose turn it is runs the script's code. A request gives up its turn only
while it waits for our engine, which is when others can join its batch.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_this_thread = threading.local()


@contextmanager
def taking_turn(turn: threading.Lock) -> Iterator[None]:
    """Run the block once no other thread has this turn."""
    with turn:
        _this_thread.turn = turn
        try:
            yield
        finally:
            _this_thread.turn = None


@contextmanager
def letting_others_run() -> Iterator[None]:
    """Give up this thread's turn, if it has one, until the block ends."""
    turn = getattr(_this_thread, "turn", None)
    if turn is None:
        yield
        return
    turn.release()
    try:
        yield
    finally:
        turn.acquire()
