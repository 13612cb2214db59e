"""The Triton kernels for LoRA. A span of rows finds its weights by an address, so one graph serves any adapters."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo
from utilities.kernels.gpu.tiling import TENSOR_CORE_ROWS
from utilities.kernels.gpu.tuning import choose_tile
from utilities.kernels.interface import MAX_SLOT_RANK, SLOTS_PER_EXPERT

SLOT_BYTES = 24  # of an adapter's table
MAX_SPLITS = 16  # of the inputs of `down`
MAX_SPLIT_ROWS = 4096  # the rows of all splits together, beyond which their sums would cost more than they save
RANK_PROGRAMS = 4  # that share a wide adapter's rank

ROWS = tl.constexpr(TENSOR_CORE_ROWS)
RANKS = tl.constexpr(16)  # at a time
MAX_RANK = tl.constexpr(MAX_SLOT_RANK)


class DeviceAdapter:
    """A LoRA adapter on the device. `address` points at its table of each slot's rank, `down` and `up`.

    `up` is stored transposed, so that the rows of both matrices are aligned whatever the rank.
    """

    def __init__(self, lora_slots: Iterable[tuple[Tensor, Tensor] | None], device: torch.device) -> None:
        # These keep alive what the table points at.
        self._slots = [slot and (slot[0].contiguous(), slot[1].T.contiguous()) for slot in lora_slots]
        entries = [
            (len(slot[0]), slot[0].data_ptr(), slot[1].data_ptr()) if slot else (0, 0, 0) for slot in self._slots
        ]
        self._table = torch.tensor(entries, dtype=torch.int64, device=device)
        self.address = self._table.data_ptr()


@dataclass(frozen=True)
class Lora:
    """A problem for these kernels, as a table of tuned tiles names it."""

    inputs: int
    outputs: int
    element_bytes: int


@dataclass(frozen=True)
class LoraTile:
    inputs: int  # that a program of `down` takes at a time
    outputs: int  # of a program of `up`
    programs_per_multiprocessor: int  # at most. Each goes through several spans, since most of a graph's are padding


def add_lora(x: Tensor, y: Tensor, spans: Tensor, lora_slot: int, gpu: GpuInfo) -> None:
    """Add `x @ down.T @ up.T` to `y`, with each row's own adapter.

    `spans` is int64 [spans, 3]: the first row, the number of rows, and the address of their adapter's table. A rank is
    too small to give many programs, so the inputs are split too, and the second kernel adds up the splits in order.
    """
    (rows, inputs), outputs = x.shape, y.shape[1]
    tile = _choose_tile(Lora(inputs, outputs, x.itemsize), gpu)
    programs = tile.programs_per_multiprocessor * gpu.multiprocessors
    blocks = triton.cdiv(inputs, tile.inputs)
    split_blocks = triton.cdiv(blocks, min(max(MAX_SPLIT_ROWS // rows, 1), MAX_SPLITS))
    splits = triton.cdiv(blocks, split_blocks)
    sums = x.new_empty(rows, splits, MAX_SLOT_RANK, dtype=torch.float32)

    def grid(*others: int) -> tuple[int, ...]:
        return min(triton.cdiv(programs, math.prod(others)), len(spans)), *others

    down_kernel[grid(splits, min(RANK_PROGRAMS, gpu.multiprocessors))](
        x, sums, spans, len(spans), lora_slot, x.stride(0), split_blocks, INPUTS=inputs, BLOCK=tile.inputs
    )
    up_kernel[grid(triton.cdiv(outputs, tile.outputs))](
        x, sums, y, spans, len(spans), lora_slot, y.stride(0), splits,
        OUTPUTS=outputs, BLOCK=tile.outputs, SPLITS=MAX_SPLITS, num_stages=1,
    )  # fmt: skip


def _choose_tile(problem: Lora, gpu: GpuInfo) -> LoraTile:
    uses_tensor_cores = gpu.capability >= AMPERE and problem.element_bytes == 2
    default = LoraTile(128 if uses_tensor_cores else 64, 128, 16)
    changes = [{"programs_per_multiprocessor": 4}, {"outputs": 256}, {"outputs": 64}, {"inputs": 256}]
    return choose_tile(problem, default, (replace(default, **change) for change in changes), gpu)


def spans_of_choices(spans: Tensor, chosen: Tensor) -> Tensor:
    """Return a span for each expert that a row has chosen, whose address is moved on by two slots for each expert."""
    first, length, address = spans.unbind(1)
    row = torch.arange(len(chosen), device=chosen.device)[:, None]
    of_row = torch.where((row >= first) & (row < first + length), address, 0).sum(1, keepdim=True)
    choice = torch.arange(chosen.numel(), device=chosen.device).view_as(chosen)
    has_adapter = (of_row != 0).long().expand_as(chosen)
    return torch.stack([choice, has_adapter, of_row + SLOTS_PER_EXPERT * SLOT_BYTES * chosen], dim=-1).flatten(0, 1)


@triton.jit(do_not_specialize=["span_count", "lora_slot", "split_blocks"])
def down_kernel(
    x, sums, spans, span_count, lora_slot, x_stride, split_blocks, INPUTS: tl.constexpr, BLOCK: tl.constexpr
):
    """Multiply one split of the inputs by some rows of `down`, for a few spans."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    begin, end = split * split_blocks * BLOCK, tl.minimum((split + 1) * split_blocks * BLOCK, INPUTS)
    lane = tl.arange(0, ROWS)[:, None]
    for span in range(tl.program_id(0), span_count, tl.num_programs(0)):
        rows = tl.load(spans + span * 3 + 1).to(tl.int32)
        if rows > 0:
            first_row = tl.load(spans + span * 3)
            entry = tl.load(spans + span * 3 + 2).to(tl.pointer_type(tl.int64)) + lora_slot * 3
            rank = tl.load(entry).to(tl.int32)
            down = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(x.dtype.element_ty)), 16)  # [rank, INPUTS]
            inputs = x + first_row * x_stride + lane * x_stride
            parts = sums + (first_row * splits + split) * MAX_RANK + lane * splits * MAX_RANK
            for first_rank in range(tl.program_id(2) * RANKS, rank, tl.num_programs(2) * RANKS):
                column = first_rank + tl.arange(0, RANKS)[None, :]
                total = tl.full([ROWS, RANKS], 0, tl.float32)
                for first in range(begin, end, BLOCK):
                    k = first + tl.arange(0, BLOCK)
                    left = tl.load(inputs + k[None, :], (lane < rows) & (k[None, :] < INPUTS), 0.0)
                    right = tl.load(down + column * INPUTS + k[:, None], (column < rank) & (k[:, None] < INPUTS), 0.0)
                    total = tl.dot(left, right, total, input_precision="ieee")
                tl.store(parts + column, total, lane < rows)  # zeros past the rank


