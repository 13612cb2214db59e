"""Keep Python's garbage collector from slowing a start or stalling a server."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from utilities.system.timeline import START

# Far more objects than a step makes, so that those are gone before a collection could take them for long-lived ones.
YOUNG_OBJECTS = 50_000


@contextmanager
def importing() -> Iterator[None]:
    """Collect nothing during a block of imports, and then exempt what they made. It is for a process that we own.

    Importing torch and transformers makes a million objects, and hardly any garbage.
    """
    START.begin("imports")
    was_enabled = gc.isenabled()  # a user's model.py may have turned it off
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def settle_garbage_collector() -> None:
    """Exempt everything that exists now from collection. Call it once the model is loaded, in a process that we own.

    A full collection would otherwise visit all of torch and transformers, and stop every stream for that long.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
