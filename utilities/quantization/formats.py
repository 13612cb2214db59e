"""A linear layer's weights, and the interface of the formats that they can be quantized to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class WeightFormat(Protocol):
    """A way to store a matrix in fewer bits, with a scale for each group of one output's inputs."""

    @property
    def name(self) -> str: ...

    @property
    def group_size(self) -> int: ...

    @property
    def bytes_per_weight(self) -> float:
        """The memory that one weight takes, its share of the scales included."""

    def quantize(self, projection: Projection, device: torch.device) -> Projection:
        """Round floating-point weights to this format, on `device`."""

    def dequantize(self, projection: Projection) -> Tensor:
        """Return the fp32 weights that a projection in this format stands for."""


@dataclass(frozen=True)
class Projection:
    """The weights of one linear layer, before a back end lays them out in its own way.

    Each matrix carries its own format, so one model can mix several.
    """

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]
    format: WeightFormat | None = None  # None for floating point
    scales: Tensor | None = None  # [outputs, groups], if it has a format

    @classmethod
    def stack(cls, parts: Sequence[Projection]) -> Projection:
        """Join layers that have the same inputs and format into one, with their outputs in order."""
        if len(parts) == 1:
            return parts[0]
        biases = [part.bias for part in parts if part.bias is not None]
        scales = [part.scales for part in parts if part.scales is not None]
        return cls(
            weight=torch.cat([part.weight for part in parts]),
            bias=torch.cat(biases) if biases else None,
            format=parts[0].format,
            scales=torch.cat(scales) if scales else None,
        )

    def select_outputs(self, rows: slice | Tensor) -> Projection:
        """Return the layer that computes only these outputs, in this order."""
        return Projection(
            weight=self.weight[rows],
            bias=None if self.bias is None else self.bias[rows],
            format=self.format,
            scales=None if self.scales is None else self.scales[rows],
        )

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        """Return the weights in floating point, whatever their format."""
        weight = self.weight if self.format is None else self.format.dequantize(self)
        return weight.to(dtype)
