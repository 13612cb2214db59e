"""Run steps on a transformers model that cannot be batched, such as a recurrent or an encoder-decoder model."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch

from utilities.engine.sampling.sampler import Sampler
from utilities.engine.sampling.types import SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.fallback.model import Past, TransformersModel
from utilities.kernels.sampling import SampleKernel


@dataclass(frozen=True)
class _SequenceState:
    past: Past
    logits: torch.Tensor  # of the last few tokens that `past` covers


class TransformersRunner:
    """Runs a step's sequences one at a time, each with a cache of its own, of whatever kind the model makes.

    The scheduler's pages hold nothing here. They only limit how many tokens these caches hold at once.
    """

    def __init__(self, model: TransformersModel, sample_kernel: SampleKernel) -> None:
        self._model = model
        self._sample_kernel = sample_kernel
        self._states: dict[Sequence, _SequenceState] = {}

    def launch(self, step: list[ScheduledSequence], previous: Sampler | None) -> torch.Tensor:
        """Run a step. Steps never overlap here, so no token is pending."""
        # Recurrent models cannot take a prompt in chunks, so a sequence does not run until its logits are needed.
        parts = [self._run_for_logits(scheduled) for scheduled in step if scheduled.logit_rows]
        return torch.cat(parts).float() if parts else torch.empty(0, self._model.vocab_size)

    def sample(self, logits: torch.Tensor, rows: list[SamplingRow]) -> Sampler:
        return Sampler(self._sample_kernel, logits, rows)

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def _run_for_logits(self, scheduled: ScheduledSequence) -> torch.Tensor:
        """Return the logits of a sequence's sampled rows, and run the model if it has not seen every token yet.

        A prompt that is being scored runs once, whole. The later steps take their rows from the stored logits.
        """
        sequence = scheduled.sequence
        state = self._states.get(sequence)
        if state is None or state.past.length < len(sequence.tokens):
            past = state.past if state else self._copy_parent_past(sequence)
            past, logits = self._model.extend(
                past, sequence.tokens, sequence.source, rows=1 + sequence.prompt_logprobs_left
            )
            state = _SequenceState(past, logits)
            self._states[sequence] = state
        unscheduled_tokens = len(sequence.tokens) - scheduled.end
        end = len(state.logits) - unscheduled_tokens
        return state.logits[end - scheduled.logit_rows : end]

    def _copy_parent_past(self, sequence: Sequence) -> Past | None:
        """Return the state that a beam starts from, or None if it must start from its first token.

        The cache is copied because the model updates it in place, and the parent may have other children.
        """
        if sequence.parent is None or sequence.parent not in self._states:
            return None
        past = self._states[sequence.parent].past
        return past._replace(cache=copy.deepcopy(past.cache))
