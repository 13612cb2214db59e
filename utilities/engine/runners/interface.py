"""The contract between the engine and whatever runs the model."""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias

from utilities.engine.sampling.types import SamplingResult, SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence

StepHandle: TypeAlias = Any  # each runner has its own form of it, and the engine only passes it back


class Runner(Protocol):
    """Runs the model on the steps that the scheduler chooses, and samples from its logits."""

    def launch(self, step: list[ScheduledSequence], rows: list[SamplingRow]) -> StepHandle:
        """Start a step and its sampling, without waiting for the device. On a CPU, all the work happens here.

        `rows` has one entry for each row that needs logits, in the order of `step`.
        """

    def collect(self, handle: StepHandle) -> list[SamplingResult]:
        """Wait for a launched step, and return one result for each of its sampling rows."""

    def release(self, sequence: Sequence) -> None:
        """Free whatever is held for a sequence that was removed or preempted.

        A preempted sequence comes back in a later step, and is computed again. A beam's parent is released only after
        its children have run, unless its memory is needed sooner. A sequence may be released twice, or without having
        been in any step.
        """
