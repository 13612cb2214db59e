"""Round a matrix to a weight format: to `INT8`, or to fewer bits with a scale and a zero for each block."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from utilities.quantization.formats import (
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
MIN_SCALE = 2.0**-24  # the smallest positive fp16
CHUNK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}  # rounded at a time, so that a CPU's fp32 copies stay in its cache
RANGE_FACTORS = (1.0, 0.94)  # the shares of a block's range that the search starts from


def quantize(
    weight: Weight, format: WeightFormat, device: torch.device, importance: Tensor | None = None
) -> QuantizedTensor:
    """Round a matrix, or a stack of them, on `device`. `importance` weighs each input's squared error.

    For one of GGUF's formats, the result is in the format with zeros that has the same bits and groups.
    """
    if format != INT8 and not format.has_zeros:
        format = WeightFormat(format.bits, block_size=32, group_size=format.group_size, has_zeros=True)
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
        if format == INT8:
            scales = _as_fp16(blocks.abs().amax(-1, keepdim=True) / MAX_INT8_LEVEL)
            levels, zeros = (blocks / scales).round_().clamp_(-MAX_INT8_LEVEL, MAX_INT8_LEVEL), None
        else:
            scales, zero_levels = _search_grid(blocks, importance, format)
            levels = _nearest_steps(blocks, scales, zero_levels, format).add_(zero_levels)
            zeros = zero_levels[..., 0].to(torch.int8)
        words = pack_levels(levels.flatten(1).to(torch.int8), format)
        chunks.append(QuantizedTensor(format, inputs, words, scales[..., 0].half(), zeros))
    joined: QuantizedTensor = concatenate(chunks)
    return joined


def make_alike(parts: Sequence[Projection]) -> Sequence[Projection]:
    """Return layers that one kernel can multiply by together: these if they `are_alike`, or else these in int8."""
    if are_alike([part.weight for part in parts]):
        return parts
    _warn_of_mixed_formats()
    return [replace(part, weight=quantize(part.weight, INT8, part.weight.device)) for part in parts]


@cache  # so that it is said once
def _warn_of_mixed_formats() -> None:
    logger.warning(
        "Some matrices that run together are quantized in different ways, so they are rounded to int8, which is "
        "slower. To avoid that, quantize a gate like its up projection, and for a GPU all of a layer's experts alike, "
        "without desc_act."
    )


def _search_grid(blocks: Tensor, importance: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """Return a scale and a zero for each block: the best of a few grids, each refined by least squares."""
    max_level = (1 << format.bits) - 1
    lowest, highest = blocks.amin(-1, keepdim=True).clamp_(max=0), blocks.amax(-1, keepdim=True).clamp_(min=0)
    full_scales = ((highest - lowest) / max_level).clamp_(min=MIN_SCALE)
    zeros = (-lowest / full_scales).round_()
    gains, candidates = [], []
    for factor in RANGE_FACTORS:
        steps = _nearest_steps(blocks, full_scales * factor, zeros, format)
        weighted = steps * importance
        correlation, energy = (weighted * blocks).sum(-1, keepdim=True), (weighted * steps).sum(-1, keepdim=True)
        scales = torch.where(energy > 0, correlation / energy, full_scales)
        candidates.append(scales)
        gains.append(scales * correlation)  # by how much the squared error is less than that of all zeros
    best = torch.cat(gains, dim=-1).argmax(-1, keepdim=True)
    return _as_fp16(torch.cat(candidates, dim=-1).gather(-1, best)), zeros


def _nearest_steps(blocks: Tensor, scales: Tensor, zeros: Tensor, format: WeightFormat) -> Tensor:
    """Return each weight's nearest level, counted from the zero."""
    return (blocks * scales.reciprocal()).round_().clamp_(-zeros, (1 << format.bits) - 1 - zeros)


def _as_fp16(scales: Tensor) -> Tensor:
    return scales.clamp(min=MIN_SCALE).half().float()


def _split_into_blocks(weight: Weight, format: WeightFormat, device: torch.device) -> Tensor:
    """Reshape [..., inputs] to fp32 [..., blocks, block_size], with zeros to fill the last block."""
    values = to_dense(weight, torch.float32) if isinstance(weight, QuantizedTensor) else weight
    values = values.to(device).float()
    if padding := -values.shape[-1] % format.block_size:
        values = functional.pad(values, (0, padding))
    return values.reshape(*values.shape[:-1], -1, format.block_size)
