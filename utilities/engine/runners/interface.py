"""The contract between the engine and whatever runs the model."""

from __future__ import annotations

from typing import Any, Protocol

from utilities.engine.sampling.types import SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence


class Results(Protocol):
    """What a step leaves for the tasks: a `Sampler`, or the vectors of a model that pools."""

    def collect(self) -> list[Any]:
        """Wait for the device, and return a result for each row of logits."""


class Runner(Protocol):
    """Runs the model on the steps that the scheduler chooses, and samples from its logits.

    On a GPU, its methods only queue their work. On a CPU they do it.
    """

    def launch(self, step: list[ScheduledSequence], previous: Any) -> Any:
        """Start a step's forward pass, and return its logits, or what `sample` takes in their place.

        `previous` is what `sample` returned for a step that is still running. A `pending_row` is one of its rows.
        """

    def sample(self, logits: Any, rows: list[SamplingRow]) -> Results:
        """Start sampling from the logits of the last step that was launched."""

    def release(self, sequence: Sequence) -> None:
        """Free whatever is held for a sequence that was removed or preempted.

        A preempted sequence comes back in a later step, and is computed again. A beam's parent is released only after
        its children have run, unless its memory is needed sooner. A sequence may be released twice, or without having
        been in any step.
        """
