"""Attention over the paged KV cache, in Triton. The scores never exist beyond one tile."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.gpu import splits
from utilities.kernels.gpu.flash_attention import FlashChunks
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.splits import LOWEST, WHOLE
from utilities.kernels.gpu.staging import DeviceBatch
from utilities.kernels.gpu.tiling import Tiling
from utilities.kernels.interface import Attention, LayerCache

LOG2_E = tl.constexpr(math.log2(math.e))  # the softmax is in base 2, which is one instruction


class StepAttention:
    """Attends in each layer of one step. Layers of one kind share a plan, which the first of them makes."""

    def __init__(self, batch: DeviceBatch, gpu: GpuInfo, flash_varlen: Callable[..., Tensor] | None) -> None:
        self._batch = batch
        self._gpu = gpu
        self._flash = FlashChunks(flash_varlen, batch.chunks, batch.pages) if flash_varlen and batch.chunks else None
        self._plans: dict[tuple[bool, Tiling, int | None, int], splits.Plan] = {}

    def attend(self, queries: Tensor, cache: LayerCache, attention: Attention) -> Tensor:
        """Return every row's result. The step's own keys and values must be in the cache already."""
        batch = self._batch
        out = queries.new_zeros(queries.shape) if batch.has_unattended_rows else queries.new_empty(queries.shape)
        for spans, decoding in ((batch.decode_spans, True), (batch.prefill_spans, False)):
            if len(spans):
                self._attend_spans(spans, decoding, queries, cache, attention, out)
        if self._flash:
            self._flash.attend(queries, cache, attention, out)
        return out

    def _attend_spans(
        self, spans: Tensor, decoding: bool, queries: Tensor, cache: LayerCache, attention: Attention, out: Tensor
    ) -> None:
        batch, bias = self._batch, attention.relative_bias
        window, lookahead = attention.window or None, attention.lookahead
        tiling = Tiling.of(attention, self._gpu, cache.tensor.itemsize, decoding, has_bias=bias is not None)
        kind = decoding, tiling, window, lookahead
        if kind not in self._plans:
            self._plans[kind] = splits.plan(spans, batch.last_seen, window, lookahead, tiling, self._gpu)
        plan = self._plans[kind]

        tokens = 1 if decoding else tiling.tokens
        log_totals = queries.new_empty(plan.max_splits, tokens, attention.heads, dtype=torch.float32)
        parts = log_totals.new_empty(*log_totals.shape, attention.head_dim)
        attention_kernel[(len(plan.tasks) * tiling.head_blocks,)](
            queries, cache.tensor[0], cache.tensor[1], spans, plan.tasks, batch.pages,
            batch.last_seen if lookahead else None, cache.group, cache.groups, attention.slopes, bias, attention.sinks,
            out, parts, log_totals, queries.stride(0), attention.scale, window, lookahead, attention.soft_cap,
            BIAS_WIDTH=0 if bias is None else bias.shape[1],
            TOKENS=tokens, HEADS=attention.heads, KV_HEADS=attention.kv_heads, HEAD_DIM=attention.head_dim,
            PAGE=PAGE_TOKENS, SLOT_STRIDE=cache.tensor.stride(1),
            BLOCK_ROWS=tiling.rows, BLOCK_HEADS=tiling.heads, BLOCK_KEYS=tiling.keys, BLOCK_DIM=tiling.dim,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        if len(plan.split_spans):
            splits.merge(parts, log_totals, spans, plan, tiling, out)


@triton.jit(do_not_specialize=["cache_group", "cache_groups"])
def attention_kernel(
    queries, key_cache, value_cache, spans, tasks, pages, last_seen, cache_group, cache_groups, slopes, relative_bias,
    sinks, out, parts, log_totals, query_stride, scale, window, lookahead, soft_cap,
    BIAS_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Attend with an online softmax. There is one program for each task of a plan and each block of query heads."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCKS_PER_GROUP: tl.constexpr = (GROUP + BLOCK_HEADS - 1) // BLOCK_HEADS
    HEAD_BLOCKS: tl.constexpr = KV_HEADS * BLOCKS_PER_GROUP
    task, head_block = tl.program_id(0) // HEAD_BLOCKS, tl.program_id(0) % HEAD_BLOCKS
    end = tl.load(tasks + task * 4 + 2)
    if end == 0:
        return
    span, begin, split = tl.load(tasks + task * 4), tl.load(tasks + task * 4 + 1), tl.load(tasks + task * 4 + 3)
    first_row = tl.load(spans + span * 4)
    tokens = tl.load(spans + span * 4 + 1)
    first_position = tl.load(spans + span * 4 + 2)
    pages += tl.load(spans + span * 4 + 3) * cache_groups + cache_group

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
    newest_key = position
    if last_seen is not None:
        newest_key = tl.minimum(tl.load(last_seen + row, live, -1), position + lookahead)

    peak = tl.full([BLOCK_ROWS], LOWEST, tl.float32)
    total = tl.full([BLOCK_ROWS], 0.0, tl.float32)
    if sinks is not None:  # a whole span, or its first split, starts as if it had seen that key
        peak = tl.where(split <= 0, tl.load(sinks + head, live, 0.0) * LOG2_E, peak)
        total += tl.where(split <= 0, 1.0, 0.0)
    mixed = tl.full([BLOCK_ROWS, BLOCK_DIM], 0.0, tl.float32)
    key = tl.arange(0, BLOCK_KEYS)
    in_page = (key % PAGE * SLOT_STRIDE + kv_head * HEAD_DIM)[:, None] + dim  # [keys, dim]
    # Each tile's pages are loaded a turn early. Otherwise Triton spends pipeline stages and barriers on them.
    page = tl.load(pages + tl.minimum(begin + key, end - 1) // PAGE * cache_groups)
    for first_key in range(begin, end, BLOCK_KEYS):  # a tile begins where a page does, or lies within one
        stored = (page * PAGE + first_key % PAGE).to(tl.int64)[:, None] * SLOT_STRIDE + in_page
        page = tl.load(pages + tl.minimum(first_key + BLOCK_KEYS + key, end - 1) // PAGE * cache_groups)
        written = key < end - first_key  # the rest of a page holds whatever its last owner left
        readable = written[:, None] & (dim < HEAD_DIM)
        keys = tl.load(key_cache + stored, readable, 0.0)
        values = tl.load(value_cache + stored, readable, 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")  # [rows, keys], which `factor` still multiplies
        factor = scale
        distance = (position - first_key)[:, None] - key[None, :]
        # Only a span's last tile passes `end`, and none of its rows sees that far.
        seen = key[None, :] <= (newest_key - first_key)[:, None]
        if window is not None:
            seen &= distance < window
        if soft_cap is not None:
            scores, factor = 2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1, soft_cap  # which is tanh
        if slopes is not None:
            scores, factor = scores * factor - slope[:, None] * distance, 1.0
        if relative_bias is not None:
            of_own_key = relative_bias + head * BIAS_WIDTH + BIAS_WIDTH // 2
            bias = tl.load(of_own_key[:, None] - distance, seen & live[:, None], 0.0)
            scores, factor = scores * factor + bias, 1.0
        scores = tl.where(seen, scores, float("-inf"))  # behind a branch, it would send them through shared memory

        factor *= LOG2_E
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        rescale, weights = tl.exp2(peak - new_peak), tl.exp2(scores * factor - new_peak[:, None])
        mixed = tl.dot(weights.to(values.dtype), values, mixed * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        peak = new_peak

    total = tl.where(total > 0, total, 1.0)  # a row may see no key of this split
    mixed *= (1 / total)[:, None]
    if split == WHOLE:
        tl.store(out + ((row * HEADS + head) * HEAD_DIM)[:, None] + dim, mixed, live_dims)
    else:
        part = (task * TOKENS + token) * HEADS + head
        tl.store(parts + (part * HEAD_DIM)[:, None] + dim, mixed, live_dims)
        tl.store(log_totals + part, peak + tl.log2(total), live)
