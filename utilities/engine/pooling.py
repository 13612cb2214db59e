"""The task of a model that embeds or scores texts: it has each text computed once, and samples nothing."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple, TypeAlias

import numpy as np

from utilities.engine.capacity import Capacity
from utilities.engine.sampling.types import SamplingRow
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.errors import RequestError
from utilities.types import Pooled, PoolingRequest, Request, Text, Vectors

PoolingResult: TypeAlias = "Vectors | RequestError"  # of one text. A returned error fails only its own request


class TableSizes(NamedTuple):
    """How many rows there are in the tables that a text is looked up in."""

    tokens: int
    token_types: int  # 0 if the model takes none


class PoolingTask:
    """Serves all the texts of one request, each as a sequence.

    It gives the scheduler only a step's worth at a time. So a large request holds up a small one for one step, and the
    scheduler's queue stays short.
    """

    max_length = 0  # no sequence goes on

    def __init__(self, request: PoolingRequest, sizes: TableSizes, scheduler: Scheduler, capacity: Capacity) -> None:
        if not all(_fits(text, sizes, capacity.context) for text in request.texts):
            raise RequestError("A text is empty, too long, or has tokens or token types that the model lacks")
        self.requests: list[Request] = [request]
        self.unstarted = deque(enumerate(request.texts))
        self._request = request
        self._scheduler = scheduler
        self._capacity = capacity
        self._started: dict[Sequence, int] = {}  # each with the index of its text
        self._started_tokens = 0
        self._vectors: dict[int, Vectors] = {}
        self._start_more()

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._started)

    def sampling_rows(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        return []

    def record(self, scheduled: ScheduledSequence, results: list[PoolingResult]) -> list[Pooled]:
        """Take the vector of a text that has ended. After the last, return the request's one event."""
        sequence, (vector,) = scheduled.sequence, results
        if isinstance(vector, RequestError):
            raise vector
        self._vectors[self._started.pop(sequence)] = vector
        self._started_tokens -= len(sequence.tokens)
        self._scheduler.remove(sequence)
        self._start_more()
        if self._started:
            return []
        return [Pooled(self._request, np.stack([self._vectors[index] for index in range(len(self._vectors))]))]

    def _start_more(self) -> None:
        capacity = self._capacity
        while (
            self.unstarted
            and self._started_tokens < capacity.prefill_tokens
            and len(self._started) < capacity.sequences
        ):
            index, text = self.unstarted.popleft()
            sequence = Sequence(
                text.token_ids,
                self,
                group=self._request.group,
                number=len(self._started),
                spans=[range(len(text.token_ids))] if capacity.longest_span else (),
                token_types=text.type_ids,
                unpooled=text.unpooled,
            )
            self._started[sequence] = index
            self._started_tokens += len(sequence.tokens)
            self._scheduler.add(sequence)


def count_waiting_texts(scheduler: Scheduler) -> int:
    """Count the texts that are not in the batch. Any thread may call it."""
    tasks = {sequence.task for sequence in scheduler.waiting + scheduler.running}
    return len(scheduler.waiting) + sum(len(task.unstarted) for task in tasks if isinstance(task, PoolingTask))


def _fits(text: Text, sizes: TableSizes, context: int) -> bool:
    """Whether the kernels, which index memory with a text's tokens, types and positions, can take this one."""
    if not 0 < len(text.token_ids) <= context or min(text.token_ids) < 0 or max(text.token_ids) >= sizes.tokens:
        return False
    return not text.type_ids or 0 <= min(text.type_ids) <= max(text.type_ids) < sizes.token_types
