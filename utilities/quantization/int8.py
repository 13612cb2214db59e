"""Symmetric int8 weights, with one fp16 scale for each group of an output's inputs, as in llama.cpp's Q8_0."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from utilities.quantization.formats import Projection

MAX_LEVEL = 127
MIN_SCALE = 2.0**-24  # the smallest positive fp16
CHUNK_ELEMENTS = 1 << 21  # weights are rounded this many at a time, which bounds their fp32 copies


@dataclass(frozen=True)
class Int8Format:
    """The `WeightFormat` behind `option.quantize=int8`."""

    group_size: int
    name: str = "int8"

    @property
    def bytes_per_weight(self) -> float:
        return 1 + torch.float16.itemsize / self.group_size

    def quantize(self, projection: Projection, device: torch.device) -> Projection:
        outputs, inputs = projection.weight.shape
        levels = torch.empty(outputs, inputs, dtype=torch.int8, device=device)
        scales = torch.empty(outputs, math.ceil(inputs / self.group_size), dtype=torch.float16, device=device)
        chunk_rows = max(CHUNK_ELEMENTS // inputs, 1)
        for first in range(0, outputs, chunk_rows):
            rows = slice(first, first + chunk_rows)
            groups = split_into_groups(projection.weight[rows].to(device).float(), self.group_size)
            scales[rows] = (groups.abs().amax(-1) / MAX_LEVEL).clamp(min=MIN_SCALE)
            rounded = (groups / scales[rows, :, None].float()).round_().clamp_(-MAX_LEVEL, MAX_LEVEL)
            levels[rows] = rounded.flatten(1)[:, :inputs]
        return Projection(levels, projection.bias, format=self, scales=scales)

    def dequantize(self, projection: Projection) -> Tensor:
        assert projection.scales is not None
        groups = split_into_groups(projection.weight, self.group_size).float() * projection.scales[..., None]
        return groups.flatten(1)[:, : projection.weight.shape[1]]


INT8 = Int8Format(group_size=32)


def split_into_groups(weight: Tensor, group_size: int) -> Tensor:
    """Reshape [outputs, inputs] to [outputs, groups, group_size], with zeros to fill the last group."""
    padding = -weight.shape[1] % group_size
    if padding:
        weight = functional.pad(weight, (0, padding))
    return rearrange(weight, "output (group member) -> output group member", member=group_size)
