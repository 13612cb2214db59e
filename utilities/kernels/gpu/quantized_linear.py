"""The Triton kernel for quantized weights. They cross the memory bus packed, and are widened in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo
from utilities.kernels.gpu.tiling import TENSOR_CORE_ROWS
from utilities.quantization.formats import CODEBOOKS, QuantizedTensor, Weight

# Rows, columns and depth. With few rows memory is the limit, and narrow blocks make enough programs to saturate it.
DECODING_BLOCK = (TENSOR_CORE_ROWS, 32, 256)
PREFILLING_BLOCK = (64, 128, 64)
BLOCK_WITHOUT_TENSOR_CORES = (TENSOR_CORE_ROWS, 32, 32)
# Triton 3.2 aborts if it is to load a block of three dimensions ahead of its use.
CAN_PIPELINE_GROUPS = not triton.__version__.startswith("3.2.")


def choose_block(rows: int, element_bytes: int, gpu: GpuInfo) -> tuple[int, int, int]:
    """Return the rows, columns and depth of one program's block, for a product with this many rows."""
    if gpu.capability < AMPERE or element_bytes > 2:
        return BLOCK_WITHOUT_TENSOR_CORES
    return DECODING_BLOCK if rows <= 2 * TENSOR_CORE_ROWS else PREFILLING_BLOCK


def quantized_linear(x: Tensor, weight: QuantizedTensor, bias: Tensor | None, gpu: GpuInfo) -> Tensor:
    """Return `x @ weight.T + bias`."""
    x, outputs = arrange_inputs(x, weight), len(weight)
    out = x.new_empty(len(x), outputs)
    rows, columns, depth = choose_block(len(x), x.itemsize, gpu)
    tensors, constants = weight_arguments(weight)
    quantized_linear_kernel[triton.cdiv(len(x), rows), triton.cdiv(outputs, columns)](
        x, *tensors, bias, out, len(x), outputs, x.stride(0), INPUTS=x.shape[1], **constants,
        BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, BLOCK_DEPTH=depth,
    )  # fmt: skip
    return out


def arrange_inputs(x: Tensor, weight: Weight) -> Tensor:
    """Scale and reorder the columns of `x`, if the weight's levels call for that."""
    if isinstance(weight, QuantizedTensor):
        if weight.input_scales is not None:
            x = (x * weight.input_scales).to(x.dtype)
        if weight.input_order is not None:
            x = functional.pad(x, (0, 1))[:, weight.input_order]  # the order's -1 takes the added column of zeros
    return x


def weight_arguments(weight: Weight) -> tuple[list[Tensor | None], dict[str, Any]]:
    """Return the tensors and the constants that describe a matrix to `load_weights`."""
    if isinstance(weight, Tensor):
        unused = dict.fromkeys(("BITS", "GROUP", "SCALED", "ZERO", "CODEBOOK"), 0)
        return [weight, *[None] * 5], {"DEPTH": weight.shape[1], **unused}
    format = weight.format
    levels = weight.levels.view(torch.int8 if format.bits == 8 else torch.uint8)
    tensors = [levels, weight.scales, weight.zeros, weight.mins, weight.group_scales, weight.group_mins]
    sizes = {"DEPTH": weight.depth, "BITS": format.bits, "GROUP": format.group_size, "SCALED": format.block_size}
    table = CODEBOOKS[format.codebook] if format.codebook else ()
    codebook = int.from_bytes(bytes(level % 256 for level in table), "little")
    return tensors, sizes | {"ZERO": format.zero, "CODEBOOK": codebook, "num_stages": 3 if CAN_PIPELINE_GROUPS else 1}


@triton.jit(do_not_specialize=["rows"])
def quantized_linear_kernel(
    x, weights, scales, zeros, mins, group_scales, group_mins, bias, out, rows, outputs, x_stride, INPUTS: tl.constexpr,
    DEPTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SCALED: tl.constexpr, ZERO: tl.constexpr,
    CODEBOOK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one block of the output. Neighbouring programs read the same weights, so most reads hit the cache."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)  # a head can pass 2 GiB
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first in range(0, INPUTS, BLOCK_DEPTH):
        k = first + tl.arange(0, BLOCK_DEPTH)[None, :]
        left = tl.load(x + row * x_stride + k, (row < rows) & (k < INPUTS), 0.0)
        right = load_weights(
            weights, scales, zeros, mins, group_scales, group_mins, column, column < outputs, first,
            DEPTH, BITS, GROUP, SCALED, ZERO, CODEBOOK, BLOCK_COLUMNS, BLOCK_DEPTH,
        )  # fmt: skip
        sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, column < outputs, 0.0)[None, :]
    tl.store(out + row.to(tl.int64) * outputs + column[None, :], sums, (row < rows) & (column[None, :] < outputs))


