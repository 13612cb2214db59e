"""Triton kernels for attention over the paged KV cache. The scores never exist beyond one tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.tiling import MAX_SPLITS, Tiling, decode_splits
from utilities.kernels.interface import UNLIMITED_WINDOW, Attention, LayerCache

LOWEST = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet gives zeros and not NaN


class Spans(NamedTuple):
    """Some of a batch's spans, each of which is a few consecutive tokens of one sequence.

    A row of `table` has the first row, the number of tokens, the first position, and the row of `pages` at which its
    page tables begin. A span with no tokens does nothing.
    """

    table: Tensor  # [spans, 4]
    pages: Tensor
    last_seen: Tensor  # as in `Batch`


def prefill(queries: Tensor, cache: LayerCache, spans: Spans, attention: Attention, out: Tensor, gpu: GpuInfo) -> None:
    """Attend for spans of several tokens, and write their rows of `out`."""
    tiling = Tiling.of(attention, gpu, cache.tensor.itemsize, decoding=False)
    _launch(queries, cache, spans, attention, tiling, out, None)


def decode(queries: Tensor, cache: LayerCache, spans: Spans, attention: Attention, out: Tensor, gpu: GpuInfo) -> None:
    """Attend for spans of one token. As in flash-decoding, each context is split between programs, and then merged."""
    tiling = Tiling.of(attention, gpu, cache.tensor.itemsize, decoding=True)
    table = spans.table
    splits = decode_splits(len(table) * tiling.head_blocks, gpu.multiprocessors)
    parts = queries.new_empty(len(table), attention.heads, splits, attention.head_dim, dtype=torch.float32)
    log_totals = parts.new_empty(parts.shape[:-1])
    _launch(queries, cache, spans, attention, tiling, parts, log_totals)
    merge_kernel[len(table), attention.heads](
        parts, log_totals, table, out, splits, HEAD_DIM=attention.head_dim, BLOCK_DIM=tiling.dim, BLOCK=MAX_SPLITS
    )


def _launch(
    queries: Tensor,
    cache: LayerCache,
    spans: Spans,
    attention: Attention,
    tiling: Tiling,
    out: Tensor,
    log_totals: Tensor | None,
) -> None:
    splits = 1 if log_totals is None else log_totals.shape[-1]
    bias = attention.relative_bias
    attention_kernel[len(spans.table), tiling.head_blocks, splits](
        queries, cache.tensor[0], cache.tensor[1], spans.table, spans.pages,
        spans.last_seen if attention.lookahead else None, cache.group, cache.groups, attention.slopes, bias,
        attention.sinks, out, log_totals, queries.stride(0), attention.scale, attention.window or UNLIMITED_WINDOW,
        attention.lookahead, attention.soft_cap,
        BIAS_WIDTH=0 if bias is None else bias.shape[1],
        HEADS=attention.heads, KV_HEADS=attention.kv_heads, HEAD_DIM=attention.head_dim, PAGE=PAGE_TOKENS,
        SLOT_STRIDE=cache.tensor.stride(1),
        BLOCK_ROWS=tiling.rows, BLOCK_HEADS=tiling.heads, BLOCK_KEYS=tiling.keys, BLOCK_DIM=tiling.dim,
        num_warps=4 if tiling.rows * tiling.dim <= 64 * 128 else 8, num_stages=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["cache_group", "cache_groups"])
def attention_kernel(
    queries, key_cache, value_cache, spans, pages, last_seen, cache_group, cache_groups, slopes, relative_bias, sinks,
    out, log_totals, query_stride, scale, window, lookahead, soft_cap,
    BIAS_WIDTH: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Attend with an online softmax. There is one program per span, block of query heads and split of the context."""
    span, head_block, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row = tl.load(spans + span * 4)
    tokens = tl.load(spans + span * 4 + 1)
    first_position = tl.load(spans + span * 4 + 2)
    pages += tl.load(spans + span * 4 + 3) * cache_groups + cache_group

    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCKS_PER_GROUP: tl.constexpr = (GROUP + BLOCK_HEADS - 1) // BLOCK_HEADS
    kv_head = head_block // BLOCKS_PER_GROUP
    lane = tl.arange(0, BLOCK_ROWS)
    token = lane // BLOCK_HEADS
    member = head_block % BLOCKS_PER_GROUP * BLOCK_HEADS + lane % BLOCK_HEADS
    live = (token < tokens) & (member < GROUP)
    row, head, position = (first_row + token).to(tl.int64), kv_head * GROUP + member, first_position + token
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    live_dims = live[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + (row * query_stride + head * HEAD_DIM)[:, None] + dim, live_dims, 0.0)  # [rows, dim]
    if slopes is not None:
        slope = tl.load(slopes + head, live, 0.0)

    # This split's share of the keys that any of the span's tokens can see.
    begin, end = tl.maximum(first_position + 1 - window, 0), first_position + tokens
    newest_key = position
    if last_seen is not None:
        newest_key = tl.minimum(tl.load(last_seen + row, live, -1), position + lookahead)
        end = tl.max(newest_key) + 1
    share = tl.cdiv(tl.cdiv(end - begin, tl.num_programs(2)), BLOCK_KEYS) * BLOCK_KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    peak = tl.full([BLOCK_ROWS], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # the first split starts as if it had seen that key
        peak = tl.where(split == 0, tl.load(sinks + head, live, 0.0), peak)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for first_key in range(begin, end, BLOCK_KEYS):
        key_position = first_key + tl.arange(0, BLOCK_KEYS)
        written = key_position < end  # the rest of a page holds whatever its last owner left
        page = tl.load(pages + key_position // PAGE * cache_groups, written, 0).to(tl.int64)
        stored = ((page * PAGE + key_position % PAGE) * SLOT_STRIDE + kv_head * HEAD_DIM)[:, None] + dim  # [keys, dim]
        readable = written[:, None] & (dim < HEAD_DIM)

        keys = tl.load(key_cache + stored, readable, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale  # [rows, keys]
        if soft_cap is not None:
            scores = soft_cap * (2 * tl.sigmoid(2 * scores / soft_cap) - 1)  # which is tanh
        distance = position[:, None] - key_position[None, :]
        if slopes is not None:
            scores -= slope[:, None] * distance
        seen = written[None, :] & (key_position[None, :] <= newest_key[:, None]) & (distance < window)
        if relative_bias is not None:
            of_own_key = relative_bias + head * BIAS_WIDTH + BIAS_WIDTH // 2
            scores += tl.load(of_own_key[:, None] - distance, seen & live[:, None], 0.0)
        scores = tl.where(seen, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        rescale, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        values = tl.load(value_cache + stored, readable, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        peak = new_peak

    total = tl.maximum(total, 1.0)  # it is at least 1 unless the split had no keys
    mixed /= total[:, None]
    if log_totals is None:
        tl.store(out + ((row * HEADS + head) * HEAD_DIM)[:, None] + dim, mixed, live_dims)
    else:
        part = (span * HEADS + head) * tl.num_programs(2) + split
        tl.store(out + (part * HEAD_DIM)[:, None] + dim, mixed, live_dims)
        tl.store(log_totals + part, peak + tl.log(total), live)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts, log_totals, spans, out, splits, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr
):
    """Average the splits of one token and head, each weighted by its softmax total."""
    span, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tl.load(spans + span * 4 + 1) == 0:  # a graph's padding
        return
    split, dim = tl.arange(0, BLOCK), tl.arange(0, BLOCK_DIM)
    part = (span * heads + head) * splits + split
    log_total = tl.load(log_totals + part, split < splits, LOWEST)
    weights = tl.exp(log_total - tl.max(log_total))
    inside = (split < splits)[:, None] & (dim < HEAD_DIM)[None, :]
    values = tl.load(parts + part[:, None] * HEAD_DIM + dim[None, :], inside, 0.0)  # [splits, dim]
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    row = tl.load(spans + span * 4).to(tl.int64)
    tl.store(out + (row * heads + head) * HEAD_DIM + dim, merged, dim < HEAD_DIM)
