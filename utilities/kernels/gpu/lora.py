"""The Triton kernel for LoRA. A span of rows finds its weights by an address, so one graph serves any adapters."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu.tiling import TENSOR_CORE_ROWS
from utilities.kernels.interface import MAX_SLOT_RANK, SLOTS_PER_EXPERT

REDUCING_BLOCK = (32, 64)  # columns and depth
EXPANDING_BLOCK = (128, 16)
SLOT_BYTES = 24  # of an adapter's table


def add_lora(x: Tensor, y: Tensor, spans: Tensor, lora_slot: int) -> None:
    """Add `x @ down.T @ up.T` to `y`, with each row's own adapter.

    `spans` is int64 [spans, 3]: the first row, the number of rows, and the address of their adapter's table.
    """
    reduced = x.new_empty(len(x), MAX_SLOT_RANK)
    for source, out, expands in [(x, reduced, False), (reduced, y, True)]:
        columns, depth = EXPANDING_BLOCK if expands else REDUCING_BLOCK
        lora_kernel[len(spans), triton.cdiv(out.shape[1], columns)](
            source, out, spans, lora_slot, source.stride(0), out.stride(0),
            FULL=(y if expands else x).shape[1], EXPANDS=expands,
            BLOCK_ROWS=TENSOR_CORE_ROWS, BLOCK_COLUMNS=columns, BLOCK_DEPTH=depth,
        )  # fmt: skip


def spans_of_choices(spans: Tensor, chosen: Tensor) -> Tensor:
    """Return a span for each expert that a row has chosen, whose address is moved on by two slots for each expert."""
    first, length, address = spans.unbind(1)
    row = torch.arange(len(chosen), device=chosen.device)[:, None]
    of_row = torch.where((row >= first) & (row < first + length), address, 0).sum(1, keepdim=True)
    choice = torch.arange(chosen.numel(), device=chosen.device).view_as(chosen)
    has_adapter = (of_row != 0).long().expand_as(chosen)
    return torch.stack([choice, has_adapter, of_row + SLOTS_PER_EXPERT * SLOT_BYTES * chosen], dim=-1).flatten(0, 1)


@triton.jit(do_not_specialize=["lora_slot"])
def lora_kernel(
    x, out, spans, lora_slot, x_stride, out_stride, FULL: tl.constexpr, EXPANDS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Reduce FULL columns to the rank, or expand the rank to FULL, for one span and one block of columns."""
    span, first_column = spans + tl.program_id(0) * 3, tl.program_id(1) * BLOCK_COLUMNS
    rows = tl.load(span + 1)
    if rows == 0:  # a graph's padding
        return
    entry = tl.load(span + 2).to(tl.pointer_type(tl.int64)) + lora_slot * 3  # rank, down's address, up's address
    rank = tl.load(entry).to(tl.int32)
    depth, width = (rank, FULL) if EXPANDS else (FULL, rank)
    if (rank == 0) | (first_column >= width):
        return
    MATRIX: tl.constexpr = 2 if EXPANDS else 1  # not `1 + EXPANDS`: Triton 3.2 widens a true flag to -1
    weights = tl.load(entry + MATRIX).to(tl.pointer_type(x.dtype.element_ty))  # [width, depth]

    lane, column = tl.arange(0, BLOCK_ROWS)[:, None], first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
    row, live = tl.load(span) + lane, (lane < rows) & (column < width)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    if EXPANDS:
        sums += tl.load(out + row * out_stride + column, live, 0.0)
    for first in range(0, depth, BLOCK_DEPTH):
        k = first + tl.arange(0, BLOCK_DEPTH)
        left = tl.load(x + row * x_stride + k[None, :], (lane < rows) & (k[None, :] < depth), 0.0)
        right = tl.load(weights + column * depth + k[:, None], (column < width) & (k[:, None] < depth), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + row * out_stride + column, sums, live)
