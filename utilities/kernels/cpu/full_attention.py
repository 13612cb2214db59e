"""The C++ attention kernel alone, for torch code in which every token sees every other, such as a vision tower's."""

from __future__ import annotations

import torch
from torch import Tensor

from utilities.kernels.batch import PAGE_TOKENS, Batch, BatchEntry, StepLimits
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.library import Library
from utilities.kernels.cpu.recorder import Buffer
from utilities.kernels.interface import UNLIMITED_WINDOW, Attention


def full_attention(
    library: Library, dtype: torch.dtype, threads: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float
) -> Tensor:
    """Attend over one sequence, whose tensors are fp32 [tokens, heads, head_dim], as a model in `dtype` would.

    It is a step of one operation, with pages of its own, so any thread may call it while a decoder's step runs.
    """
    tokens, heads, head_dim = queries.shape
    pages = range(-(-tokens // PAGE_TOKENS))
    attention = Attention(heads, heads, head_dim, scale, lookahead=UNLIMITED_WINDOW)
    backend = CpuBackend(library, dtype, threads)
    (cache,) = backend.new_cache([attention.cache], len(pages))
    rows = [Buffer(each.flatten(1).contiguous(), only_sampled=False) for each in (queries, keys, values)]
    step = backend.compile(
        lambda ops: ops.attend(rows[0], rows[1], rows[2], None, cache, attention), StepLimits(tokens, 1, len(pages))
    )
    batch = Batch.of([BatchEntry([0] * tokens, 0, pages, sampled=tokens, spans=[range(tokens)])])
    return step(batch).unflatten(1, (heads, head_dim))
