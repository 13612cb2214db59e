"""The Triton kernel that multiplies by quantized weights, and by a mixture's experts.

Quantized weights cross the memory bus packed, and are widened in registers. They are the left operand, since tensor
cores take that one from registers, and can take a right one that is as narrow as a small batch.

A product with too few tiles to fill the GPU is split along its inputs (split-K). A second kernel adds the parts in a
fixed order, so the result is the same every time, and no program waits for another.
"""

import logging
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.packing import DeviceWeight, PackedMatrix
from utilities.kernels.gpu.product_tiles import Product, choose_product_tile, round_rows
from utilities.kernels.gpu.unpacking import format_constants, load_slab

logger = logging.getLogger(__name__)

SUMMED_PARTS = 8
SUMMED_COLUMNS = 256
NOT_QUANTIZED = dict.fromkeys(("KIND", "BITS", "TABLE", "SHIFT", "GAIN", "UNIT", "START", "BLOCKS", "GROUPS"), 0)


class Grouping(NamedTuple):
    """A step's choices, sorted by expert. Choice `row * top_k + k` is the kth expert that the row chose."""

    choices: Tensor  # [rows * top_k]
    bounds: Tensor  # [experts + 1]: where each expert's choices begin


def multiply(
    x: Tensor,
    weight: DeviceWeight,
    bias: Tensor | None,
    gpu: GpuInfo,
    grouping: Grouping | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias`, in `dtype` or else in the type of `x`.

    With a `grouping`, `weight` holds the experts' matrices one below the other, and the result has a row for each
    choice. `x` may then have one for each token, or for each choice.
    """
    rows, experts = (len(grouping.choices), len(grouping.bounds) - 1) if grouping else (len(x), 1)
    tensors: tuple[Tensor | None, ...]
    constants: dict[str, Any]
    if isinstance(weight, PackedMatrix):
        _warn_of_an_old_triton()
        x, outputs, depth, format = _arrange_inputs(x, weight), weight.outputs, weight.depth, weight.format
        tensors, constants = weight.slabs, format_constants(weight.format, x.dtype)
    else:
        outputs, depth, format = len(weight) // experts, weight.shape[1], None
        tensors, constants = (weight, None, None, None, None), NOT_QUANTIZED
    dtype = dtype or x.dtype
    if not rows:
        return x.new_empty(0, outputs, dtype=dtype)
    in_use = min(experts, rows)
    # Experts are chosen unevenly. A tile for half as many rows again as the mean lets most of them be read once.
    rows_each = round_rows(3 * rows // (2 * in_use) if grouping else rows)
    matrices = min(1 << in_use.bit_length() - 1, experts)
    tile = choose_product_tile(Product(rows_each, outputs, depth, matrices, format, x.dtype), gpu)
    blocks = (rows + in_use * (tile.rows - 1)) // tile.rows  # each matrix may have one that is not full
    out = x.new_empty(rows, tile.splits, outputs, dtype=dtype if tile.splits == 1 else torch.float32)
    product_kernel[blocks * triton.cdiv(outputs, tile.columns), tile.splits](
        x, *tensors, bias, *(grouping or (None, None)), out, rows, x.stride(0), rows // len(x),
        INPUTS=x.shape[1], OUTPUTS=outputs, STORED_DEPTH=depth, EXPERTS=experts,
        BLOCK_EXPERTS=triton.next_power_of_2(experts), **constants,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
        maxnreg=255,  # or else ptxas may spill a few, to fit in one more program
    )  # fmt: skip
    return out[:, 0] if tile.splits == 1 else add_parts(out, dtype)


def add_parts(parts: Tensor, dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
    """Add [rows, parts, columns] over its parts, each times its number in `weights`, which is [rows, parts]."""
    rows, count, columns = parts.shape
    out = parts.new_empty(rows, columns, dtype=dtype)
    sum_kernel[rows, triton.cdiv(columns, SUMMED_COLUMNS)](
        parts, weights, out, count, columns, PARTS=SUMMED_PARTS, COLUMNS=SUMMED_COLUMNS
    )
    return out


def _arrange_inputs(x: Tensor, weight: PackedMatrix) -> Tensor:
    """Scale and reorder the columns of `x`, if the weight's levels call for that."""
    if weight.input_scales is not None:
        x = (x * weight.input_scales).to(x.dtype)
    if weight.input_order is not None:
        x = functional.pad(x, (0, 1))[:, weight.input_order]  # the order's -1 takes the added column of zeros
    return x


@cache  # so that it is said once
def _warn_of_an_old_triton() -> None:
    if triton.__version__.startswith(("3.2.", "3.3.")):
        logger.warning(
            "Triton %s unpacks quantized weights through shared memory, which is slower. Use torch 2.8 or newer.",
            triton.__version__,
        )


@triton.jit(do_not_specialize=["rows", "top_k"])
def product_kernel(
    x, weights, high_bits, scales, group_scales, group_mins, bias, choices, bounds, out, rows, x_stride, top_k,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STORED_DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, TABLE: tl.constexpr, SHIFT: tl.constexpr,
    GAIN: tl.constexpr, UNIT: tl.constexpr, START: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the output, over one split of the inputs.

    The tiles are numbered by expert, then by columns, then by rows. So programs that read the same weights run
    together, and only the first of them waits for the memory. `top_k` is how many choices share a row of `x`.
    """
    column_tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    if choices is None:
        expert, tile, first_row, end_row = 0, tl.program_id(0), 0, rows
    else:
        expert, tile = find_expert(bounds, column_tiles, EXPERTS, BLOCK_EXPERTS, ROWS)
        if expert >= EXPERTS:  # the grid has room for the worst case
            return
        first_row, end_row = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    row_tiles = tl.cdiv(end_row - first_row, ROWS)
    row = first_row + tile % row_tiles * ROWS + tl.arange(0, ROWS)
    live = row < end_row
    x_row = row
    if choices is not None:
        row = tl.load(choices + row, live, 0)
        x_row = row // top_k
    column = tile // row_tiles * COLUMNS + tl.arange(0, COLUMNS)
    place = column if OUTPUTS % COLUMNS == 0 else tl.minimum(column, OUTPUTS - 1)  # so that no load needs a mask
    matrix = tl.cast(expert, tl.int64)

    steps: tl.constexpr = (STORED_DEPTH + DEPTH - 1) // DEPTH
    split, splits = tl.program_id(1), tl.num_programs(1)
    first_step, end_step = steps * split // splits, steps * (split + 1) // splits
    tl.assume(first_step < end_step)  # or else ptxas makes each of Hopper's MMAs wait for the one before
    k = tl.arange(0, DEPTH)
    inputs = x + x_row.to(tl.int64)[None, :] * x_stride + k[:, None]
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(first_step, end_step):
        inside = k < (DEPTH if steps * DEPTH == INPUTS else INPUTS - step * DEPTH)
        right = tl.load(inputs + step * DEPTH, inside[:, None] & live[None, :], 0.0)
        if scales is None:
            start = weights + (matrix * OUTPUTS + place[:, None]) * INPUTS
            left = tl.load(start + step * DEPTH + k[None, :], inside[None, :], 0.0)
        else:
            left = load_slab(
                weights, high_bits, scales, group_scales, group_mins, (matrix * steps + step) * OUTPUTS, place,
                right.dtype, KIND, BITS, TABLE, SHIFT, GAIN, UNIT, START, BLOCKS, GROUPS,
            )  # fmt: skip
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + matrix * OUTPUTS + place).to(tl.float32), 0.0)[:, None]
    results = out + (row.to(tl.int64)[None, :] * splits + split) * OUTPUTS + column[:, None]
    tl.store(results, sums, live[None, :] & (column[:, None] < OUTPUTS))


@triton.jit
def find_expert(bounds, column_tiles, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Return this program's expert, and which of that expert's tiles it has."""
    expert = tl.arange(0, BLOCK_EXPERTS)
    lengths = tl.load(bounds + expert + 1, expert < EXPERTS, 0) - tl.load(bounds + expert, expert < EXPERTS, 0)
    tiles = (lengths + ROWS - 1) // ROWS * column_tiles
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    return tl.sum(tl.where(is_earlier, 1, 0)), tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))


@triton.jit(do_not_specialize=["count"])
def sum_kernel(parts, weights, out, count, columns, PARTS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, count, PARTS):
        for offset in tl.static_range(PARTS):  # unrolled, so that the loads are under way together
            part, exists = row * count + first + offset, first + offset < count
            values = tl.load(parts + part * columns + column, column < tl.where(exists, columns, 0), 0.0).to(tl.float32)
            sums += values if weights is None else values * tl.load(weights + part, exists, 0.0)
    tl.store(out + row * columns + column, sums, column < columns)