@triton.jit(do_not_specialize=["span_count", "lora_slot", "splits"])
def up_kernel(
    x, sums, y, spans, span_count, lora_slot, y_stride, splits,
    OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Add up the splits, multiply them by one block of columns of `up`, and add that to `y`, for a few spans.

    `x` only gives the weights' type. That of `y` may be wider, as a router's logits are.
    """
    lane, column = tl.arange(0, ROWS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    split = tl.arange(0, SPLITS)[:, None, None]
    for span in range(tl.program_id(0), span_count, tl.num_programs(0)):
        rows = tl.load(spans + span * 3 + 1).to(tl.int32)
        if rows > 0:
            first_row = tl.load(spans + span * 3)
            entry = tl.load(spans + span * 3 + 2).to(tl.pointer_type(tl.int64)) + lora_slot * 3
            rank = tl.load(entry).to(tl.int32)
            up = tl.multiple_of(tl.load(entry + 2).to(tl.pointer_type(x.dtype.element_ty)), 16)  # [rank, OUTPUTS]
            parts = sums + first_row * splits * MAX_RANK + (lane[None, :, :] * splits + split) * MAX_RANK
            outputs = y + first_row * y_stride + (lane * y_stride + column)
            live = (lane < tl.where(rank > 0, rows, 0)) & (column < OUTPUTS)
            total = tl.load(outputs, live, 0.0).to(tl.float32)
            for first_rank in range(0, rank, RANKS):
                k = first_rank + tl.arange(0, RANKS)
                left = tl.sum(tl.load(parts + k[None, None, :], (split < splits) & (lane < rows)[None, :, :], 0.0), 0)
                right = tl.load(up + k[:, None] * OUTPUTS + column, (k[:, None] < rank) & (column < OUTPUTS), 0.0)
                total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
            tl.store(outputs, total, live)
