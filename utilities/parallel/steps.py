"""Rank 0 announces each batch, and the others follow it."""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue

from utilities.errors import RequestError
from utilities.kernels.interface import NO_CARGO, Adapter, Batch, StepOutput
from utilities.model.peft import Delta
from utilities.parallel.group import Group
from utilities.parallel.rank import Rank

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Announcement:
    batch: Batch  # with adapters by their numbers
    new_adapters: dict[int, dict[str, Delta]]
    dropped_adapters: list[int]


@dataclass
class _SharedAdapter:
    number: int
    ours: Adapter
    unsent: dict[str, Delta] | None  # it travels with the first step that uses it, so the others need no files


class Leader:
    def __init__(self, group: Group, rank: Rank, whose_fault: Callable[[], str]) -> None:
        self.failure: Future[RequestError] = Future()
        self._group, self._rank, self._whose_fault = group, rank, whose_fault
        self._numbers, self._dropped = itertools.count(), SimpleQueue[int]()
        self._failing = itertools.count()
        group.lost.add_done_callback(lambda _: self._fail())

    def share_adapter(self, deltas: dict[str, Delta]) -> _SharedAdapter:
        adapter = _SharedAdapter(next(self._numbers), self._rank.load_adapter(deltas), deltas)
        weakref.finalize(adapter, self._dropped.put, adapter.number)
        return adapter

    def step(self, batch: Batch) -> StepOutput:
        if self.failure.done():
            raise self.failure.result()
        new = {run.adapter.number: run.adapter.unsent for run in batch.adapter_runs if run.adapter.unsent}
        for run in batch.adapter_runs:
            run.adapter.unsent = None
        dropped = [self._dropped.get() for _ in range(self._dropped.qsize())]
        try:
            numbered = _with_adapters(batch, lambda adapter: adapter.number)
            self._group.announce(Announcement(replace(numbered, cargo=NO_CARGO), new, dropped))
            return self._rank.step(_with_adapters(batch, lambda adapter: adapter.ours))
        except Exception as error:  # the ranks are now out of step, whatever it was
            logger.error("A step failed: %s: %s", type(error).__name__, str(error).partition("\n")[0])
            self._fail()
            raise self.failure.result() from None

    def close(self) -> None:
        if not self.failure.done():
            self._group.announce(None)
            self._group.close()
            self._rank.drop_graphs()

    def _fail(self) -> None:
        if next(self._failing) == 0:  # the step and the heartbeat may both notice
            self.failure.set_result(RequestError(f"{self._whose_fault()}, so the model must be loaded again", 503))


def follow(group: Group, rank: Rank) -> None:
    """Until rank 0 says that it is done."""
    adapters: dict[int, Adapter] = {}
    while announcement := group.listen():
        adapters |= {number: rank.load_adapter(deltas) for number, deltas in announcement.new_adapters.items()}
        for number in announcement.dropped_adapters:
            adapters.pop(number, None)
        rank.step(_with_adapters(announcement.batch, adapters.__getitem__))
    group.close()


def _with_adapters(batch: Batch, convert: Callable[[Adapter], Adapter]) -> Batch:
    return replace(batch, adapter_runs=[run._replace(adapter=convert(run.adapter)) for run in batch.adapter_runs])
