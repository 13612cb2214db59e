"""The Triton kernel for a mixture of experts: one grouped matrix product over rows that are sorted by expert.

Every shape depends only on the number of rows, and nothing waits for the device, so a CUDA graph can capture it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.quantized_linear import arrange_inputs, choose_block, load_weights, weight_arguments
from utilities.quantization.formats import Projection


class Grouping(NamedTuple):
    """A step's choices, sorted by expert. Choice `row * top_k + k` is the kth expert that the row chose."""

    choices: Tensor  # [rows * top_k]
    bounds: Tensor  # [experts + 1]: where each expert's choices begin


def group_by_expert(chosen: Tensor, experts: int) -> Grouping:
    """Sort the choices in `chosen`, which holds the experts of each row as [rows, top_k]."""
    sorted_experts, choices = chosen.flatten().sort()
    return Grouping(choices, torch.searchsorted(sorted_experts, torch.arange(experts + 1, device=chosen.device)))


def grouped_linear(x: Tensor, stacked: Projection, grouping: Grouping, gpu: GpuInfo) -> Tensor:
    """Multiply each choice by its expert's matrix, and return [choices, outputs].

    `stacked` holds the experts' matrices one below the other. `x` has a row for each token, or for each choice.
    """
    choices, experts = len(grouping.choices), len(grouping.bounds) - 1
    x, outputs = arrange_inputs(x, stacked.weight), len(stacked.weight) // experts
    out = x.new_empty(choices, outputs)
    rows, columns, depth = choose_block(choices // experts, x.itemsize, gpu)
    max_blocks = choices // rows + min(experts, choices)  # each expert in use may have one block that is not full
    tensors, constants = weight_arguments(stacked.weight)
    grouped_linear_kernel[max_blocks, triton.cdiv(outputs, columns)](
        x, *tensors, stacked.bias, grouping.choices, grouping.bounds, out, outputs, x.stride(0), EXPERTS=experts,
        CHOICES_PER_ROW=choices // len(x), INPUTS=x.shape[1], **constants,
        BLOCK_EXPERTS=triton.next_power_of_2(experts), BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, BLOCK_DEPTH=depth,
    )  # fmt: skip
    return out


@triton.jit
def grouped_linear_kernel(
    x, weights, scales, zeros, mins, group_scales, group_mins, bias, choices, bounds, out, outputs, x_stride,
    EXPERTS: tl.constexpr, CHOICES_PER_ROW: tl.constexpr, INPUTS: tl.constexpr,
    DEPTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SCALED: tl.constexpr, ZERO: tl.constexpr,
    CODEBOOK: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one block of columns for one block of an expert's choices. The blocks are numbered expert by expert."""
    every_expert = tl.arange(0, BLOCK_EXPERTS)
    exists = every_expert < EXPERTS
    lengths = tl.load(bounds + every_expert + 1, exists, 0) - tl.load(bounds + every_expert, exists, 0)
    block_counts = (lengths + BLOCK_ROWS - 1) // BLOCK_ROWS
    is_earlier = tl.cumsum(block_counts, 0) <= tl.program_id(0)
    expert = tl.sum(tl.where(is_earlier, 1, 0))
    if expert >= EXPERTS:  # the grid has room for the worst case
        return
    block = tl.program_id(0) - tl.sum(tl.where(is_earlier, block_counts, 0))

    position = tl.load(bounds + expert) + block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    live_rows = position < tl.load(bounds + expert + 1)
    choice = tl.load(choices + position, live_rows, 0)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    weight_row = expert.to(tl.int64) * outputs + column
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first in range(0, INPUTS, BLOCK_DEPTH):
        k = first + tl.arange(0, BLOCK_DEPTH)[None, :]
        left = tl.load(x + choice // CHOICES_PER_ROW * x_stride + k, live_rows & (k < INPUTS), 0.0)
        right = load_weights(
            weights, scales, zeros, mins, group_scales, group_mins, weight_row, column < outputs, first,
            DEPTH, BITS, GROUP, SCALED, ZERO, CODEBOOK, BLOCK_COLUMNS, BLOCK_DEPTH,
        )  # fmt: skip
        sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + weight_row, column < outputs, 0.0)[None, :]
    tl.store(out + choice * outputs + column[None, :], sums, live_rows & (column[None, :] < outputs))
