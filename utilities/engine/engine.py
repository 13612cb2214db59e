"""One step: schedule, run the model, advance each task that got logits."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Protocol, TypeAlias

from utilities.engine.beam_search import BeamSearch
from utilities.engine.capacity import Capacity
from utilities.engine.generation import GenerationTask
from utilities.engine.kv_cache import PagePool
from utilities.engine.sampling.state import GREEDY, SampledToken, SamplingResult, SamplingRow
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.errors import RequestError, as_request_error
from utilities.text.tokenizer import Vocabulary
from utilities.types import Beams, Event, Failed, Generated, Request

Runner: TypeAlias = Callable[[list[ScheduledSequence], list[SamplingRow]], list[SamplingResult]]


class Task(Protocol):
    """What answers some requests, by keeping sequences in the scheduler."""

    requests: list[Request]

    @property
    def sequences(self) -> list[Sequence]: ...

    def questions(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        """One for each sampled row."""

    def advance(self, scheduled: ScheduledSequence, picks: Iterator[SampledToken]) -> list[Generated]: ...


class Engine:
    """For one thread at a time. Each request ends with exactly one final event, unless it is cancelled."""

    def __init__(self, runner: Runner, vocabulary: Vocabulary, capacity: Capacity, timeout: float) -> None:
        self.runner = runner
        self.capacity = capacity
        pool = PagePool(capacity.pages, capacity.kept_pages)
        self.scheduler = Scheduler(pool, capacity.sequences, capacity.prefill_tokens, capacity.draft_tokens)
        self._vocabulary = vocabulary
        self._timeout = timeout
        self._tasks: dict[Request, Task] = {}
        self._arrivals: dict[Request, float] = {}  # oldest first
        self._searches: dict[Beams, BeamSearch] = {}

    @property
    def idle(self) -> bool:
        return not self._tasks

    @property
    def requests(self) -> list[Request]:
        return list(self._tasks)

    def add(self, request: Request) -> None:
        # The kernels index memory with these, so nothing upstream is trusted to have checked.
        fits = len(request.prompt) + request.stopping.max_new_tokens <= self.capacity.context
        if not (fits and request.prompt and min(request.prompt) >= 0 and max(request.prompt) < self._vocabulary.size):
            raise RequestError("The prompt is empty, too long, or has tokens that the model lacks")
        self._tasks[request], self._arrivals[request] = self._task_for(request), time.monotonic()

    def remove(self, request: Request) -> None:
        if task := self._tasks.pop(request, None):
            del self._arrivals[request]
            task.requests.remove(request)
            if not task.requests:
                for sequence in task.sequences:
                    self.scheduler.remove(sequence)
                if request.beams:
                    del self._searches[request.beams]

    def step(self) -> list[Event]:
        events = self._expired() or self._compute()
        for event in events:
            if isinstance(event, Failed) or event.finish_reason:
                self.remove(event.request)
        return events

    def _task_for(self, request: Request) -> Task:
        if request.beams is None:
            return GenerationTask(request, self._vocabulary, self.scheduler)
        if request.beams in self._searches:
            self._searches[request.beams].requests.append(request)
        else:
            self._searches[request.beams] = BeamSearch(request, request.beams, self._vocabulary, self.scheduler)
        return self._searches[request.beams]

    def _expired(self) -> list[Event]:
        """DJL never says that a client has left, so the deadline is what frees an abandoned slot."""
        oldest_allowed = time.monotonic() - self._timeout
        return [
            Failed(late, RequestError(f"Not finished within option.request_timeout, {self._timeout:g} s", 504))
            for late in takewhile(lambda request: self._arrivals[request] < oldest_allowed, self._arrivals)
        ]

    def _compute(self) -> list[Event]:
        step = self.scheduler.schedule()
        if not step:
            return []
        failures: dict[Task, RequestError] = {}
        sampled = [scheduled for scheduled in step if scheduled.sampled]
        questions = [question for scheduled in sampled for question in _questions(scheduled, failures)]
        try:
            outcomes = iter(self.runner(step, questions))
        except Exception as error:
            self.scheduler.pool.unpublish_all()  # some pages were promised and never written
            failure = as_request_error(error, may_quote_a_prompt=False)
            failures, sampled = dict.fromkeys((scheduled.sequence.task for scheduled in step), failure), []
        events: list[Event] = []
        for scheduled in sampled:
            own, task = list(islice(outcomes, scheduled.sampled)), scheduled.sequence.task
            try:
                events += () if task in failures else task.advance(scheduled, _picks(own))
            except Exception as error:
                failures[task] = as_request_error(error)
        return events + [Failed(request, error) for task, error in failures.items() for request in task.requests]


def _questions(scheduled: ScheduledSequence, failures: dict[Task, RequestError]) -> list[SamplingRow]:
    """A task that cannot ask, as when its grammar gives up, fails alone. Its rows are in the batch all the same."""
    task: Task = scheduled.sequence.task
    try:
        return task.questions(scheduled)
    except Exception as error:
        failures[task] = as_request_error(error)
        return [GREEDY] * scheduled.sampled


def _picks(outcomes: list[SamplingResult]) -> Iterator[SampledToken]:
    """Lazily, so that the row of a wrong guess cannot fail its request."""
    for outcome in outcomes:
        if isinstance(outcome, RequestError):
            raise outcome
        yield outcome
