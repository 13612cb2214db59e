"""One rank of a tensor-parallel model. Rank 0 broadcasts each batch, and every rank runs it on its shard."""

from __future__ import annotations

import gc
import itertools
import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from utilities.checkpoint.reader import Checkpoint
from utilities.distributed.group import Group
from utilities.engine.capacity import Capacity
from utilities.engine.loading import load_decoder, open_weights
from utilities.engine.runners.decoder import DecoderRunner
from utilities.errors import LoadError, RequestError
from utilities.kernels.batch import Adapter, Batch
from utilities.kernels.interface import Backend, Norm
from utilities.lora.peft import Delta
from utilities.lora.serving import fuse_deltas, shard_deltas
from utilities.model.parameters import weight_bytes
from utilities.model.sharding import Shard, ShardedWeights, split_range
from utilities.model.spec import DecoderSpec
from utilities.quantization import find_weight_format
from utilities.settings import Settings

logger = logging.getLogger(__name__)


class Rank:
    def __init__(self, group: Group, settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> None:
        self._group, self.shard = group, Shard(spec, group.place.rank, group.place.size)
        self.is_leader, self.sharing_the_machine = group.place.rank == 0, group.place.local_size
        self.vocab_size = spec.vocab_size
        self._weight_format = find_weight_format(settings.quantize)
        weights = ShardedWeights(open_weights(settings, checkpoint, spec), self.shard)
        self.loaded = load_decoder(settings, self.shard.spec, weights, peers=self)
        assert isinstance(self.loaded.runner, DecoderRunner)
        self.runner, self._step = self.loaded.runner, self.loaded.runner.forward

    def agree(self, backend: Backend, capacity: Capacity) -> Capacity:
        """Rank 0's page numbers must exist everywhere, and graphs must be captured in step."""
        self._backend = backend
        types = (type(backend), backend.dtype, self._weight_format, backend.device.type)
        plan = (*types, capacity.prefill_tokens, capacity.sequences)
        reports = self._group.share(
            "load", (plan, capacity, weight_bytes(self.shard.spec, backend.dtype, self._weight_format))
        )
        plans, capacities, self.weight_bytes = zip(*reports, strict=True)
        if len(set(plans)) > 1:
            raise LoadError("The ranks differ in their back end, dtype or batch limits. Give them the same options")
        return replace(
            capacity, context=min(each.context for each in capacities), pages=min(each.pages for each in capacities)
        )

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self._group.sum(tensor)

    def norm_across_ranks(self, norm: Norm, of_keys: bool, x: Tensor) -> Tensor:
        """A norm over a row of queries or keys whose other columns are on other ranks."""
        values, width = x.float(), self.shard.whole.qkv_widths[of_keys]
        moments = torch.stack([values.sum(-1), values.square().sum(-1)]) / (self.shard.kv_copies if of_keys else 1)
        mean, mean_square = self.all_reduce(moments)[..., None] / width
        if norm.subtract_mean:
            values, mean_square = values - mean, (mean_square - mean.square()).clamp(min=0)
        values = values * torch.rsqrt(mean_square + norm.eps) * norm.weight
        return (values if norm.bias is None else values + norm.bias).to(x.dtype)

    def load_adapter(self, deltas: dict[str, Delta]) -> Adapter:
        return self._backend.load_adapter(fuse_deltas(shard_deltas(deltas, self.shard), self.shard.spec))

    def drop_graphs(self) -> None:
        """NCCL cannot shut down while a CUDA graph that captured it is alive."""
        del self._step
        gc.collect()

    def step(self, batch: Batch) -> Tensor:
        """Only rank 0 gets the whole logits."""
        ours, whole, ranks = self.shard.vocabulary, self.shard.whole.vocab_size, self.shard.ranks
        inside = (ours.start <= batch.token_ids) & (batch.token_ids < ours.stop)
        token_ids = np.where(inside, batch.token_ids - ours.start, len(ours)).astype(np.int32)
        logits = self._step(replace(batch, token_ids=token_ids))
        if not len(logits):
            return logits
        parts = self._group.gather(functional.pad(logits, (0, whole // ranks + 2 - logits.shape[1])).contiguous())
        columns = [part[:, : len(split_range(whole, rank, ranks))] for rank, part in enumerate(parts)]
        return torch.cat(columns, dim=1) if parts else logits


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

    def step(self, batch: Batch) -> Tensor:
        if self.failure.done():
            raise self.failure.result()
        new = {run.adapter.number: run.adapter.unsent for run in batch.adapter_runs if run.adapter.unsent}
        for run in batch.adapter_runs:
            run.adapter.unsent = None
        dropped = [self._dropped.get() for _ in range(self._dropped.qsize())]
        try:
            numbered = _with_adapters(batch, lambda adapter: adapter.number)
            self._group.announce(Announcement(numbered, new, dropped))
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
