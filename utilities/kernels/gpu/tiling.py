"""How attention is cut into Triton programs."""

from __future__ import annotations

from dataclasses import dataclass

from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo
from utilities.kernels.interface import Attention

MIN_ROWS = 16  # that tensor cores multiply
MAX_ROWS = 64
MAX_SPLITS = 32
PROGRAMS_PER_MULTIPROCESSOR = 4
# Of keys, and of values. Two stages of both, and twice this of queries, fit the 99 KiB of sm_86.
TILE_BYTES = 16 << 10
TILE_BYTES_BEFORE_AMPERE = 4 << 10  # Triton uses no tensor cores there, and more would spill from the registers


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
    def of(cls, attention: Attention, gpu: GpuInfo, element_bytes: int, decoding: bool) -> Tiling:
        dim = max(16, 1 << (attention.head_dim - 1).bit_length())
        modern = gpu.capability >= AMPERE
        per_tile = (TILE_BYTES if modern else TILE_BYTES_BEFORE_AMPERE) // (dim * element_bytes)
        rows = min(max(2 * per_tile, MIN_ROWS), MAX_ROWS) if modern and not decoding else MIN_ROWS
        group = attention.heads // attention.kv_heads
        heads = min(group, rows)
        return cls(rows, heads, attention.kv_heads * -(-group // heads), min(max(per_tile, 16), 64), dim)


def decode_splits(programs: int, multiprocessors: int) -> int:
    """Enough to fill the card, and always a few, for the one long context in a large batch.

    It depends on the batch's size alone, because a CUDA graph fixes the grid.
    """
    return min(max(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // programs, 2), MAX_SPLITS)
