"""One rank of a tensor-parallel model: its shard of the decoder, and how it agrees with the others."""

from __future__ import annotations

import gc
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from utilities.checkpoint.reader import Checkpoint
from utilities.distributed.group import RankGroup
from utilities.engine.capacity import Capacity, Footprint, Memory, largest_capacity, leave_room_for_tower, plan_capacity
from utilities.errors import LoadError
from utilities.kernels.batch import Adapter, Batch
from utilities.kernels.interface import Backend, Step
from utilities.loading.decoder import compile_decoder, load_onto_backend, measure_decoder, open_weights
from utilities.lora.peft import LoraDelta
from utilities.lora.serving import fuse_deltas, shard_deltas
from utilities.model.modules import Split
from utilities.model.sharding import Shard, ShardedWeights
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings


@dataclass
class Rank:
    """A loaded shard. Every rank must call `forward` with the same batches, in the same order."""

    group: RankGroup
    shard: Shard
    backend: Backend
    capacity: Capacity  # the same on every rank
    shard_forward: Step  # takes token ids, and returns logits, in the shard's own part of the vocabulary

    def forward(self, batch: Batch) -> Tensor:
        """Run one step. Only rank 0 gets the logits of the whole vocabulary."""
        vocabulary = self.shard.vocabulary
        is_local = (batch.token_ids >= vocabulary.start) & (batch.token_ids < vocabulary.stop)
        zero_row = len(vocabulary)  # the extra row of the shard's embedding, which stands for other ranks' tokens
        local_ids = np.where(is_local, batch.token_ids - vocabulary.start, zero_row).astype(np.int32)
        logits = self.shard_forward(replace(batch, token_ids=local_ids))
        if len(logits) == 0:
            return logits
        return self._gather_logits(logits)

    def load_adapter(self, deltas: dict[str, LoraDelta]) -> Adapter:
        """Load this rank's shard of a LoRA adapter."""
        return self.backend.load_adapter(fuse_deltas(shard_deltas(deltas, self.shard), self.shard.spec))

    def free_graphs(self) -> None:
        """Free the compiled forward pass. NCCL cannot shut down while a CUDA graph that captured it is alive."""
        del self.shard_forward
        gc.collect()

    def _gather_logits(self, logits: Tensor) -> Tensor:
        vocab_size, ranks = self.shard.whole.vocab_size, self.shard.ranks
        # A gather needs equal shapes. The widest shard has one token more than the narrowest, and the zero row.
        padded_width = vocab_size // ranks + 2
        parts = self.group.gather(functional.pad(logits, (0, padded_width - logits.shape[1])).contiguous())
        if self.shard.rank > 0:
            return logits
        widths = [len(Split(rank, ranks).of(vocab_size)) for rank in range(ranks)]
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def load_rank(group: RankGroup, settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> Rank:
    """Load this rank's shard, and wait until every rank has. If any of them fails, all raise the first one's error."""
    try:
        rank = _load_shard(group, settings, checkpoint, spec)
        group.all_gather_object("first step", None)
    except Exception as error:
        group.raise_if_load_failed()
        group.report_load_failure(str(error))
        raise
    return rank


def _load_shard(group: RankGroup, settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> Rank:
    shard = Shard(spec, group.info.rank, group.info.size)
    weights = ShardedWeights(open_weights(settings, checkpoint, spec), shard)
    backend, decoder = load_onto_backend(settings, shard.spec, weights, group)
    # Rank 0 samples from the whole vocabulary, so that is what the logits need room for.
    footprint = replace(Footprint.of(shard.spec, backend), vocab_size=spec.vocab_size)
    _check_same_setup(group, settings, backend, largest_capacity(settings, footprint))
    if footprint.state_pages:  # rank 0 allocates the states of all, and the ranks' shares of the heads may differ
        footprint = replace(footprint, state_pages=max(group.all_gather_object("state", footprint.state_pages)))
    footprint = measure_decoder(footprint, settings, decoder, backend)
    memory = leave_room_for_tower(settings, footprint, Memory.of(backend.device, group.info.local_size))
    own_capacity = plan_capacity(settings, footprint, memory)
    capacity = _agree_on_capacity(group, own_capacity)
    return Rank(group, shard, backend, capacity, compile_decoder(decoder, backend, capacity))


def _check_same_setup(group: RankGroup, settings: Settings, backend: Backend, largest: Capacity) -> None:
    """Wait until every rank has its weights, and raise unless all will run the same collectives in the same order.

    This comes before any step, since a step's collective would wait for ever for a rank that has failed.
    """
    setup = (type(backend), backend.device.type, backend.dtype, settings.quantize)
    limits = (largest.prefill_tokens, largest.sequences)
    if len(set(group.all_gather_object("load", (setup, limits)))) > 1:
        raise LoadError("The ranks differ in their back end, dtype or batch limits. Give them the same options")


def _agree_on_capacity(group: RankGroup, capacity: Capacity) -> Capacity:
    """Return the smallest capacity of any rank, since the pages that rank 0 allocates must exist on all of them."""
    own = (capacity.context, capacity.pages, capacity.sequences)
    contexts, pages, sequences = zip(*group.all_gather_object("capacity", own), strict=True)
    return replace(capacity, context=min(contexts), pages=min(pages), sequences=min(sequences))
