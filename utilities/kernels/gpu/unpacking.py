"""Widen a `PackedMatrix` in registers, two weights to an instruction.

No weight goes through a conversion. Its bits are put among the low bits of a 16-bit float, where they make a tiny
number: its level, times a power of two. One exact multiply-add scales that up and subtracts the zero, and a second
applies the scale.

Triton keeps this in registers only while it is made of loads, constants, views and elementwise operations. A
`tl.arange` among the values, or a scalar that is not a literal, would send every weight through shared memory.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu import packing
from utilities.kernels.gpu.gpu_info import interpreter_is_on
from utilities.kernels.gpu.packing import PackedMatrix
from utilities.quantization.formats import CODEBOOKS, WeightFormat

SLAB = tl.constexpr(packing.SLAB)
THREADS = tl.constexpr(packing.THREADS)
BOTH = tl.constexpr(0x10001)  # times a 16-bit number, it is that number in both halves of a word
LOOKED_UP_ROWS = 8
HAS_ASSEMBLY = tl.constexpr(not interpreter_is_on())


@cache
def format_constants(format: WeightFormat, dtype: torch.dtype) -> dict[str, Any]:
    """Return the constants that tell `load_slab` how to widen a format to this type."""
    # `gain` is the largest power of two that the type holds, and so lifts its subnormal numbers the furthest.
    narrow, mantissa, gain = (dtype, 7, 2.0**127) if dtype == torch.bfloat16 else (torch.float16, 10, 2.0**15)
    table = CODEBOOKS["iq4"] if format.codebook == "iq4" else ()
    bits = 8 if table else format.bits
    if format.codebook and not table:  # E2M1 or E4M3, whose exponent and mantissa go where the wider float has its own
        kind, shift, zero, unit = "floats", mantissa - (bits // 2 - 1), 0, 1.0
        gain *= 1 if bits == 4 else 2.0**-15  # which leaves twice an E2M1, or an E4M3 over `FP8_GAIN`: their levels
    else:
        kind = "mins" if format.has_mins else "zeros" if format.has_zeros else "integers"
        # With mins, counting from the middle keeps both terms, and so their rounding errors, as small as the weight.
        zero = 1 << bits - 1 if bits == 8 or format.has_mins else format.zero
        # fp16's levels go as high as they can, or the scale would have to make up for more than it has room for.
        shift = 0 if narrow == torch.bfloat16 else mantissa + 1 - bits
        unit = 2.0 ** (shift + 1 - mantissa)

    def in_both_halves(number: float) -> int:
        return int(torch.full([2], number, dtype=narrow).view(torch.int32)) % (1 << 32)

    return {
        "KIND": kind,
        "BITS": format.bits,
        "TABLE": int.from_bytes(bytes(level + zero for level in table), "little"),  # a byte for each code, or 0
        "SHIFT": shift,  # where a level goes in its 16 bits
        "GAIN": in_both_halves(gain),
        "UNIT": unit,  # what a level of 1 comes to, after the shift and the gain
        "START": in_both_halves(-zero * unit),  # subtracts the zero, where no block has its own
        "BLOCKS": max(packing.SLAB // format.block_size, 1),
        "GROUPS": packing.SLAB // format.group_size,
    }


def look_up_rows(rows: Tensor, table: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """Return the weights of these outputs, as [rows, inputs]."""
    out = torch.empty(len(rows), table.depth, dtype=dtype, device=rows.device)
    look_up_kernel[triton.cdiv(len(rows), LOOKED_UP_ROWS), table.depth // packing.SLAB](
        rows.contiguous(), *table.slabs, out, len(rows), OUTPUTS=table.outputs, ROWS=LOOKED_UP_ROWS,
        **format_constants(table.format, torch.float32),
    )  # fmt: skip
    order = table.input_order  # whose padding sorts first
    out = out[:, : table.inputs] if order is None else out[:, order.argsort()[len(order) - table.inputs :]]
    return out if table.input_scales is None else (out * table.input_scales).to(dtype)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows"])
def look_up_kernel(
    rows, levels, high_bits, scales, group_scales, group_mins, out, count, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
    KIND: tl.constexpr, BITS: tl.constexpr, TABLE: tl.constexpr, SHIFT: tl.constexpr, GAIN: tl.constexpr,
    UNIT: tl.constexpr, START: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Widen one slab of a few rows."""
    index, slab = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1).to(tl.int64)
    weights = load_slab(
        levels, high_bits, scales, group_scales, group_mins, slab * OUTPUTS, tl.load(rows + index, index < count, 0),
        tl.float32, KIND, BITS, TABLE, SHIFT, GAIN, UNIT, START, BLOCKS, GROUPS,
    )  # fmt: skip
    start = (index.to(tl.int64) * tl.num_programs(1) + slab) * SLAB
    tl.store(out + start[:, None] + tl.arange(0, SLAB)[None, :], weights, index[:, None] < count)


