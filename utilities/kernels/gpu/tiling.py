"""How attention is cut into Triton programs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from utilities.kernels.cache import HeadShape
from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo
from utilities.kernels.gpu.tuning import choose_tile

TENSOR_CORE_ROWS = 16  # the fewest rows that tensor cores multiply
HOPPER = (9, 0)
MAX_KEYS = 64
TILE_BYTES = 16 << 10  # of one tile of keys or of values. A prompt's tile of queries may be twice as large
TILE_BYTES_BEFORE_AMPERE = 4 << 10  # Triton uses no tensor cores there, and more would spill from the registers
# The shared memory for tiles. The first is what sm_86 and sm_89 have, less some for the softmax's weights.
SHARED_BYTES, HOPPER_SHARED_BYTES = 92 << 10, 160 << 10


@dataclass(frozen=True)
class SpanAttention:
    """A problem for the attention kernel, as a table of tuned tiles names it."""

    heads: int
    kv_heads: int
    head_dim: int
    element_bytes: int
    decoding: bool
    has_bias: bool  # a relative one, whose tiles take shared memory too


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
    warps: int
    stages: int
    programs_per_multiprocessor: int  # that the contexts are split to give

    @property
    def tokens(self) -> int:
        return self.rows // self.heads

    @classmethod
    def of(
        cls, head_shape: HeadShape, gpu: GpuInfo, element_bytes: int, decoding: bool, has_bias: bool = False
    ) -> Tiling:
        """Return the tiling that was tuned for these heads, or else the default."""
        problem = SpanAttention(
            head_shape.heads, head_shape.kv_heads, head_shape.head_dim, element_bytes, decoding, has_bias
        )
        default = cls._default(problem, gpu)
        return choose_tile(problem, default, default._variations(), gpu)

    @classmethod
    def _default(cls, problem: SpanAttention, gpu: GpuInfo) -> Tiling:
        """Choose the largest blocks that stay in the registers, with two tiles of keys on their way if they fit."""
        dim = max(16, 1 << (problem.head_dim - 1).bit_length())  # a power of two
        row_bytes = dim * problem.element_bytes
        uses_tensor_cores, is_hopper = gpu.capability >= AMPERE, gpu.capability == HOPPER
        keys = min(max((TILE_BYTES if uses_tensor_cores else TILE_BYTES_BEFORE_AMPERE) // row_bytes, 16), MAX_KEYS)
        is_fp32 = problem.element_bytes == 4  # which is multiplied in ordinary registers
        rows, warps = TENSOR_CORE_ROWS, 4
        if uses_tensor_cores and not problem.decoding:
            rows = min(TILE_BYTES // row_bytes, 64) if is_fp32 else min(2 * TILE_BYTES // row_bytes, 128)
            rows, warps = max(rows, TENSOR_CORE_ROWS), 8
            if is_fp32 or (dim >= 128 and not is_hopper):  # before Hopper, the keys take registers too
                keys = min(keys, 32)
        free_rows = (HOPPER_SHARED_BYTES if is_hopper else SHARED_BYTES) // row_bytes - rows
        has_third_stage = uses_tensor_cores and not is_fp32 and not problem.has_bias and free_rows >= 4 * keys
        group = problem.heads // problem.kv_heads
        heads = min(group, rows)
        return cls(
            rows,
            heads,
            head_blocks=problem.kv_heads * math.ceil(group / heads),
            keys=keys,
            dim=dim,
            warps=warps,
            stages=3 if has_third_stage else 2,
            programs_per_multiprocessor=4 if problem.decoding else 2,
        )

    def _variations(self) -> Iterator[Tiling]:
        """Yield the tilings worth timing. All have the same rows, since a batch's spans are cut to fit those."""
        for programs in (self.programs_per_multiprocessor * 2, self.programs_per_multiprocessor // 2):
            yield replace(self, programs_per_multiprocessor=programs)
        yield replace(self, stages=self.stages + 1)
        yield replace(self, keys=max(self.keys // 2, 16), stages=self.stages + 1)
        yield replace(self, keys=self.keys * 2)
        yield replace(self, warps=self.warps // 2)