@triton.jit
def load_weights(
    weights, scales, zeros, mins, group_scales, group_mins, weight_row, live, first,
    DEPTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SCALED: tl.constexpr, ZERO: tl.constexpr,
    CODEBOOK: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Load [BLOCK_COLUMNS, BLOCK_DEPTH] weights from step `first` on. `SCALED` is how many share one of `scales`.

    quantization/formats.py has the meaning of the tensors. All but `weights` are None for floating point.
    """
    if scales is None:
        k = first + tl.arange(0, BLOCK_DEPTH)[None, :]
        values = tl.load(weights + weight_row[:, None] * DEPTH + k, live[:, None] & (k < DEPTH), 0.0)
    else:
        in_row = first // GROUP + tl.arange(0, BLOCK_DEPTH // GROUP)[None, :, None]
        exists = live[:, None, None] & (in_row < DEPTH // GROUP)
        group = weight_row[:, None, None] * (DEPTH // GROUP) + in_row  # [BLOCK_COLUMNS, groups, 1]
        block = weight_row[:, None, None] * (DEPTH // SCALED) + in_row // (SCALED // GROUP)
        scale = tl.load(scales + block, exists, 0.0).to(tl.float32)
        if group_scales is not None:
            scale *= tl.load(group_scales + group, exists, 0).to(tl.float32)
        levels = load_levels(weights, group, exists, BITS, GROUP, BLOCK_COLUMNS, BLOCK_DEPTH // GROUP)
        if CODEBOOK != 0:
            levels = look_up(levels, CODEBOOK)
        levels = levels.to(tl.float32)
        if mins is not None:
            offset = tl.load(mins + block, exists, 0.0).to(tl.float32)
            if group_mins is not None:
                offset *= tl.load(group_mins + group, exists, 0).to(tl.float32)
            by_group = levels * scale - offset
        elif zeros is not None:
            by_group = (levels - tl.load(zeros + block, exists, 0).to(tl.float32)) * scale
        else:
            by_group = (levels - ZERO) * scale
        values = tl.reshape(by_group, [BLOCK_COLUMNS, BLOCK_DEPTH])
    return values


@triton.jit
def look_up(codes, CODEBOOK: tl.constexpr):
    """Return each code's level. `CODEBOOK` is one number with a byte for each, so no lookup goes to memory."""
    word = tl.full(codes.shape, CODEBOOK & 0xFFFFFFFF, tl.uint32)
    for index in tl.static_range(1, 4):
        word = tl.where(codes >= 4 * index, tl.full(codes.shape, CODEBOOK >> 32 * index & 0xFFFFFFFF, tl.uint32), word)
    return word.to(tl.int32, bitcast=True) << 24 - (codes & 3) * 8 >> 24


@triton.jit
def load_levels(
    weights, group, exists, BITS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr
):
    """Return the levels of these groups, [COLUMNS, GROUPS, GROUP], from the bytes that `pack_levels` describes."""
    start = weights + group * (GROUP * BITS // 8)
    if BITS == 8:
        levels = tl.load(start + tl.arange(0, GROUP)[None, None, :], exists, 0)
    else:
        nibbles = tl.load(start + tl.arange(0, GROUP // 2)[None, None, :], exists, 0)
        halves = tl.permute(tl.join(nibbles & 15, nibbles >> 4), (0, 1, 3, 2))
        levels = tl.reshape(halves, [COLUMNS, GROUPS, GROUP]).to(tl.int32)
        if BITS > 4:
            member = tl.arange(0, GROUP)[None, None, :]
            high = tl.load((start + GROUP // 2).to(tl.pointer_type(tl.int32)), exists, 0)
            levels |= (high >> (member % 4 * 8 + member // 4 * (BITS - 4)) & (1 << BITS - 4) - 1) << 4
    return levels
