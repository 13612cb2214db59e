"""Sample a step's tokens where its logits are: on the host, or on the device."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from utilities.engine.sampling.device_sampler import DeviceSampler
from utilities.engine.sampling.host_sampler import HostSampler
from utilities.engine.sampling.types import SamplingResult, SamplingRow


class Sampler(Protocol):
    """Samples the rows of one step, which it is given when it is made."""

    def launch(self, logits: Tensor) -> None:
        """Start sampling from [rows, vocabulary] logits, without waiting for the device.

        The next forward pass may overwrite `logits`, so `collect` must not read them.
        """

    def collect(self) -> list[SamplingResult]:
        """Wait for the device, and return one result for each row."""


def launch_sampler(rows: list[SamplingRow], logits: Tensor, on_device: bool) -> Sampler:
    sampler: Sampler = DeviceSampler(rows) if on_device else HostSampler(rows)
    sampler.launch(logits)
    return sampler
