"""Round a matrix to a weight format: to `INT8` or `FP8`, or to fewer bits with a scale and a zero for each block."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from utilities.quantization.formats import (
    FP8_GAIN,
    INT8,
    Projection,
    QuantizedTensor,
    Weight,
    WeightFormat,
    are_alike,
    concatenate,
    pack_levels,
    to_dense,
)

logger = logging.getLogger(__name__)

MAX_INT8_LEVEL = 127
MAX_FP8 = 448
MIN_SCALE = 2.0**-24  # the smallest positive fp16
CHUNK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}  # rounded at a time, so that a CPU's fp32 copies stay in its cache


def quantize(
    weight: Weight, format: WeightFormat, device: torch.device, importance: Tensor | None = None
) -> QuantizedTensor:
    """Round a matrix, or a stack of them, on `device`. `importance` weighs each input's squared error."""
    format = rounded_format(format)
    if len(weight.shape) > 2:
        matrices = [quantize(weight[index], format, device, importance)[None] for index in range(len(weight))]
        stack: QuantizedTensor = concatenate(matrices)
        return stack
    outputs, inputs = weight.shape
    chunk_rows = max(CHUNK_ELEMENTS.get(device.type, outputs * inputs) // inputs, 1)
    importance = _split_into_blocks(torch.ones(inputs) if importance is None else importance, format, device)
    chunks = []
    for first in range(0, outputs, chunk_rows):
        blocks = _split_into_blocks(weight[first : first + chunk_rows], format, device)
        if format.is_fp8:
            scales = _as_fp16(blocks.abs().amax(-1, keepdim=True) * (FP8_GAIN / MAX_FP8))
            floats = (blocks * FP8_GAIN / scales).clamp_(-MAX_FP8, MAX_FP8).to(torch.float8_e4m3fn)
            levels, zeros = floats.view(torch.int8), None
        elif format.bits == 8:
            scales = _as_fp16(blocks.abs().amax(-1, keepdim=True) / MAX_INT8_LEVEL)
            levels, zeros = (blocks / scales).round_().clamp_(-MAX_INT8_LEVEL, MAX_INT8_LEVEL), None
        else:
            levels, scales, zeros = _round_with_zeros(blocks, importance, max_level=(1 << format.bits) - 1)
        words = pack_levels(levels.flatten(1).to(torch.int8), format)
        chunks.append(QuantizedTensor(format, inputs, words, scales[..., 0].half(), zeros))
    joined: QuantizedTensor = concatenate(chunks)
    return joined


def rounded_format(format: WeightFormat) -> WeightFormat:
    """Return the format that rounding gives. For one of GGUF's, it has zeros, and the same bits and groups."""
    if format.bits == 8 or format.has_zeros:
        return format
    return WeightFormat(format.bits, block_size=32, group_size=format.group_size, has_zeros=True)


def make_alike(parts: Sequence[Projection]) -> Sequence[Projection]:
    """Return layers that one kernel can multiply by together: these if they `are_alike`, or else these in int8."""
    if are_alike([part.weight for part in parts]):
        return parts
    _warn_of_mixed_formats()
    device = next(part.weight.device for part in parts if isinstance(part.weight, QuantizedTensor))
    return [replace(part, weight=quantize(part.weight, INT8, device)) for part in parts]


@cache  # so that it is said once
def _warn_of_mixed_formats() -> None:
    logger.warning(
        "Some matrices that run together are quantized in different ways, so they are rounded to int8, which is "
        "slower. To avoid that, quantize a gate like its up projection, and for a GPU all of a layer's experts alike, "
        "without desc_act."
    )


def _round_with_zeros(blocks: Tensor, importance: Tensor, max_level: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return levels, scales and zeros. The levels first span each block's range, and least squares then fits the scale.

    A search over narrower ranges lowers the weights' error and raises the model's, since it clips the largest weights.
    """
    lowest, highest = blocks.amin(-1, keepdim=True).clamp_(max=0), blocks.amax(-1, keepdim=True).clamp_(min=0)
    scales = ((highest - lowest) / max_level).clamp_(min=MIN_SCALE)
    zeros = (-lowest / scales).round_()

    def nearest_steps(scales: Tensor) -> Tensor:
        return (blocks * scales.reciprocal()).round_().clamp_(-zeros, max_level - zeros)

    steps = nearest_steps(scales)
    weighted = steps * importance
    correlation, energy = (weighted * blocks).sum(-1, keepdim=True), (weighted * steps).sum(-1, keepdim=True)
    scales = _as_fp16(torch.where(energy > 0, correlation / energy, scales))
    return nearest_steps(scales).add_(zeros), scales, zeros[..., 0].to(torch.int8)


def _as_fp16(scales: Tensor) -> Tensor:
    return scales.clamp(min=MIN_SCALE).half().float()


def _split_into_blocks(weight: Weight, format: WeightFormat, device: torch.device) -> Tensor:
    """Reshape [..., inputs] to fp32 [..., blocks, block_size], with zeros to fill the last block."""
    values = to_dense(weight, torch.float32) if isinstance(weight, QuantizedTensor) else weight
    values = values.to(device).float()
    if padding := -values.shape[-1] % format.block_size:
        values = functional.pad(values, (0, padding))
    return values.reshape(*values.shape[:-1], -1, format.block_size)
