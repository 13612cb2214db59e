"""Share a step's attention evenly between programs, by splitting its long contexts as flash-decoding does.

A CUDA graph fixes the grid, but not what each program does. So once in a step, a kernel reads the contexts' lengths and
writes a list of tasks. A long context among short ones then gets most of the programs, and a short one is not split.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.tiling import Tiling

PLANNED_SPANS = 256  # at a time
MERGED_ELEMENTS = 4096  # that a program holds at a time
MERGERS_PER_TILE = 8  # the programs that merge as many rows as one attended for
LOWEST = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet gives zeros and not NaN
WHOLE = tl.constexpr(-1)  # in place of a split's number
MAX_SPLITS = tl.constexpr(128)  # of one span, since one program merges them
MIN_KEYS_PER_ROW = tl.constexpr(4)  # with fewer, a split would write and merge more bytes than it reads


class Plan(NamedTuple):
    """The tasks for some spans. Both tables end in rows of zeros, which stand for nothing.

    The tasks of the split spans come first, so that the longest work starts first, and so that few need scratch space.
    """

    tasks: Tensor  # [tasks, 4]: the span, its first key, the key after its last, and which split this is, or WHOLE
    split_spans: Tensor  # [spans, 2]: the first task, and the number of tasks
    max_splits: int  # of all spans together


def plan(spans: Tensor, last_seen: Tensor, window: int | None, lookahead: int, tiling: Tiling, gpu: GpuInfo) -> Plan:
    """Divide all the spans' keys into enough equal shares to fill the GPU, and split each span that has more than one.

    There are therefore fewer split spans than shares, and each span has at most one task beyond its whole shares.
    """
    shares = triton.cdiv(tiling.programs_per_multiprocessor * gpu.multiprocessors, tiling.head_blocks)
    tasks = spans.new_zeros(len(spans) + shares - 1, 4)
    split_spans = spans.new_zeros(min(len(spans), shares - 1) + 1, 2)  # with a spare row, since it may not be empty
    plan_kernel[(1,)](
        spans, last_seen if lookahead else None, tasks, split_spans, len(spans), shares, window, lookahead,
        tiling.heads, tiling.keys, PAGE=PAGE_TOKENS, BLOCK=PLANNED_SPANS,
    )  # fmt: skip
    return Plan(tasks, split_spans[:-1], max_splits=shares + len(split_spans) - 1)


@triton.jit(do_not_specialize=["count", "shares", "window", "lookahead", "block_heads", "block_keys"])
def plan_kernel(
    spans, last_seen, tasks, split_spans, count, shares, window, lookahead, block_heads, block_keys,
    PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the tasks in three passes: count all blocks of keys, list the split spans, and list the whole ones."""
    total, next_task, next_split_span = 0, 0, 0
    for stage in tl.static_range(3):
        share = (total + shares - 1) // shares
        for first in range(0, count, BLOCK):
            span = count - 1 - first - tl.arange(0, BLOCK)  # backwards, since a prompt's last spans are its longest
            tokens = tl.load(spans + span * 4 + 1, span >= 0, 0)
            live = tokens > 0
            first_position = tl.load(spans + span * 4 + 2, live, 0)
            begin, end = first_position * 0, first_position + tokens
            if window is not None:
                begin = tl.maximum(first_position + 1 - window, 0) // PAGE * PAGE
            if last_seen is not None:  # no row sees further than the last does
                last_row = tl.load(spans + span * 4, live, 0) + tokens - 1
                end = tl.minimum(tl.load(last_seen + last_row, live, -1) + 1, end + lookahead)
            blocks = (end - begin + block_keys - 1) // block_keys
            own_share = tl.maximum(share, MIN_KEYS_PER_ROW * tokens * block_heads // block_keys)
            splits = tl.minimum((blocks + own_share - 1) // tl.maximum(own_share, 1), MAX_SPLITS)

            if stage == 0:
                total += tl.sum(blocks)
            else:
                splits = tl.where(live & (splits > 1 if stage == 1 else splits == 1), splits, 0)
                first_task = next_task + tl.cumsum(splits, 0) - splits
                next_task += tl.sum(splits)
                for split in range(tl.max(splits)):
                    task, exists, parts = tasks + (first_task + split) * 4, split < splits, tl.maximum(splits, 1)
                    tl.store(task, span, exists)
                    tl.store(task + 1, begin + split * blocks // parts * block_keys, exists)
                    tl.store(task + 2, tl.minimum(begin + (split + 1) * blocks // parts * block_keys, end), exists)
                    tl.store(task + 3, split if stage == 1 else WHOLE, exists)
                if stage == 1:
                    is_split = tl.minimum(splits, 1)
                    entry = split_spans + (next_split_span + tl.cumsum(is_split, 0) - 1) * 2
                    next_split_span += tl.sum(is_split)
                    tl.store(entry, first_task, splits > 0)
                    tl.store(entry + 1, splits, splits > 0)


def merge(parts: Tensor, log_totals: Tensor, spans: Tensor, plan: Plan, tiling: Tiling, out: Tensor) -> None:
    """Write the split spans' rows of `out`, given their tasks' results as [splits, tokens, heads, head_dim]."""
    _, tokens, heads, head_dim = parts.shape
    rows = tiling.rows // MERGERS_PER_TILE
    merge_kernel[len(plan.split_spans), triton.cdiv(tokens * heads, rows)](
        parts, log_totals, spans, plan.tasks, plan.split_spans, out,
        TOKENS=tokens, HEADS=heads, HEAD_DIM=head_dim,
        BLOCK_SPLITS=MERGED_ELEMENTS // (rows * max(tiling.dim, 128)), BLOCK_ROWS=rows, BLOCK_DIM=tiling.dim,
    )  # fmt: skip


@triton.jit
def merge_kernel(
    parts, log_totals, spans, tasks, split_spans, out, TOKENS: tl.constexpr, HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Average a span's splits, each weighted by its softmax total. A row is one head of one token."""
    first_task, splits = tl.load(split_spans + tl.program_id(0) * 2), tl.load(split_spans + tl.program_id(0) * 2 + 1)
    span = spans + tl.load(tasks + first_task * 4) * 4
    rows = tl.load(span + 1) * HEADS
    if (splits == 0) | (tl.program_id(1) * BLOCK_ROWS >= rows):
        return
    row, dim = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)

    # Each lane of splits keeps sums of its own, so that the loop needs no barrier.
    peaks = tl.full([BLOCK_SPLITS, BLOCK_ROWS, 1], LOWEST, tl.float32)
    totals = tl.full([BLOCK_SPLITS, BLOCK_ROWS, 1], 0.0, tl.float32)
    mixed = tl.full([BLOCK_SPLITS, BLOCK_ROWS, BLOCK_DIM], 0.0, tl.float32)
    for first in range(0, splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)[:, None, None]
        part = (first_task + split) * TOKENS * HEADS + row[None, :, None]
        live = (split < splits) & (row < rows)[None, :, None]
        log_total = tl.load(log_totals + part, live, LOWEST)
        values = tl.load(parts + part * HEAD_DIM + dim[None, None, :], live & (dim < HEAD_DIM)[None, None, :], 0.0)
        new_peaks = tl.maximum(peaks, log_total)
        rescale, weights = tl.exp2(peaks - new_peaks), tl.exp2(log_total - new_peaks)
        mixed, totals, peaks = mixed * rescale + values * weights, totals * rescale + weights, new_peaks
    rescale = tl.exp2(peaks - tl.max(peaks, 0)[None, :, :])
    merged = tl.sum(mixed * rescale, 0) / tl.sum(totals * rescale, 0)
    out += (tl.load(span).to(tl.int64) * HEADS + row[:, None]) * HEAD_DIM + dim[None, :]
    tl.store(out, merged, (row < rows)[:, None] & (dim < HEAD_DIM)[None, :])
