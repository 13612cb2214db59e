"""Arrange integer weights whose inputs share scales in groups of any size and order, and cut them by input."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from utilities.quantization.formats import (
    INT8,
    MAX_BLOCK_SIZE,
    QuantizedTensor,
    Weight,
    WeightFormat,
    pack_levels,
    unpack_levels,
)

MIN_BLOCK_SIZE = 32
MAX_PACKED_BITS = 6


def format_for(bits: int, shared_by: int) -> WeightFormat:
    """Return the smallest format that holds levels of this many bits, when runs of `shared_by` have the same scale."""
    if bits > MAX_PACKED_BITS:
        return INT8
    block_size = max(math.gcd(shared_by, MAX_BLOCK_SIZE), MIN_BLOCK_SIZE)
    return WeightFormat(max(bits, 4), block_size, group_size=16 if bits == 6 else 32, has_zeros=True)


def from_groups(levels: Tensor, bits: int, scales: Tensor, zeros: Tensor, group_of_input: Tensor) -> Weight:
    """Return the matrix `(levels - zeros[..., group_of_input]) * scales[..., group_of_input]`.

    The inputs are sorted by group, and each group is padded to whole blocks. The result is in fp32 only if it has 8
    bits, and zeros that no int8 can be counted from.
    """
    inputs = levels.shape[-1]
    sizes = group_of_input.bincount(minlength=scales.shape[-1])
    format = format_for(bits, shared_by=math.gcd(*(sizes[:-1] if len(sizes) > 1 else sizes).tolist()))
    if format == INT8:
        levels = levels.short() - zeros.short()[..., group_of_input]
        if levels.min() < -128 or levels.max() > 127:
            return levels * scales.float()[..., group_of_input]

    block_counts = (sizes + format.block_size - 1) // format.block_size
    padded_sizes = block_counts * format.block_size
    sorted_groups, sorted_inputs = group_of_input.sort(stable=True)
    padding_before = (padded_sizes - sizes).cumsum(0) - (padded_sizes - sizes)
    input_order = torch.full([int(padded_sizes.sum())], -1, dtype=torch.int32)
    input_order[torch.arange(inputs) + padding_before[sorted_groups]] = sorted_inputs.int()

    is_in_order = torch.equal(input_order[:inputs], torch.arange(inputs, dtype=torch.int32))
    arranged = functional.pad(levels, (0, len(input_order) - inputs)) if is_in_order else levels[..., input_order]
    group_of_block = torch.repeat_interleave(block_counts)
    return QuantizedTensor(
        format,
        inputs,
        pack_levels(arranged.to(torch.int8), format),
        scales[..., group_of_block].half(),
        zeros[..., group_of_block].to(torch.int8) if format.has_zeros else None,
        input_order=None if is_in_order else input_order,
    )


def select_inputs(weight: QuantizedTensor, inputs: slice) -> QuantizedTensor:
    """Return the matrix that reads only these neighbouring inputs, with no weight changed."""
    selected = _keep_blocks(weight, inputs) if weight.input_order is None else _regroup(weight, inputs)
    return replace(selected, input_scales=None if weight.input_scales is None else weight.input_scales[inputs].clone())


def _keep_blocks(weight: QuantizedTensor, inputs: slice) -> QuantizedTensor:
    """Keep the blocks that hold these inputs. The rest of the first and the last block becomes padding."""
    block_size, count = weight.format.block_size, inputs.stop - inputs.start
    blocks = slice(inputs.start // block_size, math.ceil(inputs.stop / block_size))
    kept = weight.map(lambda tensor: tensor.unflatten(-1, (weight.blocks, -1))[..., blocks, :].flatten(-2))
    if inputs.start % block_size == 0:
        return replace(kept, inputs=count)
    order = torch.arange(kept.depth, dtype=torch.int32) - inputs.start % block_size
    return replace(kept, inputs=count, input_order=order.where((order >= 0) & (order < count), -1))


def _regroup(weight: QuantizedTensor, inputs: slice) -> QuantizedTensor:
    """Gather these inputs from all over a matrix that `from_groups` made, where each block has a few of them."""
    positions = torch.arange(weight.depth)[weight.input_positions()][inputs]
    levels = unpack_levels(weight.levels, weight.format)[..., positions]
    zeros = torch.zeros_like(weight.scales) if weight.zeros is None else weight.zeros
    regrouped = from_groups(levels, weight.format.bits, weight.scales, zeros, positions // weight.format.block_size)
    assert isinstance(regrouped, QuantizedTensor)
    return regrouped


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` numbers of `bits` each from each row of int32 words, lowest bits first, as uint8."""
    stream = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = torch.stack([stream >> shift for shift in range(0, 8, bits)], dim=-1).flatten(-2)
        return fields[..., :count] & (1 << bits) - 1
    first_bits = torch.arange(count) * bits
    stream = functional.pad(stream, (0, 1))
    byte_pairs = stream[..., first_bits // 8].short() | stream[..., first_bits // 8 + 1].short() << 8
    return (byte_pairs >> (first_bits % 8).short() & (1 << bits) - 1).to(torch.uint8)


def pack_bits(numbers: Tensor, bits: int) -> Tensor:
    """Undo `unpack_bits`."""
    count = numbers.shape[-1]
    eights = functional.pad(numbers, (0, -count % 32)).unflatten(-1, (-1, 8))
    joined = torch.zeros(eights.shape[:-1], dtype=torch.int64)
    for index in range(8):
        joined |= eights[..., index].long() << index * bits
    stream = joined[..., None].view(torch.uint8)[..., :bits].flatten(-2)  # eight numbers fill `bits` bytes
    return stream.contiguous().view(torch.int32)[..., : math.ceil(count * bits / 32)].contiguous()
