"""The C++ sampling kernel. It shares a step's rows among the threads, and no row's result depends on another's."""

from __future__ import annotations

import torch

from utilities.kernels.cpu import abi
from utilities.kernels.cpu.library import Library
from utilities.kernels.sampling import Result, SamplingBatch


def sample(library: Library, threads: int, logits: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
    if logits.dtype != torch.float32 or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    results = torch.empty(len(logits), len(Result))
    native_batch = abi.SamplingBatch(
        logits=logits.data_ptr(),
        **{name: array.ctypes.data for name, array in vars(batch).items()},
        results=results.data_ptr(),
        rows=len(logits),
        vocabulary=logits.shape[1],
        stride=logits.stride(0),
        mask_bytes=batch.masks.shape[1],
    )
    library.sample_rows(native_batch, threads)
    return results
