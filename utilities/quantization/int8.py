"""Round a layer's weights to int8, with one scale for each group of an output's inputs."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from utilities.quantization.formats import GROUP_SIZE, Projection

ELEMENTS_AT_ONCE = 1 << 21  # bounds their fp32 copies
LARGEST = 127
SMALLEST_SCALE = 2.0**-24  # in fp16
BYTES_PER_WEIGHT = 1 + 2 / GROUP_SIZE


def quantized(projection: Projection, device: torch.device) -> Projection:
    outputs, inputs = projection.weight.shape
    values = torch.empty(outputs, inputs, dtype=torch.int8, device=device)
    scales = torch.empty(outputs, -(-inputs // GROUP_SIZE), dtype=torch.float16, device=device)
    step = max(ELEMENTS_AT_ONCE // inputs, 1)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        groups = in_groups(projection.weight[rows].to(device).float())
        scales[rows] = (groups.abs().amax(-1) / LARGEST).clamp(min=SMALLEST_SCALE)
        rounded = (groups / scales[rows, :, None].float()).round_().clamp_(-LARGEST, LARGEST)
        values[rows] = rounded.flatten(1)[:, :inputs]
    return Projection(values, projection.bias, scales)


def widened(projection: Projection, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """Some outputs' weights, whether they are stored as int8 or not."""
    weight = projection.weight[rows]
    if projection.scales is None:
        return weight.to(dtype)
    return (in_groups(weight).float() * projection.scales[rows][..., None]).flatten(1)[:, : weight.shape[1]].to(dtype)


def in_groups(weight: Tensor) -> Tensor:
    """[outputs, groups, GROUP_SIZE], with zeros to fill the last group."""
    missing = -weight.shape[1] % GROUP_SIZE
    grouped: Tensor = (functional.pad(weight, (0, missing)) if missing else weight).unflatten(1, (-1, GROUP_SIZE))
    return grouped
