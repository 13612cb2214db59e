"""The engine's step: schedule some tokens, run the model on them, and record what was sampled."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TypeAlias

from utilities.engine.beam_search import BeamSearch
from utilities.engine.capacity import Capacity
from utilities.engine.draft_model import DraftModel
from utilities.engine.generation import GenerationTask
from utilities.engine.kv_cache import PagePool
from utilities.engine.runners.interface import Runner
from utilities.engine.sampling.types import GREEDY, SampledToken, SamplingResult, SamplingRow
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Task
from utilities.errors import RequestError, as_request_error, as_step_error
from utilities.text.tokenizer import Vocabulary
from utilities.types import Beams, Event, Failed, Request

Failures: TypeAlias = dict[Task, RequestError]


class Engine:
    """Turns requests into events, one step at a time. Only one thread may use it at once.

    Every request ends with exactly one final event, unless the caller removes it first.
    """

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        capacity: Capacity,
        timeout: float,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.runner = runner
        self.draft_model = draft_model
        self.capacity = capacity
        self.scheduler = Scheduler(
            PagePool(capacity.pages, max_kept=capacity.kept_pages),
            max_sequences=capacity.sequences,
            prefill_budget=capacity.prefill_tokens,
            max_draft_tokens=capacity.draft_tokens,
            window=capacity.window,
            long_rope_after=capacity.long_rope_after,
        )
        self._vocabulary = vocabulary
        self._timeout = timeout
        self._tasks: dict[Request, Task] = {}
        self._arrival_times: dict[Request, float] = {}  # oldest first
        self._beam_searches: dict[Beams, BeamSearch] = {}

    @property
    def idle(self) -> bool:
        return not self._tasks

    @property
    def requests(self) -> list[Request]:
        return list(self._tasks)

    def add(self, request: Request) -> None:
        """Queue a request.

        The kernels index memory with its tokens and positions, so they are checked here whatever the caller has done.
        """
        prompt = request.prompt
        fits = len(prompt) + request.stopping.max_new_tokens <= self.capacity.context
        if not prompt or not fits or min(prompt) < 0 or max(prompt) >= self._vocabulary.size:
            raise RequestError("The prompt is empty, too long, or has tokens that the model lacks")
        self._tasks[request] = self._start_task(request)
        self._arrival_times[request] = time.monotonic()

    def remove(self, request: Request) -> None:
        """Drop a request, if it is still here. Its task ends when it has no requests left."""
        task = self._tasks.pop(request, None)
        if task is None:
            return
        del self._arrival_times[request]
        task.requests.remove(request)
        if task.requests:
            return
        for sequence in task.sequences:
            self.scheduler.remove(sequence)
        if request.beams:
            del self._beam_searches[request.beams]
        self._release_sequences()

    def step(self) -> list[Event]:
        """Fail the requests that have timed out or, if there are none, run the model once. Return the events."""
        events = self._timeout_events() or self._run_model()
        for event in events:
            if isinstance(event, Failed) or event.finish_reason:
                self.remove(event.request)
        return events

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache, as is needed after a step has failed.

        Pages enter the cache when they are scheduled, so a failed step may leave some there that were never written.
        """
        self.scheduler.pool.reset_prefix_cache()

    def _start_task(self, request: Request) -> Task:
        """Return a new task for the request, or the beam search that it shares with earlier requests."""
        beams = request.beams
        if beams is None:
            return GenerationTask(request, self._vocabulary, self.scheduler, self.draft_model)
        if beams in self._beam_searches:
            self._beam_searches[beams].requests.append(request)
        else:
            self._beam_searches[beams] = BeamSearch(request, beams, self._vocabulary, self.scheduler)
        return self._beam_searches[beams]

    def _timeout_events(self) -> list[Event]:
        """Return a failure for each request that is past its deadline.

        DJL never says that a client has left, so the deadline is what frees the slot of an abandoned request.
        """
        cutoff = time.monotonic() - self._timeout
        events: list[Event] = []
        for request, arrival_time in self._arrival_times.items():
            if arrival_time >= cutoff:
                break
            error = RequestError(f"Not finished within option.request_timeout, {self._timeout:g} s", 504)
            events.append(Failed(request, error))
        return events

    def _run_model(self) -> list[Event]:
        """Schedule, run and record one step.

        An error in a task's own code fails that task alone. An error in the runner fails every task in the step.
        """
        step = self.scheduler.schedule()
        self._release_sequences()
        if not step:
            return []

        failures: Failures = {}
        sampled = [scheduled for scheduled in step if scheduled.logit_rows]
        rows = _sampling_rows(sampled, failures)
        try:
            handle = self.runner.launch(step, rows)
            results = self.runner.collect(handle)
        except Exception as error:
            self.reset_prefix_cache()
            failure = as_step_error(error)
            return _failure_events({scheduled.sequence.task: failure for scheduled in step})

        events = _record(sampled, results, failures)
        return events + _failure_events(failures)

    def _release_sequences(self) -> None:
        for sequence in self.scheduler.take_released():
            self.runner.release(sequence)
            if sequence.proposer:
                sequence.proposer.release()


def _sampling_rows(sampled: list[ScheduledSequence], failures: Failures) -> list[SamplingRow]:
    """Ask the tasks how to sample their rows.

    A task that raises, as when its grammar hits a limit, is added to `failures`. Its rows are scheduled already, so
    they are sampled greedily and then ignored.
    """
    rows: list[SamplingRow] = []
    for scheduled in sampled:
        task = scheduled.sequence.task
        try:
            rows += task.sampling_rows(scheduled)
        except Exception as error:
            failures[task] = as_request_error(error)
            rows += [GREEDY] * scheduled.logit_rows
    return rows


def _record(sampled: list[ScheduledSequence], results: list[SamplingResult], failures: Failures) -> list[Event]:
    """Give the tasks their sampled tokens, and return their events. A task that raises is added to `failures`."""
    events: list[Event] = []
    end = 0
    for scheduled in sampled:
        start, end = end, end + scheduled.logit_rows
        task = scheduled.sequence.task
        if task in failures:
            continue
        try:
            events += task.record(scheduled, _tokens_or_raise(results[start:end]))
        except Exception as error:
            failures[task] = as_request_error(error)
    return events


def _tokens_or_raise(results: list[SamplingResult]) -> Iterator[SampledToken]:
    """Yield the sampled tokens, and raise a row's error only when that row is reached.

    A task stops reading at a rejected draft token, so the rows after it cannot fail the request.
    """
    for result in results:
        if isinstance(result, RequestError):
            raise result
        yield result


def _failure_events(failures: Failures) -> list[Event]:
    return [Failed(request, error) for task, error in failures.items() for request in task.requests]
