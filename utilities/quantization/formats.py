"""A linear layer's weights, and the formats that they can be stored in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

GROUP_SIZE = 32  # how many of an output's int8 weights share a scale


@dataclass(frozen=True)
class Projection:
    """A linear layer, laid out as a checkpoint stores it."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None  # of an int8 weight: fp16 [outputs, groups]

    @classmethod
    def stack(cls, parts: Sequence[Projection]) -> Projection:
        if len(parts) == 1:
            return parts[0]
        biases = [part.bias for part in parts if part.bias is not None]
        scales = [part.scales for part in parts if part.scales is not None]
        weight = torch.cat([part.weight for part in parts])
        return cls(weight, torch.cat(biases) if biases else None, torch.cat(scales) if scales else None)
