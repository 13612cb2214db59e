"""One step: schedule, run the model, advance each sequence that got a token."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import takewhile
from typing import TypeAlias

from utilities.engine.capacity import Capacity
from utilities.engine.continuation import Continuation
from utilities.engine.pages import PagePool
from utilities.engine.sampling import Outcome, Question
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import Sequence, Work
from utilities.errors import RequestError, as_request_error
from utilities.generation import Event, Failed, Request
from utilities.model.vocabulary import Vocabulary

Runner: TypeAlias = Callable[[list[Work], list[Question]], list[Outcome]]


class Engine:
    """For one thread at a time. Each request ends with exactly one final event, unless it is cancelled."""

    def __init__(self, runner: Runner, vocabulary: Vocabulary, capacity: Capacity, timeout: float) -> None:
        self.runner = runner
        self.capacity = capacity
        self.scheduler = Scheduler(PagePool(capacity.pages), capacity.sequences, capacity.prefill_tokens)
        self._vocabulary = vocabulary
        self._timeout = timeout
        self._by_request: dict[Request, Continuation] = {}  # in order of arrival
        self._by_sequence: dict[Sequence, Continuation] = {}

    @property
    def idle(self) -> bool:
        return not self._by_request

    def add(self, request: Request) -> None:
        # The kernels index memory with these, so nothing upstream is trusted to have checked.
        fits = len(request.prompt) + request.stopping.max_new_tokens <= self.capacity.context
        if not (fits and request.prompt and min(request.prompt) >= 0 and max(request.prompt) < self._vocabulary.size):
            raise RequestError("The prompt is empty, too long, or has tokens that the model lacks")
        continuation = Continuation(request, self._vocabulary)
        self._by_request[request] = self._by_sequence[continuation.sequence] = continuation
        self.scheduler.add(continuation.sequence)

    def remove(self, request: Request) -> None:
        if continuation := self._by_request.pop(request, None):
            del self._by_sequence[continuation.sequence]
            self.scheduler.remove(continuation.sequence)

    def step(self) -> list[Event]:
        events = self._expired() or self._compute()
        for event in events:
            if isinstance(event, Failed) or event.finish_reason:
                self.remove(event.request)
        return events

    def _expired(self) -> list[Event]:
        """DJL never says that a client has left, so the deadline is what frees an abandoned slot."""
        oldest_allowed = time.monotonic() - self._timeout
        return [
            Failed(late.request, RequestError(f"Not finished within option.request_timeout, {self._timeout:g} s", 504))
            for late in takewhile(lambda each: each.arrival < oldest_allowed, self._by_request.values())
        ]

    def _compute(self) -> list[Event]:
        step = self.scheduler.schedule()
        if not step:
            return []
        sampled = [self._by_sequence[work.sequence] for work in step if work.is_sampled]
        try:
            outcomes = self.runner(step, [continuation.question() for continuation in sampled])
        except Exception as error:
            failure = as_request_error(error)
            return [Failed(self._by_sequence[work.sequence].request, failure) for work in step]
        return [_advance(continuation, outcome) for continuation, outcome in zip(sampled, outcomes, strict=True)]


def _advance(continuation: Continuation, outcome: Outcome) -> Event:
    if isinstance(outcome, RequestError):
        return Failed(continuation.request, outcome)
    try:
        return continuation.advance(outcome)
    except Exception as error:
        return Failed(continuation.request, as_request_error(error))
