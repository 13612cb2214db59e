"""Upload a batch to the device in one copy, to addresses that never change, as CUDA graphs need."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from utilities.kernels.batch import PAGE_TOKENS, Batch, StepLimits
from utilities.kernels.gpu.tiling import TENSOR_CORE_ROWS

SPAN_FIELDS = 4
LORA_SPAN_WORDS = 6  # three int64, in a buffer of int32 words
ALIGNMENT = 4  # in words, because Triton compiles a kernel again for a pointer that is not aligned to 16 bytes
NO_SLOT = -1

Span: TypeAlias = tuple[int, int, int, int]


@dataclass(frozen=True)
class FreshPrompts:
    """The prompts at the end of a batch that start at position 0. They need no cached keys, so flash-attn can run."""

    first_row: int
    starts: Tensor  # [sequences + 1], counted from first_row
    longest: int


class LoraSpans(NamedTuple):
    """The runs of rows that have an adapter, as gpu/lora.py describes them."""

    rows: Tensor
    sampled_rows: Tensor  # the same, counted among the sampled rows alone


@dataclass(frozen=True)
class DeviceBatch:
    """A batch on the device, as views into the static buffer."""

    token_ids: Tensor
    positions: Tensor
    long_context: Tensor
    slots: Tensor
    sampled_rows: Tensor
    decode_spans: Tensor  # [spans, SPAN_FIELDS], as gpu/attention.py describes them
    prefill_spans: Tensor
    pages: Tensor  # every sequence's page table, one after another
    fresh: FreshPrompts | None
    lora_spans: LoraSpans | None


class Stager:
    """Owns a pinned buffer and its twin on the device. Each field has a fixed place, and the page tables come last."""

    def __init__(self, device: torch.device, limits: StepLimits, span_tokens: int, separate_fresh: bool) -> None:
        self._span_tokens = span_tokens
        self._separate_fresh = separate_fresh
        sizes = {
            "token_ids": limits.tokens,
            "positions": limits.tokens,
            "long_context": limits.tokens,
            "slots": limits.tokens,
            "sampled_rows": limits.sampled,
            "fresh_starts": limits.sequences + 1,
            "decode_spans": limits.sequences * SPAN_FIELDS,
            "prefill_spans": (limits.tokens // span_tokens + limits.sequences) * SPAN_FIELDS,
            "lora_rows": (limits.tokens // TENSOR_CORE_ROWS + limits.sequences) * LORA_SPAN_WORDS,
            "lora_sampled_rows": (limits.sampled // TENSOR_CORE_ROWS + limits.sequences) * LORA_SPAN_WORDS,
            "pages": limits.pages,
        }
        self._offsets: dict[str, int] = {}
        words = 0
        for field, size in sizes.items():
            self._offsets[field] = words
            words += _aligned(size)
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._words: NDArray[np.int32] = self._host.numpy()
        self._device = torch.zeros(words, dtype=torch.int32, device=device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None

    def upload(self, batch: Batch, padded_rows: int | None = None) -> DeviceBatch:
        """Start copying the batch to the device. `padded_rows` pads a decode batch to the size of a graph."""
        if self._copied:
            self._copied.synchronize()  # the last copy is long done, unless its step sampled nothing
        lengths = np.diff(batch.first_rows)
        page_counts = batch.positions[batch.first_rows[1:] - 1] // PAGE_TOKENS + 1
        pages = batch.page_table[np.arange(batch.page_table.shape[1]) < page_counts[:, None]]
        first_pages = page_counts.cumsum() - page_counts
        page_of_row = pages[first_pages.repeat(lengths) + batch.positions // PAGE_TOKENS]
        slots = page_of_row * PAGE_TOKENS + batch.positions % PAGE_TOKENS

        paged = self._count_paged_sequences(batch)
        decode, prefill = self._spans(batch, first_pages, paged)
        rows = padded_rows or len(batch.token_ids)
        # A padding row stores nothing. It attends to the first key in the first row's page, since an earlier page may
        # have been freed.
        first_rows_page = int(batch.positions[0]) // PAGE_TOKENS
        decode += [(row, 1, 0, first_rows_page) for row in range(len(batch.token_ids), rows)]
        fresh = None
        if paged < len(lengths):
            first_row = int(batch.first_rows[paged])
            starts = self._put("fresh_starts", batch.first_rows[paged:] - first_row)
            fresh = FreshPrompts(first_row, starts, int(lengths[paged:].max()))
        lora_spans = None
        if batch.adapter_runs:
            lora_spans = LoraSpans(*(self._put_lora_spans(batch, field, padded_rows) for field in LoraSpans._fields))
        self._put("pages", pages)
        staged = DeviceBatch(
            token_ids=self._put("token_ids", batch.token_ids, rows),
            positions=self._put("positions", batch.positions, rows),
            long_context=self._put("long_context", batch.long_context, rows),
            slots=self._put("slots", slots, rows, NO_SLOT),
            sampled_rows=self._put("sampled_rows", batch.sampled_rows, padded_rows or max(len(batch.sampled_rows), 1)),
            decode_spans=self._put("decode_spans", decode).view(-1, SPAN_FIELDS),
            prefill_spans=self._put("prefill_spans", prefill).view(-1, SPAN_FIELDS),
            pages=self._device[self._offsets["pages"] :],
            fresh=fresh,
            lora_spans=lora_spans,
        )
        self._send(self._offsets["pages"] + len(pages))
        return staged

    def _count_paged_sequences(self, batch: Batch) -> int:
        """Count the sequences that our own attention kernel computes. Any after them are fresh prompts."""
        sequences = len(batch.first_rows) - 1
        with_cached_keys = np.flatnonzero(batch.positions[batch.first_rows[:-1]])
        paged = int(with_cached_keys[-1]) + 1 if len(with_cached_keys) else 0
        has_a_longer_prompt = len(batch.token_ids) - batch.first_rows[paged] > sequences - paged  # than one token
        return paged if self._separate_fresh and has_a_longer_prompt else sequences

    def _spans(self, batch: Batch, first_pages: NDArray[np.int64], sequences: int) -> tuple[list[Span], list[Span]]:
        """Cut the first `sequences` into the spans of the decode kernel, and those of the prefill kernel."""
        decode: list[Span] = []
        prefill: list[Span] = []
        bounds = pairwise(batch.first_rows[: sequences + 1].tolist())
        for (first, end), first_page in zip(bounds, first_pages.tolist(), strict=False):
            spans = decode if end - first == 1 else prefill
            for row in range(first, end, self._span_tokens):
                span = (row, min(self._span_tokens, end - row), int(batch.positions[row]), first_page)
                spans.append(span)
        return decode, prefill

    def _put_lora_spans(self, batch: Batch, field: str, padded_rows: int | None) -> Tensor:
        runs = [(getattr(run, field), run.adapter.address) for run in batch.adapter_runs]
        spans = [
            (row, min(TENSOR_CORE_ROWS, rows.stop - row), address)
            for rows, address in runs
            for row in range(rows.start, rows.stop, TENSOR_CORE_ROWS)
        ]
        words = np.array(spans, np.int64).view(np.int32)
        return self._put(f"lora_{field}", words, (padded_rows or 1) * LORA_SPAN_WORDS).view(torch.int64).view(-1, 3)

    def _put(self, field: str, values: ArrayLike, length: int = 0, padding: int = 0) -> Tensor:
        """Write a field to the host's buffer, padded to `length`, and return where it will be on the device."""
        words = np.ravel(values)
        start = self._offsets[field]
        self._words[start : start + len(words)] = words
        self._words[start + len(words) : start + length] = padding
        return self._device[start : start + max(length, len(words))]

    def _send(self, end: int) -> None:
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        if self._copied:
            self._copied.record()


def _aligned(words: int) -> int:
    return words + -words % ALIGNMENT
