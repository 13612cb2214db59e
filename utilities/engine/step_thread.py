"""The thread that runs the steps of all the engines on one device, in turns."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

JOIN_SECONDS = 2


class Stepper(Protocol):
    """An engine, as the thread sees it."""

    @property
    def idle(self) -> bool: ...

    def step(self) -> None: ...


class StepThread:
    """Runs commands, and between them the steps of the engines that have work. Those get equal shares of its time.

    OpenMP keeps a team of threads for each thread that calls it. So engines that step here share one team, where two
    teams would spin on each other's cores.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.is_abandoned = False  # set once the current step may never end
        self._clock = clock
        self._seconds: dict[Stepper, float] = {}  # the time that each engine has had
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def add(self, engine: Stepper) -> None:
        """Have an engine take turns from now on, level with the others. Call it from a command."""
        self._seconds.setdefault(engine, min(self._seconds.values(), default=0.0))

    def call(self, command: Callable[[], None]) -> None:
        """Have the thread call this before its next step. It takes no lock."""
        self._commands.put(command)

    def stop(self) -> None:
        """End the thread, for all its engines. It waits for the current step, under which no weights may be freed."""
        self._commands.put(None)
        if threading.current_thread() is self._thread:  # a finalizer may run on any thread
            return
        while self._thread.is_alive():
            self._thread.join(JOIN_SECONDS)
            if self.is_abandoned:
                return

    def _run(self) -> None:
        while True:
            busy = [engine for engine in self._seconds if not engine.idle]
            if busy and self._commands.empty():
                self._step(min(busy, key=self._seconds.__getitem__))
            elif command := self._commands.get():
                command()
            else:
                return

    def _step(self, engine: Stepper) -> None:
        # An idle engine keeps up with the others, or it could save up its turns and then take them all at once.
        now = self._seconds[engine]
        self._seconds = {other: max(seconds, now) for other, seconds in self._seconds.items()}
        started = self._clock()
        engine.step()
        self._seconds[engine] += self._clock() - started
