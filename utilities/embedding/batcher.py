"""Run the texts of concurrent requests through the model in shared batches, on a thread of its own."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from utilities.embedding.model import EmbeddingModel
from utilities.embedding.tokenizing import Tokenized
from utilities.errors import RequestError, as_fatal_error, as_step_error, log_failure, timeout_error

Vectors: TypeAlias = NDArray[np.float32]  # [texts, dimensions]

JOIN_SECONDS = 30
PASS_COST_IN_TOKENS = 48  # the fixed cost of a forward pass, which is weighed against that of padding


class Job:
    """One request's texts. `on_done` gets their vectors or an error, once, unless the job is cancelled first."""

    def __init__(
        self, texts: Sequence[Tokenized], on_done: Callable[[Vectors | RequestError], None], arrival_time: float
    ) -> None:
        self.texts = texts
        self.on_done = on_done
        self.arrival_time = arrival_time
        # Longest first, so that its texts that share a batch are of about the same length.
        self.unstarted = deque(sorted(range(len(texts)), key=lambda index: -len(texts[index].token_ids)))
        self.vectors: dict[int, Vectors] = {}


class Row(NamedTuple):
    job: Job
    number: int  # of the text in its job

    @property
    def text(self) -> Tokenized:
        return self.job.texts[self.number]

    @property
    def length(self) -> int:
        return len(self.text.token_ids)


class Batcher:
    """Takes texts from the open jobs in turn, so that a large request does not hold up small ones.

    It never waits for a batch to fill. Requests gather by themselves while the last batch runs.
    """

    def __init__(self, model: EmbeddingModel, batch_tokens: int, max_jobs: int, timeout: float) -> None:
        self.failure: Future[RequestError] = Future()  # done once the model can never run another batch
        self._model = model
        self._deliveries = ThreadPoolExecutor(32, "delivery")  # so that a small reply waits for no large one
        self._batch_tokens = batch_tokens
        self._max_jobs = max_jobs
        self._timeout = timeout
        self._jobs: dict[Job, None] = {}  # the open ones, in the order of their turns
        self._changed = threading.Condition()  # guards the jobs
        self._refusal: RequestError | None = None  # once set, every new job gets this error
        self.running_texts = 0
        self._thread = threading.Thread(target=self._run_batches, name="embedding", daemon=True)
        self._thread.start()

    @property
    def waiting_texts(self) -> int:
        return sum(len(job.unstarted) for job in list(self._jobs))

    def check_room(self) -> None:
        """Raise if a job would be refused. Callers use it to refuse before they spend any work."""
        if self._refusal:
            raise RequestError(str(self._refusal), self._refusal.status)
        if len(self._jobs) >= self._max_jobs:
            limit = f"{self._max_jobs} (option.max_rolling_batch_size plus option.max_queued_requests)"
            raise RequestError(f"The server has {len(self._jobs)} requests, and its limit is {limit}", 429)

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room()
            self._jobs[job] = None
            self._changed.notify()

    def cancel(self, job: Job) -> bool:
        """Drop a job, and return whether it was still open."""
        with self._changed:
            was_open = job in self._jobs
            self._jobs.pop(job, None)
            return was_open

    def fail_all(self, error: RequestError) -> None:
        """Fail every open job with this error, refuse all later ones, and let the thread end."""
        with self._changed:
            self._refusal = error
            self._changed.notify()
        for job in list(self._jobs):
            self._finish(job, error)

    def stop(self) -> None:
        """End the thread. It waits for the current batch, since Python must not free the weights under it."""
        self.fail_all(RequestError("The server is shutting down", 503))
        if threading.current_thread() is not self._thread:  # a finalizer may run on any thread
            self._thread.join(JOIN_SECONDS)

    def _run_batches(self) -> None:
        while True:
            self._fail_late_jobs()
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._refusal)
                if self._refusal:
                    return
                rows = self._take_rows()
            self.running_texts = len(rows)
            for batch in _group_by_length(rows):
                self._run_batch(batch)
            self.running_texts = 0

    def _fail_late_jobs(self) -> None:
        cutoff = time.monotonic() - self._timeout
        for job in [job for job in list(self._jobs) if job.arrival_time < cutoff]:
            self._finish(job, timeout_error(self._timeout))

    def _take_rows(self) -> list[Row]:
        """Take one text from each job in turn, until there are enough tokens. A job that has had its turn goes last."""
        rows: list[Row] = []
        tokens = 0
        turns = deque(self._jobs)
        while turns and tokens < self._batch_tokens:
            job = turns.popleft()
            rows.append(Row(job, job.unstarted.popleft()))
            tokens += rows[-1].length
            self._jobs[job] = self._jobs.pop(job)
            if job.unstarted:
                turns.append(job)
        return rows

    def _run_batch(self, rows: Sequence[Row]) -> None:
        try:
            vectors = self._model.run([row.text for row in rows])
        except Exception as error:
            if len(rows) == 1:
                self._finish(rows[0].job, as_step_error(error))
                self._check_model()
            else:  # so that a text that the model cannot take fails only its own request
                for row in rows:
                    self._run_batch([row])
            return
        for (job, number), vector in zip(rows, vectors, strict=True):
            job.vectors[number] = vector
            if len(job.vectors) == len(job.texts):
                self._finish(job, np.stack([job.vectors[index] for index in range(len(job.texts))]))

    def _check_model(self) -> None:
        """Give up if even a trivial batch fails, as every one does after some faults of a GPU."""
        try:
            self._model.run_trial()
        except Exception as error:
            if not self.failure.done():
                self.fail_all(as_fatal_error(error))
                self.failure.set_result(as_fatal_error(error))

    def _finish(self, job: Job, result: Vectors | RequestError) -> None:
        def deliver() -> None:
            try:
                job.on_done(result)
            except Exception as error:
                log_failure("A reply could not be delivered", error)

        if self.cancel(job):
            with suppress(RuntimeError):  # Python is exiting
                self._deliveries.submit(deliver)


def _group_by_length(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Yield the rows in groups that are each padded to their longest, starting a new one when that saves work."""
    group: list[Row] = []
    for row in sorted(rows, key=lambda row: row.length):
        if group and (row.length - group[-1].length) * len(group) > PASS_COST_IN_TOKENS:
            yield group
            group = []
        group.append(row)
    yield group
