"""Read the blocks of GGUF's quantized types as `QuantizedTensor`s, with every weight unchanged.

Each decoder takes bytes, [..., blocks, bytes in a block], and returns the fields of the same name, with one byte for
each level. Those of 2 and 3 bits are held in 4.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from utilities.quantization.formats import MXFP4, NVFP4, W8A8, QuantizedTensor, WeightFormat, from_e8m0, pack_levels

Fields: TypeAlias = dict[str, Tensor]
CHUNK_BYTES = 1 << 20
GPU_CHUNK_BYTES = 1 << 26  # there, launches cost more than the cache saves


class BlockType(NamedTuple):
    format: WeightFormat
    field_bytes: tuple[int, ...]  # the sizes of a block's parts, which are the arguments of `decode`
    decode: Callable[..., Fields]
    our_blocks: int = 1  # how many of the format's blocks it holds


def read_blocks(data: Tensor, block_type: BlockType) -> QuantizedTensor:
    """Convert a tensor's bytes, [..., bytes in a row]."""
    blocks = data.unflatten(-1, (-1, sum(block_type.field_bytes)))
    decoded = block_type.decode(*blocks.split(list(block_type.field_bytes), dim=-1))
    fields = {name: tensor.flatten(-2) for name, tensor in decoded.items()}
    levels = fields["levels"].view(torch.int8)
    fields["levels"] = pack_levels(levels, block_type.format)
    return QuantizedTensor(block_type.format, levels.shape[-1], **fields)


