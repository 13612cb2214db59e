"""Run our decoder on a step's work, and pick the next tokens where its logits are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from utilities.engine.capacity import Capacity
from utilities.engine.sampling.device_sampler import DevicePicker
from utilities.engine.sampling.host_sampler import HostPicker
from utilities.engine.sampling.state import Outcome, Pick, Question
from utilities.engine.sequence import Work
from utilities.kernels.batch import Batch, Piece
from utilities.kernels.interface import Backend, StepOutput
from utilities.model.decoder import Decoder


class DecoderRunner:
    def __init__(self, decoder: Decoder, backend: Backend, capacity: Capacity) -> None:
        cache = backend.new_cache(decoder.spec.layers, decoder.spec.attention, capacity.pages)
        self.forward = backend.compile(partial(decoder.forward, cache=cache), capacity.step_limits)
        self._on_device = backend.samples_on_device

    def __call__(self, step: list[Work], questions: list[Question]) -> list[Outcome]:
        pieces = [_piece(work) for work in step]
        return answer(questions, lambda cargo: self.forward(Batch.of(pieces, cargo)), self._on_device)


def _piece(work: Work) -> Piece:
    sequence = work.sequence
    token_ids = [*sequence.tokens[work.start : work.end], *work.guesses]
    return Piece(token_ids, work.start, sequence.pages, work.sampled, sequence.adapter and sequence.adapter.weights)


def answer(
    questions: list[Question], forward: Callable[[NDArray[np.int32]], StepOutput], on_device: bool
) -> list[Outcome]:
    """`forward` takes the picker's cargo, and gives one row of logits per question."""
    picker = DevicePicker(questions) if on_device else HostPicker(questions)
    output = forward(picker.cargo)
    outcomes = picker.pick(output)
    for row, (question, outcome) in enumerate(zip(questions, outcomes, strict=True)):
        if question.wants_distribution and isinstance(outcome, Pick):
            outcomes[row] = replace(outcome, distribution=output.logits[row].float().log_softmax(0).cpu().numpy())
    return outcomes
