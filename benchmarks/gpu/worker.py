"""A process that lists a part's cases for the supervisor, and then runs each one that it is given.

It sends a kind and a content: "cases" once, then for each case any "line" and an "end". A worker that cannot go on
sends "last" in place of "end".
"""

from __future__ import annotations

import faulthandler
import gc
import importlib
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from benchmarks.gpu.results import DONE, FAILED, SKIPPED, UNFINISHED, Line, NotApplicableError, lacks_memory

MAX_REASON_LENGTH = 400
ORPHAN_SECONDS = 10  # past its deadline, a worker whose supervisor was killed ends itself


def work(listing: str, connection: Connection) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    run, seconds = connection.recv()
    faulthandler.dump_traceback_later(seconds + ORPHAN_SECONDS, exit=True)
    gc.disable()  # a third of the imports' time would go to collections that find nothing
    try:
        module, function = listing.split(":")
        cases = getattr(importlib.import_module(module, __package__), function)(run)
    except Exception as error:
        connection.send(("last", _ending(error)))
        return
    gc.freeze()
    gc.enable()
    connection.send(("cases", list(cases)))
    while True:
        name = connection.recv()
        print(f"--- {listing}: {name}")
        ending = {"status": DONE}
        try:
            for line in cases[name]():
                connection.send(("line", line))
        except Exception as error:
            ending = _ending(error)
        try:
            _release_gpu()
        except Exception as error:  # after a fault such as an illegal access, every later call fails
            connection.send(("last", ending if ending["status"] == FAILED else _ending(error)))
            return
        connection.send(("end", ending))


def _ending(error: Exception) -> Line:
    if isinstance(error, NotApplicableError):
        return {"status": SKIPPED, "reason": str(error)}
    traceback.print_exception(error)
    reason = " ".join(f"{type(error).__name__}: {error}".split())
    if len(reason) > MAX_REASON_LENGTH:  # Triton quotes the kernel first, and gives the cause last
        reason = f"{reason[: MAX_REASON_LENGTH // 2]} ... {reason[-MAX_REASON_LENGTH // 2 :]}"
    return {"status": UNFINISHED if lacks_memory(error) else FAILED, "reason": reason}


def _release_gpu() -> None:
    """Wait for the case's kernels, and leave its memory to the other workers."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # the supervisor was killed
        work(sys.argv[1], Connection(int(sys.argv[2])))
