"""What one step computes, as flat arrays. It imports no torch, so the scheduler can use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32
MAX_SCORED_ROWS = 64  # of a prompt whose own log-probabilities are wanted, in one step


Adapter: TypeAlias = Any


class BatchEntry(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]
    sampled: int  # how many of the last of them need logits
    adapter: Adapter | None = None


class AdapterRun(NamedTuple):
    """Neighbouring sequences with the same adapter."""

    adapter: Adapter
    rows: slice
    sampled_rows: slice  # counted among the sampled rows alone


@dataclass(frozen=True)
class Batch:
    """One step's tokens, sequence after sequence, with no padding. Prefill and decode look alike."""

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    first_rows: NDArray[np.int32]  # [sequences + 1]
    page_table: NDArray[np.int32]  # [sequences, pages of the longest]
    sampled_rows: NDArray[np.int32]  # the rows whose logits are wanted
    adapter_runs: Sequence[AdapterRun] = ()

    @classmethod
    def of(cls, pieces: Sequence[BatchEntry]) -> Batch:
        first_rows = [0, *accumulate(len(piece.token_ids) for piece in pieces)]
        page_table = np.zeros((len(pieces), max(len(piece.pages) for piece in pieces)), np.int32)
        for row, piece in zip(page_table, pieces, strict=True):
            row[: len(piece.pages)] = piece.pages
        token_ids = [token for piece in pieces for token in piece.token_ids]
        positions = [piece.start + offset for piece in pieces for offset in range(len(piece.token_ids))]
        sampled_rows = [
            row for piece, end in zip(pieces, first_rows[1:], strict=True) for row in range(end - piece.sampled, end)
        ]
        arrays = (_int32(token_ids), _int32(positions), _int32(first_rows), page_table, _int32(sampled_rows))
        return cls(*arrays, _adapter_runs(pieces))


@dataclass(frozen=True)
class StepLimits:
    """The most that any batch will hold."""

    tokens: int
    sequences: int
    pages: int  # a shared one counts for each sequence

    @property
    def sampled(self) -> int:
        return self.sequences + MAX_SCORED_ROWS


def _adapter_runs(pieces: Sequence[BatchEntry]) -> list[AdapterRun]:
    runs, rows, sampled = [], slice(0, 0), slice(0, 0)
    for _, group in groupby(pieces, key=lambda piece: id(piece.adapter)):
        alike = list(group)
        rows = slice(rows.stop, rows.stop + sum(len(piece.token_ids) for piece in alike))
        sampled = slice(sampled.stop, sampled.stop + sum(piece.sampled for piece in alike))
        if alike[0].adapter is not None:
            runs.append(AdapterRun(alike[0].adapter, rows, sampled))
    return runs


def _int32(values: Sequence[int]) -> NDArray[np.int32]:
    return np.array(values, np.int32)
