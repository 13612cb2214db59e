"""Keep the ranks in step. The leader, rank 0, has the engine and broadcasts each batch. The followers only run them."""

from __future__ import annotations

import itertools
import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue

from torch import Tensor

from utilities.distributed.rank import Rank
from utilities.errors import RequestError
from utilities.kernels.batch import Adapter, Batch
from utilities.lora.peft import LoraDelta

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepMessage:
    """What the leader broadcasts for each step. It broadcasts None to shut the followers down."""

    batch: Batch  # with each adapter replaced by its id
    new_adapters: dict[int, dict[str, LoraDelta]]  # they travel with their first step, so the followers need no files
    dropped_adapters: list[int]


@dataclass
class _LeaderAdapter:
    """A LoRA adapter as the leader's engine holds it."""

    id: int
    shard: Adapter  # rank 0's own part, on its device
    unsent_deltas: dict[str, LoraDelta] | None  # the whole adapter, until the followers have it


class Leader:
    """Makes the group look like a single device: `forward` and `load_adapter` act on every rank."""

    def __init__(self, rank: Rank, describe_failure: Callable[[], str]) -> None:
        """`describe_failure` says which rank has failed and how, once one has."""
        self.failure: Future[RequestError] = Future()  # done once the group can never run another step
        self._rank = rank
        self._group = rank.group
        self._describe_failure = describe_failure
        self._adapter_ids = itertools.count()
        self._dropped_adapter_ids: SimpleQueue[int] = SimpleQueue()  # filled by finalizers, on any thread
        self._failure_lock = threading.Lock()
        self._group.lost.add_done_callback(lambda _: self._fail())

    def load_adapter(self, deltas: dict[str, LoraDelta]) -> _LeaderAdapter:
        """Load rank 0's shard of an adapter. The followers load theirs at its first step, and drop them when we do."""
        adapter = _LeaderAdapter(next(self._adapter_ids), self._rank.load_adapter(deltas), unsent_deltas=deltas)
        weakref.finalize(adapter, self._dropped_adapter_ids.put, adapter.id)
        return adapter

    def forward(self, batch: Batch) -> Tensor:
        """Run a batch on every rank, and return its logits. Any error is final, as it leaves the ranks out of step."""
        if self.failure.done():
            raise self.failure.result()
        try:
            self._group.broadcast_object(self._step_message(batch))
            return self._rank.forward(_map_adapters(batch, lambda adapter: adapter.shard))
        except Exception as error:
            logger.error("A step failed: %s: %s", type(error).__name__, str(error).partition("\n")[0])
            self._fail()
            raise self.failure.result() from None

    def close(self) -> None:
        """Shut the followers down, unless the group has failed already."""
        if self.failure.done():
            self._group.wait_for_failed_heartbeat()
            return
        self._group.broadcast_object(None)
        self._group.close()
        self._rank.free_graphs()

    def _step_message(self, batch: Batch) -> StepMessage:
        new_adapters = {}
        for run in batch.adapter_runs:
            adapter: _LeaderAdapter = run.adapter
            if adapter.unsent_deltas is not None:
                new_adapters[adapter.id] = adapter.unsent_deltas
                adapter.unsent_deltas = None
        dropped_ids = [self._dropped_adapter_ids.get() for _ in range(self._dropped_adapter_ids.qsize())]
        given = [run._replace(values=run.values.clone()) for run in batch.given]  # a view is pickled with all it is of
        batch = replace(_map_adapters(batch, lambda adapter: adapter.id), given=given)
        return StepMessage(batch, new_adapters, dropped_ids)

    def _fail(self) -> None:
        """Set `failure`, once. A step and the heartbeat may both notice it, so the first keeps the lock for good."""
        if self._failure_lock.acquire(blocking=False):
            self.failure.set_result(RequestError(f"{self._describe_failure()}, so the model must be loaded again", 503))


def follow(rank: Rank) -> None:
    """Run every batch that the leader broadcasts, until it shuts down."""
    adapters: dict[int, Adapter] = {}
    while (message := rank.group.receive_object()) is not None:
        for adapter_id, deltas in message.new_adapters.items():
            adapters[adapter_id] = rank.load_adapter(deltas)
        for adapter_id in message.dropped_adapters:
            adapters.pop(adapter_id, None)  # one that no step used was never sent
        rank.forward(_map_adapters(message.batch, lambda adapter_id: adapters[adapter_id]))
    rank.group.close()


def _map_adapters(batch: Batch, convert: Callable[[Adapter], Adapter]) -> Batch:
    return replace(batch, adapter_runs=[run._replace(adapter=convert(run.adapter)) for run in batch.adapter_runs])
