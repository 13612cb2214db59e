"""Upload a batch to the device in one copy, to addresses that never change, as CUDA graphs need."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from utilities.kernels.batch import NO_STATE, PAGE_TOKENS, ROPE_AXES, Batch, StepLimits, pending_token
from utilities.kernels.gpu.tiling import TENSOR_CORE_ROWS

SPAN_FIELDS = 4
LORA_SPAN_WORDS = 6  # three int64, in a buffer of int32 words
ALIGNMENT = 4  # in words, because Triton compiles a kernel again for a pointer that is not aligned to 16 bytes
NO_SLOT = -1
MIN_FLASH_CHUNK = 256  # in tokens. A shorter one does not repay gathering its cached keys, and needs them split
# The fields of a `Batch` that have a row for each token, and are uploaded as they are.
TOKEN_FIELDS = ("token_ids", "positions", "rope_offsets", "long_context", "last_seen", "token_types", "position_ids")

# A span is consecutive tokens of one sequence. Its fields are the first row, the number of tokens, the first position,
# and the row of `pages` at which its page tables begin. A span with no tokens does nothing.
Spans: TypeAlias = NDArray[np.int64]  # [spans, SPAN_FIELDS]


class PromptChunks(NamedTuple):
    """The sequences of a batch that go to flash-attn. Each is one span, however many tokens it has."""

    spans: Tensor
    on_host: Spans  # the same, so that sizes can be computed without waiting for the device


class LoraSpans(NamedTuple):
    """The runs of rows that have an adapter, as gpu/lora.py describes them."""

    rows: Tensor
    sampled_rows: Tensor  # the same, counted among the sampled rows alone


class DeviceStates(NamedTuple):
    """Where a batch loads and saves its recurrent states. Each is given as the index of its first page in `pages`."""

    spans: Tensor  # [sequences, SPAN_FIELDS]: the first row, the number of tokens, the first position, the loaded state
    saved: Tensor  # [tokens]
    pages: Tensor


class DeviceGivenRows(NamedTuple):
    """A batch's `GivenRows`, each in its token's place."""

    is_given: Tensor  # [tokens]
    rows: Tensor  # [tokens, width]. The other tokens' are left from earlier steps


class GraphShape(NamedTuple):
    """What a CUDA graph fixes about its batches. Each is padded to it."""

    tokens: int
    only_decodes: bool  # whether each sequence has one token
    has_adapters: bool


@dataclass(frozen=True)
class DeviceBatch:
    """A batch on the device, as views into the static buffer."""

    token_ids: Tensor
    positions: Tensor
    rope_offsets: Tensor
    long_context: Tensor
    last_seen: Tensor
    token_types: Tensor
    position_ids: Tensor
    slots: list[Tensor]  # of each cache group
    sampled_rows: Tensor
    decode_spans: Tensor  # these two are `Spans`
    prefill_spans: Tensor
    pages: Tensor  # every sequence's page tables, one sequence after another, in rows of one page for each group
    chunks: PromptChunks | None
    lora_spans: LoraSpans | None
    has_unattended_rows: bool  # padding that no span covers
    states: DeviceStates | None  # if the model has any
    given: DeviceGivenRows | None  # if the model takes any


class Stager:
    """Owns a pinned buffer and its twin on the device. Each field has a fixed place, and the page tables come last."""

    def __init__(self, device: torch.device, limits: StepLimits, span_tokens: int, has_flash_attn: bool) -> None:
        self.limits = limits
        self._span_tokens = span_tokens
        self._has_flash_attn = has_flash_attn
        self._slot_fields = [f"slots_{group}" for group in range(limits.groups)]
        largest = self._count_items(GraphShape(limits.tokens, only_decodes=False, has_adapters=True))
        words_per_item = dict.fromkeys(("decode_spans", "prefill_spans", "state_spans"), SPAN_FIELDS)
        words_per_item |= {
            "lora_rows": LORA_SPAN_WORDS,
            "lora_sampled_rows": LORA_SPAN_WORDS,
            "rope_offsets": ROPE_AXES,
        }
        sizes = {field: count * words_per_item.get(field, 1) for field, count in largest.items()}
        state_pages = limits.state_pages * (limits.sequences + limits.tokens)  # they follow the page tables
        sizes |= {"chunks": limits.sequences * SPAN_FIELDS, "pages": limits.pages * limits.groups + state_pages}
        self._offsets: dict[str, int] = {}
        words = 0
        for field, size in sizes.items():
            self._offsets[field] = words
            words += _aligned(size)
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._words: NDArray[np.int32] = self._host.numpy()
        self._device = torch.zeros(words, dtype=torch.int32, device=device)
        self._given_rows = torch.zeros(limits.tokens, limits.given_width, device=device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None

    def suits_flash_attn(self, batch: Batch) -> bool:
        """Whether its chunks fill half a step. No graph can hold flash-attn, but so long a step needs none."""
        if not self._has_flash_attn or 2 * len(batch.token_ids) < self.limits.tokens:
            return False
        return bool(2 * np.diff(batch.first_rows)[self._find_chunks(batch)].sum() >= self.limits.tokens)

    def upload(self, batch: Batch, shape: GraphShape | None = None) -> DeviceBatch:
        """Start copying the batch to the device, padded to the shape of a graph if there is one."""
        if self._copied:
            self._copied.synchronize()  # the last copy is done once the step before it is
        lengths = np.diff(batch.first_rows)
        page_counts = batch.positions[batch.first_rows[1:] - 1] // PAGE_TOKENS + 1
        groups = self.limits.groups
        pages = batch.page_table[np.arange(batch.page_table.shape[1]) < groups * page_counts[:, None]]
        first_pages = page_counts.cumsum() - page_counts
        first_entries = groups * (first_pages.repeat(lengths) + batch.positions // PAGE_TOKENS)  # of each row's pages
        offsets = batch.positions % PAGE_TOKENS

        # Even an eager step has a row of logits, and a span of each adapter's, since no kernel takes an empty grid.
        counts = self._count_items(shape) if shape else {"sampled_rows": 1, "lora_sampled_rows": 1}
        put = partial(self._put, counts)
        starts = batch.first_rows[:-1]
        sequences, chunks = np.stack([starts, lengths, batch.positions[starts], first_pages], axis=1), None
        if self._has_flash_attn and not shape and (is_chunk := self._find_chunks(batch)).any():
            chunks = PromptChunks(put("chunks", sequences[is_chunk]), sequences[is_chunk])
            sequences = sequences[~is_chunk]
        decode, prefill = sequences[sequences[:, 1] == 1], self._cut_into_spans(sequences[sequences[:, 1] > 1])
        if shape and shape.only_decodes:
            # A padding row stores nothing. It attends to the first key in the first row's page, since an earlier page
            # may have been freed.
            padding = [(row, 1, 0, batch.positions[0] // PAGE_TOKENS) for row in range(len(lengths), shape.tokens)]
            decode = np.concatenate([decode, np.reshape(padding, (-1, SPAN_FIELDS))])
        lora_spans = None
        has_adapters = shape.has_adapters if shape else bool(batch.adapter_runs)
        if has_adapters:
            tables = (put(f"lora_{field}", _lora_spans(batch, field)) for field in LoraSpans._fields)
            lora_spans = LoraSpans(*(table.view(torch.int64) for table in tables))
        states = None
        if self.limits.state_pages:
            states = self._put_states(counts, batch, first_page=len(pages))
            pages = np.concatenate([pages, batch.state_pages])
        put("pages", pages)
        staged = DeviceBatch(
            **{field: put(field, getattr(batch, field)) for field in TOKEN_FIELDS},
            slots=[
                put(field, pages[group:][first_entries] * PAGE_TOKENS + offsets, padding=NO_SLOT)
                for group, field in enumerate(self._slot_fields)
            ],
            sampled_rows=put("sampled_rows", batch.sampled_rows),
            decode_spans=put("decode_spans", decode),
            prefill_spans=put("prefill_spans", prefill),
            pages=self._device[self._offsets["pages"] :],
            chunks=chunks,
            lora_spans=lora_spans,
            has_unattended_rows=shape is not None and not shape.only_decodes,
            states=states,
            given=self._put_given(counts, batch) if self.limits.given_width else None,
        )
        self._send(self._offsets["pages"] + len(pages))
        if batch.previous_tokens is not None:
            _fill_pending_tokens(staged.token_ids, batch.previous_tokens)
        return staged

    def _count_items(self, shape: GraphShape) -> dict[str, int]:
        """Return the most rows or spans that each field has in any batch of this shape."""
        tokens = shape.tokens
        sequences = min(tokens, self.limits.sequences)
        sampled = sequences if shape.only_decodes else min(tokens, self.limits.sampled)
        return {
            **dict.fromkeys((*TOKEN_FIELDS, *self._slot_fields), tokens),
            **({"is_given": tokens} if self.limits.given_width else {}),
            **({"saved_states": tokens, "state_spans": sequences} if self.limits.state_pages else {}),
            "sampled_rows": sampled,
            "decode_spans": sequences,
            "prefill_spans": 0 if shape.only_decodes else min(tokens // self._span_tokens + sequences, tokens),
            "lora_rows": min(tokens // TENSOR_CORE_ROWS + sequences, tokens),
            "lora_sampled_rows": min(sampled // TENSOR_CORE_ROWS + sequences, sampled),
        }

    def _find_chunks(self, batch: Batch) -> NDArray[np.bool_]:
        """Return which sequences suit flash-attn.

        It is given a copy of their keys, so together they may have cached no more than the longest context has. The
        memory that a step takes is measured with that one.
        """
        starts, lengths = batch.first_rows[:-1], np.diff(batch.first_rows)
        cached = batch.positions[starts]
        looks_ahead = np.logical_or.reduceat(batch.last_seen > batch.positions, starts)
        is_long = lengths >= min(MIN_FLASH_CHUNK, self.limits.tokens // 4)
        suits = (lengths > 1) & ~looks_ahead & (is_long | (cached == 0))
        longest_context = max(self.limits.pages // self.limits.sequences * PAGE_TOKENS, self.limits.tokens)
        is_chunk: NDArray[np.bool_] = suits & ((cached == 0) | ((cached * suits).cumsum() <= longest_context))
        return is_chunk

    def _cut_into_spans(self, sequences: Spans) -> Spans:
        """Cut whole sequences into spans that fit the attention kernel's tile."""
        counts = -(-sequences[:, 1] // self._span_tokens)
        rows, tokens, positions, first_pages = sequences.repeat(counts, axis=0).T
        before = (np.arange(len(rows)) - (counts.cumsum() - counts).repeat(counts)) * self._span_tokens
        tokens = np.minimum(tokens - before, self._span_tokens)
        return np.stack([rows + before, tokens, positions + before, first_pages], axis=1)

    def _put_states(self, counts: Mapping[str, int], batch: Batch, first_page: int) -> DeviceStates:
        """Write where the states are, given the place at which the batch's `state_pages` will be."""
        loaded, saved = (
            np.where(states == NO_STATE, NO_STATE, states + first_page)
            for states in (batch.loaded_states, batch.saved_states)
        )
        starts = batch.first_rows[:-1]
        spans = np.stack([starts, np.diff(batch.first_rows), batch.positions[starts], loaded], axis=1)
        pages = self._device[self._offsets["pages"] :]
        return DeviceStates(self._put(counts, "state_spans", spans), self._put(counts, "saved_states", saved), pages)

    def _put_given(self, counts: Mapping[str, int], batch: Batch) -> DeviceGivenRows:
        """Copy the given rows, which may be on the device already, and write which tokens have one."""
        is_given = np.zeros_like(batch.token_ids)
        for first, values in batch.given:
            is_given[first : first + len(values)] = 1
            self._given_rows[first : first + len(values)].copy_(values, non_blocking=True)
        staged = self._put(counts, "is_given", is_given)
        return DeviceGivenRows(staged, self._given_rows[: len(staged)])

    def _put(self, counts: Mapping[str, int], field: str, values: NDArray[Any], padding: int = 0) -> Tensor:
        """Write a field to the host's buffer, padded to its count of items, and return its view on the device."""
        shape = (max(counts.get(field, 0), len(values)), *values.shape[1:])
        start = self._offsets[field]
        end = start + math.prod(shape)
        self._words[start : start + values.size] = values.ravel()
        self._words[start + values.size : end] = padding
        return self._device[start:end].view(shape)

    def _send(self, end: int) -> None:
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        if self._copied:
            self._copied.record()


def _lora_spans(batch: Batch, field: str) -> NDArray[np.int32]:
    runs = [(getattr(run, field), run.adapter.address) for run in batch.adapter_runs]
    spans = [
        (row, min(TENSOR_CORE_ROWS, rows.stop - row), address)
        for rows, address in runs
        for row in range(rows.start, rows.stop, TENSOR_CORE_ROWS)
    ]
    return np.array(spans, np.int64).view(np.int32).reshape(-1, LORA_SPAN_WORDS)


def _fill_pending_tokens(token_ids: Tensor, previous_tokens: Tensor) -> None:
    sampled = previous_tokens.index_select(0, pending_token(token_ids).clamp(min=0))
    token_ids.copy_(torch.where(token_ids < 0, sampled.to(token_ids.dtype), token_ids))


def _aligned(words: int) -> int:
    return words + -words % ALIGNMENT
