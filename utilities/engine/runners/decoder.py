"""Run steps on a model whose keys and values are in the scheduler's pages."""

from __future__ import annotations

from utilities.engine.sampling.sampler import Sampler, launch_sampler
from utilities.engine.sampling.types import SamplingResult, SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.kernels.batch import Batch, BatchEntry
from utilities.kernels.interface import Step


class DecoderRunner:
    """Flattens a step into one `Batch`, and samples from the logits that `forward` returns for it.

    `forward` is our compiled decoder, the leader's function that runs it on every rank, or a `BatchedModel`'s.
    """

    def __init__(self, forward: Step, samples_on_device: bool) -> None:
        self.forward = forward
        self.samples_on_device = samples_on_device

    def launch(self, step: list[ScheduledSequence], rows: list[SamplingRow]) -> Sampler:
        batch = Batch.of([_batch_entry(scheduled) for scheduled in step])
        return launch_sampler(rows, self.forward(batch), self.samples_on_device)

    def collect(self, handle: Sampler) -> list[SamplingResult]:
        return handle.collect()

    def release(self, sequence: Sequence) -> None:
        """Do nothing: all of a sequence's state is in its pages, which the scheduler frees."""


def _batch_entry(scheduled: ScheduledSequence) -> BatchEntry:
    sequence = scheduled.sequence
    token_ids = [*sequence.tokens[scheduled.start : scheduled.end], *scheduled.draft_tokens]
    adapter = sequence.adapter.weights if sequence.adapter else None
    return BatchEntry(token_ids, scheduled.start, sequence.pages, scheduled.logit_rows, adapter, sequence.long_context)
