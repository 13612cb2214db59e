"""Arrange integer weights whose inputs share scales in groups of any size and order, and cut them by input."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeAlias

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
from utilities.quantization.portion import WHOLE, Portion

MIN_BLOCK_SIZE = 32
MAX_PACKED_BITS = 6
AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]  # within each word


@dataclass(frozen=True, eq=False)
class PackedLevels:
    """A matrix's levels as a checkpoint packs them, counted from 0."""

    words: Tensor  # int32 [..., outputs, words], as `unpack_bits` reads them. AWQ's are [inputs, outputs / 8]
    bits: int
    inputs: int
    is_awq: bool = False

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.words.shape[1] * 8,) if self.is_awq else self.words.shape[:-1]

    @property
    def middle(self) -> int:
        """The level that stands for zero in a symmetric scheme."""
        return 1 << self.bits - 1

    def select(self, portion: Portion, block_size: int) -> tuple[PackedLevels, slice | Tensor]:
        """Return the words that hold a portion, in whole blocks of inputs, and which of their outputs are its own."""
        blocks = portion.blocks(block_size)
        first = blocks.start * block_size
        stop = self.inputs if blocks.stop is None else min(blocks.stop * block_size, self.inputs)
        rows: slice | Tensor = slice(None)
        if not self.is_awq:
            words = portion.outputs.of(self.words)[..., first * self.bits // 32 : math.ceil(stop * self.bits / 32)]
        elif portion.indices and portion.indices[0] is not None:  # each word has eight outputs
            outputs = torch.arange(*self.outputs)[portion.indices[0]]
            kept, word_of_output = (outputs // 8).unique(return_inverse=True)
            words, rows = self.words[first:stop, kept], word_of_output * 8 + outputs % 8
        else:
            words = self.words[first:stop]
        return replace(self, words=words, inputs=stop - first), rows

    def unpack(self) -> Tensor:
        """Return uint8 [..., outputs, inputs]."""
        if not self.is_awq:
            return unpack_bits(self.words, self.bits, self.inputs)
        nibbles = unpack_bits(self.words, self.bits, *self.outputs)
        return nibbles.view(self.inputs, -1, 8)[..., AWQ_NIBBLE_OF_OUTPUT].flatten(1).T


Repack: TypeAlias = Callable[[PackedLevels, WeightFormat, Tensor | None], Tensor]


def format_for(bits: int, shared_by: int) -> WeightFormat:
    """Return the smallest format that holds levels of this many bits, when runs of `shared_by` have the same scale."""
    if bits > MAX_PACKED_BITS:
        return INT8
    block_size = max(math.gcd(shared_by, MAX_BLOCK_SIZE), MIN_BLOCK_SIZE)
    return WeightFormat(max(bits, 4), block_size, group_size=16 if bits == 6 else 32, has_zeros=True)


def repack(levels: PackedLevels, format: WeightFormat, input_order: Tensor | None) -> Tensor:
    """Return the levels in `input_order`, as `pack_levels` packs them. In a format of 8 bits, the middle one is 0."""
    zero = levels.middle if format.bits == 8 else 0
    return _arrange(levels.unpack() - zero, format, input_order)


def from_groups(
    levels: Tensor | PackedLevels,
    bits: int,
    scales: Tensor,
    zeros: Tensor,
    group_of_input: Tensor,
    repack: Repack = repack,
    portion: Portion = WHOLE,
) -> Weight:
    """Return a portion of the matrix `(levels - zeros[..., group_of_input]) * scales[..., group_of_input]`.

    The inputs are sorted by group, and each group is padded to whole blocks. The result is in fp32 only if it has 8
    bits, and zeros that no int8 can be counted from.
    """
    sizes = group_of_input.bincount(minlength=scales.shape[-1])
    format = format_for(bits, shared_by=math.gcd(*(sizes[:-1] if len(sizes) > 1 else sizes).tolist()))
    block_counts = (sizes + format.block_size - 1) // format.block_size
    input_order = _input_order(group_of_input, sizes, padded_sizes=block_counts * format.block_size)

    def by_block(by_group: Tensor, dtype: torch.dtype) -> Tensor:
        values = by_group.to(dtype)
        if (block_counts == 1).all():
            return values.contiguous()
        return values.repeat_interleave(block_counts.to(values.device), dim=-1, output_size=int(block_counts.sum()))

    block_zeros = by_block(zeros, torch.int8) if format.has_zeros else None
    outline = _without_levels(format, len(group_of_input), by_block(scales, torch.float16), block_zeros, input_order)
    if isinstance(levels, PackedLevels) and (format.has_zeros or (zeros == levels.middle).all()):
        return _repack_portion(outline, levels, portion, repack)
    levels = levels.unpack() if isinstance(levels, PackedLevels) else levels
    if format == INT8:
        levels = levels.short() - zeros.short()[..., group_of_input]
        if levels.min() < -128 or levels.max() > 127:
            return portion.of(levels * scales.float()[..., group_of_input])
    return select(replace(outline, levels=_arrange(levels, format, input_order)), portion)


def from_codes(
    pairs: Tensor,
    scales: Tensor,
    format: WeightFormat,
    repack: Repack = repack,
    portion: Portion = WHOLE,
) -> QuantizedTensor:
    """Return a portion of the matrix or stack whose 4-bit codes are in `pairs`: two to a byte, in whole blocks."""
    levels = PackedLevels(pairs.contiguous().view(torch.int32), 4, inputs=2 * pairs.shape[-1])
    return _repack_portion(_without_levels(format, levels.inputs, scales), levels, portion, repack)


def _without_levels(
    format: WeightFormat, inputs: int, scales: Tensor, zeros: Tensor | None = None, order: Tensor | None = None
) -> QuantizedTensor:
    """Return a matrix whose levels have a shape and no values yet."""
    shape = (*scales.shape[:-1], scales.shape[-1] * format.block_size * format.bits // 32)
    levels = torch.empty(shape, dtype=torch.int32, device="meta")
    return QuantizedTensor(format, inputs, levels, scales, zeros, input_order=order)


def _repack_portion(
    outline: QuantizedTensor, levels: PackedLevels, portion: Portion, repack: Repack
) -> QuantizedTensor:
    """Return a portion of a matrix, with its levels filled in, on the device where `repack` leaves them.

    Only that portion is repacked, unless the inputs are out of order. Then each block has some of the portion's.
    """
    format, order = outline.format, outline.input_order
    repacked_portion = portion if order is None else portion.outputs
    own, rows = levels.select(repacked_portion, format.block_size)
    words = _repack_stack(own, format, order, repack)
    weight = replace(select(outline, repacked_portion), levels=words[rows]).moved_to(words.device)
    return select_inputs(weight, portion.inputs) if order is not None and portion.inputs else weight


def _repack_stack(levels: PackedLevels, format: WeightFormat, order: Tensor | None, repack: Repack) -> Tensor:
    """Repack a matrix, or a stack's matrices one at a time, to keep the copies small."""
    if levels.words.ndim <= 2:
        return repack(levels, format, order)
    matrices = (_repack_stack(replace(levels, words=words), format, order, repack) for words in levels.words)
    first = next(matrices)  # which shows the stack's width and device
    stack = first.new_empty(len(levels.words), *first.shape)
    for index, matrix in enumerate(chain([first], matrices)):
        stack[index] = matrix
    return stack


def select(weight: QuantizedTensor, portion: Portion) -> QuantizedTensor:
    """Return a portion of a matrix, with no weight changed."""
    selected = weight.map(portion.outputs.of)
    return select_inputs(selected, portion.inputs) if portion.inputs else selected


def _input_order(group_of_input: Tensor, sizes: Tensor, padded_sizes: Tensor) -> Tensor | None:
    """Return the inputs sorted by group, with -1 for each group's padding, or None if that moves none of them."""
    inputs = len(group_of_input)
    sorted_groups, sorted_inputs = group_of_input.sort(stable=True)
    padding_before = (padded_sizes - sizes).cumsum(0) - (padded_sizes - sizes)
    order = torch.full([int(padded_sizes.sum())], -1, dtype=torch.int32)
    order[torch.arange(inputs) + padding_before[sorted_groups]] = sorted_inputs.int()
    return None if torch.equal(order[:inputs], torch.arange(inputs, dtype=torch.int32)) else order


def _arrange(levels: Tensor, format: WeightFormat, input_order: Tensor | None) -> Tensor:
    """Pack levels in `input_order`, with zeros for the padding."""
    if input_order is None:
        arranged = functional.pad(levels, (0, -levels.shape[-1] % format.block_size))
    else:
        arranged = functional.pad(levels, (0, 1))[..., input_order]
    return pack_levels(arranged.to(torch.int8), format)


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
    first_bits = torch.arange(count, device=words.device) * bits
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