@triton.jit
def load_slab(
    levels, high_bits, scales, group_scales, group_mins, first, place, dtype: tl.constexpr,
    KIND: tl.constexpr, BITS: tl.constexpr, TABLE: tl.constexpr, SHIFT: tl.constexpr, GAIN: tl.constexpr,
    UNIT: tl.constexpr, START: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Return one slab of some outputs' weights, [outputs, SLAB].

    `first + place` counts through a tensor's first three dimensions. A slab has `BLOCKS` scales and `GROUPS` groups.
    """
    is_bf16: tl.constexpr = dtype == tl.bfloat16
    codes = load_plane(levels, first, place, 8 if BITS == 8 else 4)
    if high_bits is not None:
        codes |= load_plane(high_bits, first, place, BITS - 4) << 4
    if TABLE != 0:
        codes = decode(codes, TABLE)
    if KIND == "floats":
        sign: tl.constexpr = 1 << BITS - 1
        codes = (codes & (sign - 1) * BOTH) << SHIFT | (codes & sign * BOTH) << 16 - BITS
    else:
        codes <<= SHIFT
    scale, beside = load_scales(scales, first, place, BLOCKS, KIND == "mins" or KIND == "zeros")
    scale = times_groups(scale * (1 / UNIT), group_scales, first, place, GROUPS)
    start = as_pairs(beside * -UNIT, is_bf16) if KIND == "zeros" else tl.full(codes.shape, START, tl.uint32)
    pairs = fma_pairs(codes, tl.full(codes.shape, GAIN, tl.uint32), start, is_bf16)
    if KIND == "mins":
        offset = scale * (UNIT * (1 << BITS - 1)) - times_groups(beside, group_mins, first, place, GROUPS)
    if dtype == tl.float32:
        weights = as_floats(pairs, False).to(tl.float32) * spread(scale, SLAB)
        if KIND == "mins":
            weights += spread(offset, SLAB)
    else:
        offsets = as_pairs(offset, is_bf16) if KIND == "mins" else tl.zeros_like(pairs)
        weights = as_floats(fma_pairs(pairs, as_pairs(scale, is_bf16), offsets, is_bf16), is_bf16)
    return weights


@triton.jit
def load_words(tensor, first, place, WIDTH: tl.constexpr):
    return tl.load(tensor + first * WIDTH + (place[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])).to(tl.uint32)


@triton.jit
def load_plane(plane, first, place, BITS: tl.constexpr):
    """Return `BITS` of each of a slab's levels, with a pair to each word."""
    each: tl.constexpr = 2 if BITS == 1 else BITS  # a thread's words
    words = tl.reshape(load_words(plane, first, place, THREADS * each), [place.shape[0], THREADS, each])
    pairs = tl.reshape(tl.permute(words, (0, 2, 1)), [place.shape[0], THREADS * each])
    if BITS == 1:  # its words have a byte for each half
        pairs = pairs & 0xFF | (pairs & 0xFF00) << 8
    for step in tl.static_range(3):
        if each << step < 16:
            pairs = append_shifted(pairs, BITS << step)
    return pairs & ((1 << BITS) - 1) * BOTH


@triton.jit
def append_shifted(words, SHIFT: tl.constexpr):
    """Return each row's words, and after them the same words shifted right."""
    # Triton takes a join of 32-bit numbers as a reason to deal the pairs to the threads in another way.
    both = tl.join(words.to(tl.uint64), (words >> SHIFT).to(tl.uint64)).to(tl.uint32)
    return tl.reshape(tl.permute(both, (0, 2, 1)), [words.shape[0], 2 * words.shape[1]])


@triton.jit
def load_scales(scales, first, place, BLOCKS: tl.constexpr, IN_PAIRS: tl.constexpr):
    """Return in fp32 each block's scale, and the zero or min beside it if they are `IN_PAIRS`."""
    words = load_words(scales, first, place, BLOCKS if IN_PAIRS else (BLOCKS + 1) // 2)
    low, high = as_float(words, False), as_float(words >> 16, False)
    if not IN_PAIRS and BLOCKS > 1:
        low = tl.interleave(low, high)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def times_groups(by_block, by_group, first, place, GROUPS: tl.constexpr):
    """Multiply each block's number by those of its groups, if the format has any."""
    if by_group is not None:
        own = append_shifted(append_shifted(load_words(by_group, first, place, GROUPS // 4), 8), 16).to(tl.int8)
        by_block = spread(by_block, GROUPS) * own.to(tl.float32)
    return by_block


@triton.jit
def decode(codes, TABLE: tl.constexpr):
    """Replace both codes of each pair with their bytes of `TABLE`, which is one number, so nothing is loaded."""
    places = (codes | codes >> 8) & 0x0707
    is_high = (codes >> 3 & BOTH) * 0xFF
    low, high = pick_bytes(places, TABLE & (1 << 64) - 1), pick_bytes(places, TABLE >> 64)
    return low & (is_high ^ 0xFF * BOTH) | high & is_high


@triton.jit
def pick_bytes(places, EIGHT: tl.constexpr):
    """Return words of the four bytes of `EIGHT` that the four lowest nibbles number. Each nibble is below 8."""
    if HAS_ASSEMBLY:
        low, high = tl.full(places.shape, EIGHT & 0xFFFFFFFF, tl.uint32), tl.full(places.shape, EIGHT >> 32, tl.uint32)
        code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        picked = tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, places], tl.uint32, is_pure=True, pack=1)
    else:
        eight, picked = tl.full(places.shape, EIGHT, tl.uint64), tl.zeros_like(places)
        for byte in tl.static_range(4):
            picked |= (eight >> (places >> 4 * byte & 15) * 8 & 0xFF).to(tl.uint32) << 8 * byte
    return picked


@triton.jit
def fma_pairs(pairs, factors, terms, IS_BF16: tl.constexpr):
    """Return `pairs * factors + terms`, for words that hold two 16-bit floats each.

    Given plain code, the assembler swaps each pair before and after, which doubles the work of unpacking. The levels
    come in as subnormal numbers, which these instructions keep as long as they have no `.ftz`.
    """
    if HAS_ASSEMBLY:
        code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if IS_BF16 else "fma.rn.f16x2 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(code, "=r,r,r,r", [pairs, factors, terms], tl.uint32, is_pure=True, pack=1)
    else:
        low = widen(pairs, IS_BF16) * widen(factors, IS_BF16) + widen(terms, IS_BF16)
        high = widen(pairs >> 16, IS_BF16) * widen(factors >> 16, IS_BF16) + widen(terms >> 16, IS_BF16)
        result = as_bits(low, IS_BF16) | as_bits(high, IS_BF16) << 16
    return result


@triton.jit
def spread(numbers, WIDTH: tl.constexpr):
    """Repeat each column until there are `WIDTH`."""
    repeated = tl.broadcast_to(numbers[:, :, None], [numbers.shape[0], numbers.shape[1], WIDTH // numbers.shape[1]])
    return tl.reshape(repeated, [numbers.shape[0], WIDTH])


@triton.jit
def as_pairs(numbers, IS_BF16: tl.constexpr):
    """Return a word for each pair of a slab, with its block's or its group's number in both halves."""
    if HAS_ASSEMBLY and IS_BF16:  # converting two numbers is four times as quick as converting one
        words = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [numbers], tl.uint32, True, pack=1)
    else:
        words = as_bits(numbers, IS_BF16) * BOTH
    return spread(words, SLAB // 2)


@triton.jit
def as_floats(pairs, IS_BF16: tl.constexpr):
    """Read each word as two 16-bit floats. This compiles to nothing."""
    return tl.interleave(as_float(pairs, IS_BF16), as_float(pairs >> 16, IS_BF16))


@triton.jit
def as_float(words, IS_BF16: tl.constexpr):
    """Read each word's low half as a 16-bit float."""
    return words.to(tl.uint16).to(tl.bfloat16 if IS_BF16 else tl.float16, bitcast=True)


@triton.jit
def widen(words, IS_BF16: tl.constexpr):
    """Return in fp32 the 16-bit float in each word's low half."""
    return (words << 16).to(tl.float32, bitcast=True) if IS_BF16 else as_float(words, False).to(tl.float32)


@triton.jit
def as_bits(numbers, IS_BF16: tl.constexpr):
    """Round each number to a 16-bit float, in the low half of a word."""
    if IS_BF16:  # to the nearest even, which the interpreter's own conversion is not
        bits = numbers.to(tl.uint32, bitcast=True)
        bits = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    else:
        bits = numbers.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
    return bits
