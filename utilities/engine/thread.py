"""Run the engine on a step thread, take requests from any thread, and deliver the results on another."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

from utilities.engine.engine import Engine
from utilities.engine.step_thread import JOIN_SECONDS, StepThread
from utilities.errors import RequestError, as_request_error, as_step_error, log_failure
from utilities.system.wakeups import deferred_wakeups
from utilities.types import EngineEvent, Failed, Generated, Request, RequestGroup

logger = logging.getLogger(__name__)

LIMIT_OPTIONS = "option.max_rolling_batch_size plus option.max_queued_requests"

# It takes an event of its own kind of request, and the `time.monotonic()` at which that happened.
Listener: TypeAlias = Callable[[Any, float], None]


class EngineThread:
    """Admits one engine's requests, has the step thread run them, and owns their delivery thread.

    The step thread does nothing with a step's events but put them on a queue, all at once. The delivery thread
    calls the listeners, one at a time and in order. A slow listener therefore delays other replies, but never a step.
    A sequence counts against the queue's limit until its last event is delivered, which bounds the backlog.
    """

    def __init__(self, engine: Engine, max_queued: int, failure: Future[RequestError], steps: StepThread) -> None:
        """`failure` is done once the model can never run another step, whether the engine or its owner finds that."""
        self._engine = engine
        self._failure = failure
        self._max_sequences = engine.capacity.sequences + max_queued
        self._listeners: dict[Request, Listener] = {}
        self._admission_lock = threading.Lock()
        self._refusal: RequestError | None = None  # once set, every new request gets this error
        self._steps = steps
        self._events: SimpleQueue[tuple[Sequence[EngineEvent], float] | None] = SimpleQueue()  # None ends its thread
        self._delivery_thread = threading.Thread(target=self._run_delivery, name="delivery", daemon=True)
        self._delivery_thread.start()
        failure.add_done_callback(lambda _: self._abandon(failure.result()))

    def check_room(self, sequences: int) -> None:
        """Raise if this many sequences would be refused. Callers use it to refuse before they spend any work."""
        if self._refusal:
            raise RequestError(str(self._refusal), self._refusal.status)
        limit = f"{self._max_sequences} ({LIMIT_OPTIONS})"
        if sequences > self._max_sequences:
            raise RequestError(f"The request needs {sequences} sequences, and the limit is {limit}")
        requests = list(self._listeners)
        admitted = _count_sequences(requests)
        shortfall = admitted + sequences - self._max_sequences
        # One client's request counts for at most half of the limit, so that it cannot have all the others refused.
        if shortfall > 0 and shortfall > _count_largest_group(requests) - math.ceil(self._max_sequences / 2):
            raise RequestError(f"The server has {admitted} sequences, and its limit is {limit}", 429)

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        """Admit all of these requests, or raise and admit none."""
        with self._admission_lock:
            self.check_room(_count_sequences(requests))
            self._listeners.update(dict.fromkeys(requests, listener))
            self._steps.call(partial(self._add_to_engine, requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        """Stop these requests, and drop their events that are still queued.

        It takes no lock, because the garbage collector can call it at any point, by closing an unread stream.
        """
        self._steps.call(partial(self._remove_from_engine, requests))
        for request in requests:
            self._listeners.pop(request, None)

    def fail_all(self, error: RequestError) -> None:
        """Fail every open request with this error after the current step, and refuse all later ones."""
        with self._admission_lock:
            self._refusal = error
            self._steps.call(partial(self._fail_engine_requests, error))

    def stop(self) -> None:
        """End the delivery thread and, after its current step, the step thread, even if other engines share that."""
        self._steps.stop()
        self._events.put(None)
        if threading.current_thread() is not self._delivery_thread:  # a finalizer may run on any thread
            self._delivery_thread.join(JOIN_SECONDS)

    def _abandon(self, error: RequestError) -> None:
        """Do as `fail_all` does, but without waiting for the current step, which may never end."""
        logger.error("%s", error)
        with self._admission_lock:
            self._refusal = error
            self._steps.is_abandoned = True
            self._hand_over([Failed(request, error) for request in list(self._listeners)])

    def _hand_over(self, events: Sequence[EngineEvent]) -> None:
        if events:
            self._events.put((events, time.monotonic()))

    # These run on the step thread.

    @property
    def idle(self) -> bool:
        return self._engine.idle

    def step(self) -> None:
        try:
            self._hand_over(self._engine.step())
        except Exception as error:  # it was outside any one request's work, so all of them fail
            self._engine.reset_prefix_cache()  # some cached pages may never have been written
            self._fail_engine_requests(as_step_error(error))
        if self._engine.fatal_error:
            with suppress(InvalidStateError):  # the model's owner may have found it too
                self._failure.set_result(self._engine.fatal_error)
            self._remove_from_engine(self._engine.requests)

    def _add_to_engine(self, requests: Sequence[Request]) -> None:
        self._steps.add(self)  # only now, since a benchmark may step an engine itself
        for request in requests:
            try:
                self._engine.add(request)
            except Exception as error:
                self._hand_over([Failed(request, as_request_error(error))])

    def _remove_from_engine(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._engine.remove(request)

    def _fail_engine_requests(self, error: RequestError) -> None:
        requests = self._engine.requests
        self._remove_from_engine(requests)
        self._hand_over([Failed(request, error) for request in requests])

    # These run on the delivery thread.

    def _run_delivery(self) -> None:
        for events, step_time in iter(self._events.get, None):
            with deferred_wakeups():
                for event in events:
                    self._deliver(event, step_time)

    def _deliver(self, event: EngineEvent, step_time: float) -> None:
        if not isinstance(event, Generated) or event.finish_reason:
            listener = self._listeners.pop(event.request, None)
        else:
            listener = self._listeners.get(event.request)
        if listener is None:
            return
        try:
            listener(event, step_time)
        except Exception as error:
            log_failure("Dropping a request whose reply could not be delivered", error)
            self.cancel([event.request])


def _count_sequences(requests: Sequence[Request]) -> int:
    """Return the places in the batch that these requests need. A beam search needs one for each beam."""
    searches = [request.beams for request in requests if request.beams]
    return len(requests) - len(searches) + sum(beams.width for beams in set(searches))


def _count_largest_group(requests: Sequence[Request]) -> int:
    """Return the most places that any one client's request needs."""
    groups: defaultdict[RequestGroup, list[Request]] = defaultdict(list)
    for request in requests:
        groups[request.group].append(request)
    return max(map(_count_sequences, groups.values()), default=0)
