"""Run our decoder on a step's work, and pick the next tokens where its logits are."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from torch import Tensor

from utilities.engine.capacity import Capacity
from utilities.engine.sampling.device_sampler import DeviceSampler
from utilities.engine.sampling.host_sampler import HostSampler
from utilities.engine.sampling.state import SampledToken, SamplingResult, SamplingRow
from utilities.engine.sequence import ScheduledSequence
from utilities.kernels.batch import Batch, BatchEntry
from utilities.kernels.interface import Backend
from utilities.model.decoder import Decoder


class DecoderRunner:
    def __init__(self, decoder: Decoder, backend: Backend, capacity: Capacity) -> None:
        cache = backend.new_cache(len(decoder.spec.layers), decoder.spec.head_shape, capacity.pages)
        self.forward = backend.compile(partial(decoder.forward, cache=cache), capacity.step_limits)
        self._on_device = backend.samples_on_device

    def __call__(self, step: list[ScheduledSequence], questions: list[SamplingRow]) -> list[SamplingResult]:
        pieces = [_piece(scheduled) for scheduled in step]
        return answer(questions, self.forward(Batch.of(pieces)), self._on_device)


def _piece(scheduled: ScheduledSequence) -> BatchEntry:
    sequence = scheduled.sequence
    token_ids = [*sequence.tokens[scheduled.start : scheduled.end], *scheduled.draft_tokens]
    return BatchEntry(
        token_ids, scheduled.start, sequence.pages, scheduled.sampled, sequence.adapter and sequence.adapter.weights
    )


def answer(questions: list[SamplingRow], logits: Tensor, on_device: bool) -> list[SamplingResult]:
    sampler = DeviceSampler(questions) if on_device else HostSampler(questions)
    outcomes = sampler.sample(logits)
    for row, (question, outcome) in enumerate(zip(questions, outcomes, strict=True)):
        if question.wants_distribution and isinstance(outcome, SampledToken):
            outcomes[row] = replace(outcome, distribution=logits[row].float().log_softmax(0).cpu().numpy())
    return outcomes
