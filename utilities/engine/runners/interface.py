"""The contract between the engine and whatever runs the model."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from utilities.engine.sampling.sampler import Sampler
from utilities.engine.sampling.types import SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence


class Runner(Protocol):
    """Runs the model on the steps that the scheduler chooses, and samples from its logits.

    On a GPU, its methods only queue their work. On a CPU they do it.
    """

    def launch(self, step: list[ScheduledSequence], previous: Sampler | None) -> Tensor:
        """Start a step's forward pass, and return its logits. A sequence's `pending_row` is a row of `previous`."""

    def sample(self, logits: Tensor, rows: list[SamplingRow]) -> Sampler:
        """Start sampling from the logits of the last step that was launched."""

    def release(self, sequence: Sequence) -> None:
        """Free whatever is held for a sequence that was removed or preempted.

        A preempted sequence comes back in a later step, and is computed again. A beam's parent is released only after
        its children have run, unless its memory is needed sooner. A sequence may be released twice, or without having
        been in any step.
        """
