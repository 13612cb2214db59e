"""What one step computes, as flat arrays. It imports no torch, so the scheduler can use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32  # the tokens in one page of the KV cache
MAX_SCORED_ROWS = 64  # the prompt tokens whose log-probabilities one step can compute

Adapter: TypeAlias = Any  # a LoRA adapter's weights, in the form that `Backend.load_adapter` returns


class BatchEntry(NamedTuple):
    """Consecutive tokens of one sequence: a chunk of its prompt, or its newest token and any draft tokens."""

    token_ids: Sequence[int]
    start: int  # the position of the first token
    pages: Sequence[int]  # the sequence's page table, where entries behind every layer's window must not be read
    sampled: int  # how many of the last tokens need logits
    adapter: Adapter | None = None
    long_context: bool = False  # whether the whole sequence is longer than `Rope.long_after`


class AdapterRun(NamedTuple):
    """The rows of neighbouring sequences that use the same LoRA adapter."""

    adapter: Adapter
    rows: slice
    sampled_rows: slice  # counted among the sampled rows alone


@dataclass(frozen=True)
class Batch:
    """One step's tokens, sequence after sequence, with no padding. Each token is a row, in prefill and decode alike."""

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    first_rows: NDArray[np.int32]  # [sequences + 1], like flash-attn's cu_seqlens
    page_table: NDArray[np.int32]  # [sequences, pages of the longest]
    sampled_rows: NDArray[np.int32]  # the rows whose logits are wanted
    long_context: NDArray[np.int32]  # [tokens]: 1 in the rows that take LongRoPE's long frequencies, and otherwise 0
    adapter_runs: Sequence[AdapterRun] = ()

    @classmethod
    def of(cls, entries: Sequence[BatchEntry]) -> Batch:
        """Flatten the entries into one batch, in their order."""
        first_rows = [0, *accumulate(len(entry.token_ids) for entry in entries)]
        page_table = np.zeros((len(entries), max(len(entry.pages) for entry in entries)), np.int32)
        token_ids: list[int] = []
        positions: list[int] = []
        sampled_rows: list[int] = []
        long_context = np.zeros(first_rows[-1], np.int32)
        for index, entry in enumerate(entries):
            token_ids += entry.token_ids
            positions += range(entry.start, entry.start + len(entry.token_ids))
            sampled_rows += range(len(token_ids) - entry.sampled, len(token_ids))
            page_table[index, : len(entry.pages)] = entry.pages
            if entry.long_context:
                long_context[first_rows[index] : first_rows[index + 1]] = 1
        return cls(
            token_ids=np.array(token_ids, np.int32),
            positions=np.array(positions, np.int32),
            first_rows=np.array(first_rows, np.int32),
            page_table=page_table,
            sampled_rows=np.array(sampled_rows, np.int32),
            long_context=long_context,
            adapter_runs=_find_adapter_runs(entries),
        )


@dataclass(frozen=True)
class StepLimits:
    """Upper bounds on any batch, from which a back end sizes its buffers."""

    tokens: int
    sequences: int
    pages: int  # a shared page counts once for each sequence that uses it

    @property
    def sampled(self) -> int:
        return self.sequences + MAX_SCORED_ROWS


def _find_adapter_runs(entries: Sequence[BatchEntry]) -> list[AdapterRun]:
    runs = []
    rows = sampled_rows = slice(0, 0)
    for _, group in groupby(entries, key=lambda entry: id(entry.adapter)):
        neighbours = list(group)
        rows = slice(rows.stop, rows.stop + sum(len(entry.token_ids) for entry in neighbours))
        sampled_rows = slice(sampled_rows.stop, sampled_rows.stop + sum(entry.sampled for entry in neighbours))
        if neighbours[0].adapter is not None:
            runs.append(AdapterRun(neighbours[0].adapter, rows, sampled_rows))
    return runs
