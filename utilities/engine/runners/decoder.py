"""Run steps on a model whose keys and values are in the scheduler's pages."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from utilities.engine.images import ImageRows
from utilities.engine.sampling.sampler import Sampler
from utilities.engine.sampling.types import SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.kernels.batch import Batch, BatchEntry, pending_token
from utilities.kernels.interface import Step
from utilities.kernels.sampling import SampleKernel


class DecoderRunner:
    """Flattens a step into one `Batch`, and samples from the logits that `forward` returns for it.

    `forward` is our compiled decoder, the leader's function that runs it on every rank, or a `BatchedModel`'s.
    """

    def __init__(self, forward: Step, sample_kernel: SampleKernel, takes_pending_tokens: bool = False) -> None:
        self.forward = forward
        self.sample_kernel = sample_kernel
        self._takes_pending_tokens = takes_pending_tokens

    def launch(self, step: list[ScheduledSequence], previous: Sampler | None) -> Tensor:
        batch = Batch.of([batch_entry(scheduled) for scheduled in step])
        if previous and batch.token_ids.min() < 0:
            batch = replace(batch, previous_tokens=previous.tokens)
        return self.forward(batch if self._takes_pending_tokens else batch.with_tokens_on_host())

    def sample(self, logits: Tensor, rows: list[SamplingRow]) -> Sampler:
        return Sampler(self.sample_kernel, logits, rows)

    def release(self, sequence: Sequence) -> None:
        """Do nothing: all of a sequence's state is in its pages, which the scheduler frees."""


def batch_entry(scheduled: ScheduledSequence) -> BatchEntry:
    sequence, start, end, logit_rows, draft_tokens = scheduled
    if sequence.pending_row is None:
        token_ids = sequence.tokens[start:end]
        token_ids += draft_tokens
    else:
        token_ids = [pending_token(sequence.pending_row)]
    adapter = sequence.adapter.weights if sequence.adapter else None
    state = sequence.state_access(start, start + len(token_ids))
    cache = sequence.cache
    entry = BatchEntry(
        token_ids, start, cache.pages, logit_rows, adapter, cache.long_context, state, spans=sequence.spans
    )
    return _with_images(entry, sequence.image_rows) if sequence.image_rows else entry


def _with_images(entry: BatchEntry, images: ImageRows) -> BatchEntry:
    token_ids, start, end = list(entry.token_ids), entry.start, entry.start + len(entry.token_ids)
    given = images.take(start, end)
    for first, values in given:
        token_ids[first : first + len(values)] = [images.placeholder] * len(values)
    return entry._replace(token_ids=token_ids, given=given, rope_offsets=images.rope_offsets(start, end))
