"""How quantized weights lie in a GPU's memory: in the order in which the tensor cores take them.

The depth is cut into slabs of 128 weights. Each tensor is [matrices, slabs, outputs, what one slab of one output has],
so a program reads one run of memory for each slab.

A tensor core takes neighbouring weights in pairs, and deals an output's pairs to four threads in turn. Each thread's
words lie together, and hold only its own pairs, with the first level of each in the low half and the second in the
high half. So one shift and one mask leave a pair where two 16-bit floats would be.

The scales are in 32-bit words too, because Triton fetches nothing narrower ahead of its use.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from utilities.quantization.formats import QuantizedTensor, Weight, WeightFormat, unpack_levels

SLAB = 128
THREADS = 4  # that share an output
CHUNK_WEIGHTS = 1 << 25  # are unpacked at a time, to keep the copies small


class Slabs(NamedTuple):
    """The tensors of a `PackedMatrix`. They are in int32 words."""

    levels: Tensor  # the low four bits of each, or all eight, counted from 0
    high_bits: Tensor | None  # the fifth and sixth. A fifth alone is in int16, so that a thread has two words
    scales: Tensor  # fp16, each followed by its block's zero or min if the format has those
    group_scales: Tensor | None  # int8, dealt to a slab's words in turn
    group_mins: Tensor | None


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A `QuantizedTensor` in slabs, or a stack of them."""

    format: WeightFormat
    outputs: int  # of each matrix
    inputs: int
    slabs: Slabs
    input_order: Tensor | None
    input_scales: Tensor | None

    @property
    def depth(self) -> int:
        return self.slabs.levels.shape[1] * SLAB


DeviceWeight: TypeAlias = Tensor | PackedMatrix


def pack(weight: Weight, matrices: int = 1) -> DeviceWeight:
    """Lay out a quantized matrix, or that many one below the other, on its own device. Floating point is left."""
    if isinstance(weight, Tensor):
        return weight
    format, outputs = weight.format, len(weight) // matrices

    def stack(by_slab: Tensor) -> Tensor:
        return by_slab.reshape(matrices, outputs, *by_slab.shape[1:]).transpose(1, 2).contiguous()

    def of_groups(factors: Tensor | None) -> Tensor | None:
        if factors is None:
            return None
        dealt = rearrange(
            _cut(factors, format.group_size), "output slab (byte word) -> output slab (word byte)", byte=4
        )
        return stack(dealt.contiguous().view(torch.int32))

    scales = _cut(weight.scales, format.block_size)
    if (beside := weight.mins if weight.zeros is None else weight.zeros) is not None:
        scales = torch.stack([scales, _cut(beside.half(), format.block_size)], dim=-1).flatten(2)
    scales = functional.pad(scales, (0, scales.shape[2] % 2)).contiguous().view(torch.int32)
    levels, *high = map(stack, _planes_in_chunks(weight))
    by_group = of_groups(weight.group_scales), of_groups(weight.group_mins)
    slabs = Slabs(levels, high[0] if high else None, stack(scales), *by_group)
    return PackedMatrix(format, outputs, weight.inputs, slabs, weight.input_order, weight.input_scales)


def _cut(numbers: Tensor, shared_by: int) -> Tensor:
    """Return [outputs, slabs, numbers in each], where each of these numbers is for that many weights."""
    if shared_by > SLAB:
        return numbers.repeat_interleave(shared_by // SLAB, dim=1)[..., None]
    width = SLAB // shared_by
    return functional.pad(numbers, (0, -numbers.shape[1] % width)).contiguous().view(len(numbers), -1, width)


def _planes_in_chunks(weight: QuantizedTensor) -> list[Tensor]:
    """Return `_planes` of a whole matrix."""
    chunks = [_planes(words, weight.format) for words in weight.levels.split(max(CHUNK_WEIGHTS // weight.depth, 1))]
    return [torch.cat(plane) for plane in zip(*chunks, strict=True)]


def _planes(words: Tensor, format: WeightFormat) -> list[Tensor]:
    """Return some outputs' `levels`, and any `high_bits`, from the words that `pack_levels` made."""
    levels = _cut(unpack_levels(words, format).view(torch.uint8), shared_by=1)
    if format.bits == 8:
        return [_pack_plane(levels if format.codebook else levels ^ 128, 8)]
    if format.bits == 4:
        return [_pack_plane(levels, 4)]
    return [_pack_plane(levels & 15, 4), _pack_plane(levels >> 4, format.bits - 4)]


def _pack_plane(numbers: Tensor, bits: int) -> Tensor:
    """Pack [outputs, slabs, SLAB] numbers of this many bits into each thread's words."""
    pattern = "output slab (byte field word thread half) -> field output slab (thread word half byte)"
    fields = rearrange(numbers, pattern, byte=min(bits, 2), word=max(bits, 2), thread=THREADS, half=2)
    packed = fields[0].clone(memory_format=torch.contiguous_format)
    for index in range(1, len(fields)):
        packed |= fields[index] << index * bits
    return packed.view(torch.int16 if bits == 1 else torch.int32)
