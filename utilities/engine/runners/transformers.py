"""Run a transformers model on a step's work. Each sequence has a cache of its own, of whatever kind the model makes."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch

from utilities.engine.runners.decoder import answer
from utilities.engine.sampling.state import SamplingResult, SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.model.transformers_model import Past, TransformersModel


@dataclass(frozen=True)
class _State:
    past: Past
    logits: torch.Tensor  # of the last few tokens of `past`


class TransformersRunner:
    def __init__(self, model: TransformersModel) -> None:
        self._model = model
        self._states: dict[Sequence, _State] = {}

    def __call__(self, step: list[ScheduledSequence], questions: list[SamplingRow]) -> list[SamplingResult]:
        # Recurrent models cannot take a prompt in chunks, so nothing runs until logits are needed.
        rows = [self._logits(scheduled) for scheduled in step if scheduled.sampled]
        self._states = {sequence: state for sequence, state in self._states.items() if self._is_wanted(sequence)}
        if not rows:
            return []
        return answer(questions, torch.cat(rows).float(), on_device=rows[0].device.type != "cpu")

    def _is_wanted(self, sequence: Sequence) -> bool:
        if sequence.pages:
            return True
        task = sequence.task  # an heir may have taken the pages, and not have had its turn yet
        return bool(task.requests) and any(
            each.parent is sequence and each not in self._states for each in task.sequences
        )

    def _logits(self, scheduled: ScheduledSequence) -> torch.Tensor:
        sequence = scheduled.sequence
        state = self._states.get(sequence)
        if state is None or state.past.length < len(sequence.tokens):
            past = state.past if state else self._inherited(sequence)
            state = _State(*self._model.extend(past, sequence.tokens, sequence.source, 1 + sequence.unscored))
            self._states[sequence] = state
        end = len(state.logits) - (len(sequence.tokens) - scheduled.end)
        return state.logits[end - scheduled.sampled : end]

    def _inherited(self, sequence: Sequence) -> Past | None:
        state = self._states.get(sequence.parent) if sequence.parent else None
        return state.past._replace(cache=copy.deepcopy(state.past.cache)) if state else None
