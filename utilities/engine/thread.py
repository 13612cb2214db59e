"""Run the engine on a thread of its own, fed from any other."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TypeAlias

from utilities.engine.engine import Engine
from utilities.errors import RequestError, as_request_error, log_failure
from utilities.types import Event, Failed, Request

logger = logging.getLogger(__name__)

STUCK_SECONDS = 2
LIMIT_OPTIONS = "option.max_rolling_batch_size plus option.max_queued_requests"

Listener: TypeAlias = Callable[[Event], None]


class EngineThread:
    """Listeners are called on the engine's thread, between steps, so they must not block."""

    def __init__(self, engine: Engine, max_queued: int) -> None:
        self._engine = engine
        self._limit = engine.capacity.sequences + max_queued
        self._listeners: dict[Request, Listener] = {}
        self._admission = threading.RLock()  # also held to deliver, which `abandon` does from another thread
        self._refusal: RequestError | None = None  # what every new request gets
        self._abandoned = False
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check_room(self, sequences: int) -> None:
        """Also for callers, to refuse before any work is spent."""
        if self._refusal:
            raise RequestError(str(self._refusal), self._refusal.status)
        if sequences > self._limit:
            raise RequestError(
                f"The request needs {sequences} sequences, and the limit is {self._limit} ({LIMIT_OPTIONS})"
            )
        if (held := len(self._listeners)) + sequences > self._limit:
            raise RequestError(
                f"The server has {held} sequences, and its limit is {self._limit} ({LIMIT_OPTIONS})", 429
            )

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        """All of them are admitted, or none."""
        with self._admission:
            self.check_room(len(requests))
            self._listeners.update(dict.fromkeys(requests, listener))
            self._inbox.put(partial(self._add, requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        self._inbox.put(partial(self._remove, requests))

    def fail_all(self, error: RequestError) -> None:
        """Now, and from now on."""
        with self._admission:
            self._refusal = error
            self._inbox.put(partial(self._fail_all, error))

    def abandon(self, error: RequestError) -> None:
        """Likewise, but without waiting for a step that may never end."""
        logger.error("%s", error)
        with self._admission:
            self._refusal, self._abandoned = error, True
            for request in list(self._listeners):
                self._deliver(Failed(request, error))

    def stop(self) -> None:
        """Wait for the current step. Python must not unmap the weights under it when the process ends."""
        self._inbox.put(None)
        self._thread.join(STUCK_SECONDS)
        while self._thread.is_alive() and not self._abandoned:
            self._thread.join(STUCK_SECONDS)

    def _run(self) -> None:
        while True:
            while self._engine.idle or not self._inbox.empty():
                command = self._inbox.get()
                if command is None:
                    return
                command()
            try:
                events = self._engine.step()
            except Exception as error:  # outside any one request's work, so there is no telling whose fault it is
                self._engine.reset_prefix_cache()
                self._fail_all(as_request_error(error, may_quote_a_prompt=False))
                continue
            with self._admission:
                for event in events:
                    self._deliver(event)

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            try:
                self._engine.add(request)
            except Exception as error:
                self._deliver(Failed(request, as_request_error(error)))

    def _remove(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._engine.remove(request)
            self._listeners.pop(request, None)

    def _fail_all(self, error: RequestError) -> None:
        for request in self._engine.requests:
            self._engine.remove(request)
            self._deliver(Failed(request, error))

    def _deliver(self, event: Event) -> None:
        listener = self._listeners.get(event.request)
        if listener is None:
            return
        if isinstance(event, Failed) or event.finish_reason:
            self._listeners.pop(event.request, None)
        try:
            listener(event)
        except Exception as error:
            log_failure("Dropping a request whose reply could not be delivered", error)
            self._remove([event.request])
