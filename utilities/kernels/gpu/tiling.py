"""How attention is cut into Triton programs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from utilities.kernels.cache import HeadShape
from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo

TENSOR_CORE_ROWS = 16  # the fewest rows that tensor cores multiply
MAX_ROWS = 64
MAX_SPLITS = 32
PROGRAMS_PER_MULTIPROCESSOR = 4
# The size of one tile of keys or of values. Two pipeline stages of each, beside a tile of queries twice as large, fit
# the 99 KiB of shared memory on sm_86.
TILE_BYTES = 16 << 10
TILE_BYTES_BEFORE_AMPERE = 4 << 10  # Triton uses no tensor cores there, and more would spill from the registers


@dataclass(frozen=True)
class Tiling:
    """The block sizes of the attention kernel.

    A program's rows are a few tokens times a few of the query heads that share one KV head. So grouped queries fill
    the tensor cores even when decoding.
    """

    rows: int
    heads: int
    head_blocks: int  # how many programs it takes to cover one token
    keys: int
    dim: int

    @property
    def tokens(self) -> int:
        return self.rows // self.heads

    @classmethod
    def of(cls, head_shape: HeadShape, gpu: GpuInfo, element_bytes: int, decoding: bool) -> Tiling:
        """Choose the largest blocks that fit this GPU's shared memory."""
        dim = max(16, 1 << (head_shape.head_dim - 1).bit_length())  # a power of two
        uses_tensor_cores = gpu.capability >= AMPERE
        tile_bytes = TILE_BYTES if uses_tensor_cores else TILE_BYTES_BEFORE_AMPERE
        keys_per_tile = tile_bytes // (dim * element_bytes)
        rows = TENSOR_CORE_ROWS
        if uses_tensor_cores and not decoding:
            rows = min(max(2 * keys_per_tile, TENSOR_CORE_ROWS), MAX_ROWS)
        heads = min(head_shape.queries_per_kv_head, rows)
        head_blocks = head_shape.kv_heads * math.ceil(head_shape.queries_per_kv_head / heads)
        return cls(rows, heads, head_blocks, keys=min(max(keys_per_tile, 16), 64), dim=dim)


def decode_splits(programs: int, multiprocessors: int) -> int:
    """Return how many programs each context is split between in a decode step.

    That is enough to fill the GPU, and at least two, for the one long context in a large batch. It depends only on the
    batch's size, because a CUDA graph fixes the grid.
    """
    return min(max(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // programs, 2), MAX_SPLITS)
