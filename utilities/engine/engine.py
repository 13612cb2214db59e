"""The engine's step: schedule some tokens, run the model on them, and record what was sampled.

With `Capacity.overlaps`, a step's forward pass is launched before the last step's tokens are read, and takes them on
the device. The last step is recorded while it runs. Only then is its own sampling launched, so that penalties, grammars
and random draws see exactly what they would without overlap:

    device:   forward 1   sample 1   forward 2              sample 2   forward 3
    host:     launch 2               record 1, sample 2, launch 3      record 2 ...
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple, TypeAlias

from utilities.engine.beam_search import BeamSearch
from utilities.engine.capacity import Capacity
from utilities.engine.draft_model import DraftModel
from utilities.engine.generation import GenerationTask
from utilities.engine.images import ImageCache
from utilities.engine.pooling import PoolingTask, TableSizes
from utilities.engine.runners.interface import Results, Runner
from utilities.engine.sampling.types import GREEDY, SamplingRow
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Sequence, Task
from utilities.errors import RequestError, as_fatal_error, as_request_error, as_step_error, timeout_error
from utilities.text.tokenizer import Vocabulary
from utilities.types import Beams, EngineEvent, Failed, Generated, PoolingRequest, Request

Failures: TypeAlias = dict[Task, RequestError]


class RunningStep(NamedTuple):
    """A step that has been launched, with its sampling, and is not recorded yet."""

    scheduled: list[ScheduledSequence]
    sampler: Results


class Engine:
    """Turns requests into events, one step at a time. Only one thread may use it at once.

    Every request ends with exactly one final event, unless the caller removes it first.
    """

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary | TableSizes,  # a model that pools writes no text, so it needs only the sizes
        capacity: Capacity,
        timeout: float,
        draft_model: DraftModel | None = None,
        images: ImageCache | None = None,
    ) -> None:
        self.fatal_error: RequestError | None = None  # set once the model fails even a trivial step
        self.runner = runner
        self.draft_model = draft_model
        self.images = images
        self.capacity = capacity
        self.scheduler = Scheduler(
            capacity.new_kv_cache(), capacity.sequences, capacity.prefill_tokens, capacity.draft_tokens, images
        )
        self._vocabulary = vocabulary
        self._timeout = timeout
        self._tasks: dict[Request, Task] = {}
        self._earliest_arrival = math.inf  # no request that is here arrived before it
        self._beam_searches: dict[Beams, BeamSearch] = {}
        self._running_step: RunningStep | None = None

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
        if isinstance(self._vocabulary, TableSizes):
            assert isinstance(request, PoolingRequest)
            self._tasks[request] = PoolingTask(request, self._vocabulary, self.scheduler, self.capacity)
        else:
            self._tasks[request] = self._start_generating(request, self._vocabulary)
        self._earliest_arrival = min(self._earliest_arrival, request.group.arrival_time)

    def remove(self, request: Request) -> None:
        """Drop a request, if it is still here. Its task ends when it has no requests left."""
        task = self._tasks.pop(request, None)
        if task is None:
            return
        task.requests.remove(request)
        if task.requests:
            return
        for sequence in task.sequences:
            self.scheduler.remove(sequence)
            if sequence.image_rows:
                sequence.image_rows.release()
        if request.beams:
            del self._beam_searches[request.beams]
        self._release_sequences()
        if self.idle:
            self._running_step = None

    def step(self) -> list[EngineEvent]:
        """Run the model once, unless some requests have timed out or their images have failed. Return the events.

        With overlap, they are those of the step before.
        """
        if events := self._timeout_events() or self._image_failure_events():
            return self._remove_finished(events)
        events = self._take_beam_events()
        previous, self._running_step = self._running_step, None
        pending = self._mark_pending_tokens(previous.scheduled) if previous else []
        must_wait = previous is not None and (pending is None or not self.scheduler.can_schedule_ahead())
        step = [] if must_wait else self.scheduler.schedule()
        self._release_sequences()
        if self.images and not (step or previous):
            self.images.wait()
        try:
            logits = self.runner.launch(step, previous.sampler if previous else None) if step else None
        except Exception as error:
            return events + self._fail_steps(error, step + (previous.scheduled if previous else []))
        finally:
            for sequence in pending or ():
                sequence.pending_row = None

        try:
            if previous:
                events += self._record(previous)
            if logits is not None:
                rows, failures = _sampling_rows(step)
                events += self._remove_finished(_failure_events(failures))
                self._running_step = RunningStep(step, self.runner.sample(logits, rows))
            if self._running_step and (self.idle or not self.capacity.overlaps):
                last, self._running_step = self._running_step, None
                events += self._record(last)
        except Exception as error:
            events += self._fail_steps(error, step + (previous.scheduled if previous else []))
        return events

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache, as is needed after a step has failed.

        Pages enter the cache when they are scheduled, so a failed step may leave some there that were never written.
        """
        self.scheduler.pool.reset_prefix_cache()

    def _start_generating(self, request: Request, vocabulary: Vocabulary) -> Task:
        """Return a new task for the request, or the beam search that it shares with earlier requests."""
        prompt, beams = request.prompt, request.beams
        fits = len(prompt) + request.stopping.max_new_tokens <= self.capacity.context
        if not prompt or not fits or min(prompt) < 0 or max(prompt) >= vocabulary.size:
            raise RequestError("The prompt is empty, too long, or has tokens that the model lacks")
        if request.images:
            if self.images is None:
                raise RequestError("This model takes no images")
            self.images.check(request, self.scheduler.kv_cache.longest_chunk)
        if beams is None:
            return GenerationTask(request, vocabulary, self.scheduler, self.draft_model)
        if beams in self._beam_searches:
            self._beam_searches[beams].requests.append(request)
        else:
            self._beam_searches[beams] = BeamSearch(request, beams, vocabulary, self.scheduler)
        return self._beam_searches[beams]

    def _timeout_events(self) -> list[EngineEvent]:
        """Return a failure for each request that is past its deadline.

        DJL never says that a client has left, so the deadline is what frees the slot of an abandoned request.
        """
        cutoff = time.monotonic() - self._timeout
        if self._earliest_arrival >= cutoff:
            return []
        self._earliest_arrival = min((request.group.arrival_time for request in self._tasks), default=math.inf)
        error = timeout_error(self._timeout)
        return [Failed(request, error) for request in self._tasks if request.group.arrival_time < cutoff]

    def _image_failure_events(self) -> list[EngineEvent]:
        """Return a failure for each request that has an image which could not be encoded."""
        if not (self.images and self.images.has_failures):
            return []
        sequences = (sequence for task in self._tasks.values() for sequence in task.sequences)
        errors = {sequence.task: sequence.image_rows.error for sequence in sequences if sequence.image_rows}
        return _failure_events({task: error for task, error in errors.items() if error})

    def _take_beam_events(self) -> list[EngineEvent]:
        """Return more events of the beam searches that finished in earlier steps."""
        events: list[EngineEvent] = []
        for search in self._beam_searches.values():
            try:
                events += search.take_events()
            except Exception as error:
                events += _failure_events({search: as_request_error(error)})
        return self._remove_finished(events)

    def _mark_pending_tokens(self, step: list[ScheduledSequence]) -> list[Sequence] | None:
        """Give each sequence that goes on the token that this step is sampling for it, and return those sequences.

        Return None if the next step depends on more: on which draft tokens were right, or on a prompt's scores.
        """
        if any(scheduled.draft_tokens or scheduled.sequence.prompt_logprobs_left for scheduled in step):
            return None
        pending = []
        sampled = [scheduled.sequence for scheduled in step if scheduled.logit_rows]
        for row, sequence in enumerate(sampled):
            if len(sequence.tokens) + 1 < sequence.task.max_length:
                sequence.pending_row = row
                pending.append(sequence)
        return pending

    def _record(self, step: RunningStep) -> list[EngineEvent]:
        """Wait for a step's tokens, give them to the tasks, and return their events.

        An error in a task's own code fails that task alone. A task that has ended since the launch is skipped.
        """
        results = step.sampler.collect()
        events: list[EngineEvent] = []
        failures: Failures = {}
        end = 0
        for scheduled in step.scheduled:
            start, end = end, end + scheduled.logit_rows
            task = scheduled.sequence.task
            if start == end or not task.requests or task in failures:
                continue
            try:
                events += task.record(scheduled, results[start:end])
            except Exception as error:
                failures[task] = as_request_error(error)
        return self._remove_finished(events + _failure_events(failures))

    def _remove_finished(self, events: list[EngineEvent]) -> list[EngineEvent]:
        for event in events:
            if not isinstance(event, Generated) or event.finish_reason:
                self.remove(event.request)
        return events

    def _fail_steps(self, error: Exception, scheduled: list[ScheduledSequence]) -> list[EngineEvent]:
        """Fail every task in the steps that the runner's error has cut short, and see whether the model still runs."""
        failures = dict.fromkeys((each.sequence.task for each in scheduled), as_step_error(error))
        events = self._remove_finished(_failure_events(failures))
        self.reset_prefix_cache()  # only now, since a sequence leaves its snapshots there as it goes
        try:
            self._run_trial_step(scheduled[0].sequence.task)
        except Exception as trial_error:
            self.fatal_error = as_fatal_error(trial_error)
        return events

    def _run_trial_step(self, task: Task) -> None:
        """Run the model on one token. After some faults, such as an illegal access, a GPU fails every later step."""
        sequence = Sequence([0], task, source=(0,))
        if self.scheduler.kv_cache.count_spare_pages([sequence]) < 0:
            return
        self.scheduler.kv_cache.advance(sequence, 1)
        try:
            logits = self.runner.launch([ScheduledSequence(sequence, 0, 1, logit_rows=1)], None)
            self.runner.sample(logits, [GREEDY]).collect()
        finally:
            self.scheduler.kv_cache.free(sequence)
            self.runner.release(sequence)

    def _release_sequences(self) -> None:
        for sequence in self.scheduler.take_released():
            self.runner.release(sequence)
            if sequence.proposer:
                sequence.proposer.release()


def _sampling_rows(step: list[ScheduledSequence]) -> tuple[list[SamplingRow], Failures]:
    """Ask the tasks how to sample their rows, and return the rows with the tasks that raised.

    A task may raise when its grammar hits a limit. Its rows, and those of one that has ended since the launch, are
    sampled greedily and then ignored.
    """
    rows: list[SamplingRow] = []
    failures: Failures = {}
    for scheduled in step:
        task = scheduled.sequence.task
        try:
            is_wanted = scheduled.logit_rows and task.requests
            rows += task.sampling_rows(scheduled) if is_wanted else [GREEDY] * scheduled.logit_rows
        except Exception as error:
            failures[task] = as_request_error(error)
            rows += [GREEDY] * scheduled.logit_rows
    return rows, failures


def _failure_events(failures: Failures) -> list[EngineEvent]:
    return [Failed(request, error) for task, error in failures.items() for request in task.requests]