def split_rows(rows: Tensor) -> Sequence[Tensor]:
    """Cut [rows, bytes] into runs so small that the temporaries of decoding one stay in the processor's cache."""
    return torch.split(rows, max((CHUNK_BYTES if rows.is_cpu else GPU_CHUNK_BYTES) // rows.shape[1], 1))


def _fp16(two_bytes: Tensor) -> Tensor:
    return two_bytes.contiguous().view(torch.float16)


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpack ggml's usual order: from each run of bytes, the lowest `bits` of every byte, then the next, and so on."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift for shift in range(0, 8, bits)], dim=-2).flatten(-3) & (1 << bits) - 1


def _q8_0(scale: Tensor, levels: Tensor) -> Fields:
    return {"scales": _fp16(scale), "levels": levels}


def _q4_0(scale: Tensor, nibbles: Tensor) -> Fields:
    return {"scales": _fp16(scale), "levels": _planes(nibbles, 4, run=16)}


def _q4_1(scale: Tensor, lowest: Tensor, nibbles: Tensor) -> Fields:
    return _q4_0(scale, nibbles) | {"mins": -_fp16(lowest)}


def _q5_0(scale: Tensor, high_bits: Tensor, nibbles: Tensor) -> Fields:
    return {"scales": _fp16(scale), "levels": _planes(nibbles, 4, run=16) | _planes(high_bits, 1, run=1) << 4}


def _q5_1(scale: Tensor, lowest: Tensor, high_bits: Tensor, nibbles: Tensor) -> Fields:
    return _q5_0(scale, high_bits, nibbles) | {"mins": -_fp16(lowest)}


def _q2_k(factors: Tensor, levels: Tensor, scale: Tensor, minimum: Tensor) -> Fields:
    by_group = {"group_scales": (factors & 0xF).view(torch.int8), "group_mins": (factors >> 4).view(torch.int8)}
    return {"scales": _fp16(scale), "mins": _fp16(minimum), "levels": _planes(levels, 2, run=32), **by_group}


def _q3_k(high_bits: Tensor, low_bits: Tensor, low_factors: Tensor, high_factors: Tensor, scale: Tensor) -> Fields:
    factors = _planes(low_factors, 4, run=8) | _planes(high_factors, 2, run=4) << 4
    levels = _planes(low_bits, 2, run=32) | _planes(high_bits, 1, run=32) << 2
    return {"scales": _fp16(scale), "group_scales": factors.view(torch.int8) - 32, "levels": levels}


def _q4_k(scale: Tensor, minimum: Tensor, factors: Tensor, nibbles: Tensor) -> Fields:
    # Sixteen factors of 6 bits take 12 bytes. The last four groups borrow their top bits from the first four's bytes.
    first_scales, first_mins, last = factors.chunk(3, dim=-1)
    group_scales = torch.cat([first_scales & 0x3F, last & 0xF | first_scales >> 6 << 4], dim=-1).view(torch.int8)
    group_mins = torch.cat([first_mins & 0x3F, last >> 4 | first_mins >> 6 << 4], dim=-1).view(torch.int8)
    by_group = {"group_scales": group_scales, "group_mins": group_mins}
    return {"scales": _fp16(scale), "mins": _fp16(minimum), "levels": _planes(nibbles, 4, run=32), **by_group}


def _q5_k(scale: Tensor, minimum: Tensor, factors: Tensor, high_bits: Tensor, nibbles: Tensor) -> Fields:
    fields = _q4_k(scale, minimum, factors, nibbles)
    return fields | {"levels": fields["levels"] | _planes(high_bits, 1, run=32) << 4}


def _q6_k(nibbles: Tensor, high_bits: Tensor, factors: Tensor, scale: Tensor) -> Fields:
    levels = _planes(nibbles, 4, run=64) | _planes(high_bits, 2, run=32) << 4
    return {"scales": _fp16(scale), "group_scales": factors.view(torch.int8), "levels": levels}


def _iq4_xs(scale: Tensor, high_factors: Tensor, low_factors: Tensor, nibbles: Tensor) -> Fields:
    factors = _planes(low_factors, 4, run=1) | _planes(high_factors, 2, run=1) << 4
    return _q4_0(scale, nibbles) | {"group_scales": factors.view(torch.int8) - 32}


def _mxfp4(exponent: Tensor, nibbles: Tensor) -> Fields:
    return {"scales": (from_e8m0(exponent) / 2).half(), "levels": _planes(nibbles, 4, run=16)}


def _nvfp4(scales: Tensor, nibbles: Tensor) -> Fields:
    # ggml's 8-bit floats have no sign and no NaN, whose usual bits stand for 0.
    widened = ((scales & 0x7F).short() << 7).view(torch.float16) * 256
    return {"scales": (widened / 2).masked_fill(scales == 0x7F, 0), "levels": _planes(nibbles, 4, run=8)}


BLOCK_TYPES = {
    "Q8_0": BlockType(W8A8, (2, 32), _q8_0),
    "Q4_0": BlockType(WeightFormat(4, 32, zero=8), (2, 16), _q4_0),
    "Q4_1": BlockType(WeightFormat(4, 32, has_mins=True), (2, 2, 16), _q4_1),
    "Q5_0": BlockType(WeightFormat(5, 32, zero=16), (2, 4, 16), _q5_0),
    "Q5_1": BlockType(WeightFormat(5, 32, has_mins=True), (2, 2, 4, 16), _q5_1),
    "Q2_K": BlockType(WeightFormat(4, 256, 16, has_mins=True, has_group_scales=True), (16, 64, 2, 2), _q2_k),
    "Q3_K": BlockType(WeightFormat(4, 256, 16, zero=4, has_group_scales=True), (32, 64, 8, 4, 2), _q3_k),
    "Q4_K": BlockType(WeightFormat(4, 256, has_mins=True, has_group_scales=True), (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(WeightFormat(5, 256, has_mins=True, has_group_scales=True), (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockType(WeightFormat(6, 256, 16, zero=32, has_group_scales=True), (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType(WeightFormat(4, 32, codebook="iq4"), (2, 16), _q4_0),
    "IQ4_XS": BlockType(WeightFormat(4, 256, has_group_scales=True, codebook="iq4"), (2, 2, 4, 128), _iq4_xs),
    "MXFP4": BlockType(MXFP4, (1, 16), _mxfp4),
    "NVFP4": BlockType(NVFP4, (4, 32), _nvfp4, our_blocks=4),
}
