"""How attention is cut into Triton programs."""

from __future__ import annotations

from dataclasses import dataclass

from utilities.kernels.interface import Attention

DECODE_ROWS = 16  # the least that tensor cores multiply
PREFILL_ROWS = 64
MOST_SPLITS = 32
PROGRAMS_PER_MULTIPROCESSOR = 4
TILE_BYTES = 16 << 10  # of keys, and of values. Two stages of both fit the 99 KiB of sm_86 with room for the queries


@dataclass(frozen=True)
class Tiling:
    """A program's rows are some of the query heads that share a KV head, for each of some tokens."""

    rows: int
    heads: int
    head_blocks: int  # how many programs it takes to cover one token
    keys: int
    dim: int

    @property
    def tokens(self) -> int:
        return self.rows // self.heads

    @classmethod
    def of(cls, attention: Attention, rows: int, element_bytes: int) -> Tiling:
        group = attention.heads // attention.kv_heads
        heads = min(group, rows)
        dim = max(16, 1 << (attention.head_dim - 1).bit_length())
        keys = min(max(TILE_BYTES // (dim * element_bytes), 16), 64)
        return cls(rows, heads, attention.kv_heads * -(-group // heads), keys, dim)


def decode_splits(programs: int, multiprocessors: int) -> int:
    """Enough to fill the card, and always a few, for the one long context in a large batch.

    It depends on the batch's size alone, because a CUDA graph fixes the grid.
    """
    return min(max(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // programs, 2), MOST_SPLITS)
