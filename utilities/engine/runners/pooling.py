"""Run steps whose result is a vector for each text that ends in them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from utilities.engine.pooling import PoolingResult
from utilities.engine.runners.decoder import batch_entry
from utilities.engine.sampling.types import SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.kernels.batch import Batch, BatchEntry
from utilities.kernels.interface import Step


class Pooler(Protocol):
    """Turns one text's hidden states into its vector. It sees no other text, so the batch cannot change a bit of it."""

    reads_only_last_token: bool

    def __call__(self, states: Tensor, unpooled: int) -> Tensor:
        """Return [dimensions], given [tokens, hidden] and how many of the first tokens to leave out."""


class PooledTexts(NamedTuple):
    """A step's results, in the place of a `Sampler`."""

    results: list[PoolingResult]

    def collect(self) -> list[PoolingResult]:
        return self.results


class PoolingRunner(ABC):
    """A runner that does all its work in `launch`, since there is nothing to sample."""

    @abstractmethod
    def launch(self, step: list[ScheduledSequence], previous: object = None) -> list[PoolingResult]:
        """Run the step, and return a result for each sequence that ends in it."""

    def sample(self, logits: list[PoolingResult], rows: list[SamplingRow]) -> PooledTexts:
        return PooledTexts(logits)


class TrunkRunner(PoolingRunner):
    """Runs our own trunk on a flat batch. A causal model may take a long text in chunks, as it does a prompt."""

    def __init__(self, forward: Step, pool: Pooler, padding_id: int | None) -> None:
        """`padding_id` is as in `DecoderSpec`."""
        self.forward = forward
        self._pool = pool
        self._padding_id = padding_id
        self._earlier_states: defaultdict[Sequence, list[Tensor]] = defaultdict(list)

    @torch.no_grad()
    def launch(self, step: list[ScheduledSequence], previous: object = None) -> list[PoolingResult]:
        entries = [self._entry(scheduled) for scheduled in step]
        hidden = self.forward(Batch.of(entries)).split([entry.sampled for entry in entries])
        vectors = []
        for scheduled, states in zip(step, hidden, strict=True):
            sequence = scheduled.sequence
            if scheduled.logit_rows:
                earlier = self._earlier_states.pop(sequence, [])
                vectors.append(self._pool(torch.cat([*earlier, states]), sequence.unpooled))
            else:
                self._earlier_states[sequence].append(states.clone())
        return list(torch.stack(vectors).cpu().numpy()) if vectors else []

    def release(self, sequence: Sequence) -> None:
        self._earlier_states.pop(sequence, None)

    def _entry(self, scheduled: ScheduledSequence) -> BatchEntry:
        sequence, start, end = scheduled.sequence, scheduled.start, scheduled.end
        position_ids = None if self._padding_id is None else _count_from_padding(sequence.tokens, self._padding_id)
        return batch_entry(scheduled)._replace(
            sampled=scheduled.logit_rows if self._pool.reads_only_last_token else end - start,
            token_types=sequence.token_types[start:end] or None,
            position_ids=None if position_ids is None else position_ids[start:end],
        )


def _count_from_padding(tokens: list[int], padding_id: int) -> NDArray[np.int32]:
    """Return RoBERTa's positions, as `DecoderSpec.padding_id` describes them."""
    counts = np.not_equal(tokens, padding_id)
    position_ids: NDArray[np.int32] = counts.cumsum(dtype=np.int32) * counts + padding_id
    return position_ids
