"""Keep Python's garbage collector from stalling a server."""

from __future__ import annotations

import gc

# Far more objects than a step makes, so that those are gone before a collection could take them for long-lived ones.
YOUNG_OBJECTS = 50_000


def settle_garbage_collector() -> None:
    """Exempt everything that exists now from collection. Call it once the model is loaded, in a process that we own.

    A full collection would otherwise visit all of torch and transformers, and stop every stream for that long.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
