"""Allocate zeroed memory on huge pages. It costs nothing until it is written."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap

import torch

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
REGION_BYTES = 256 << 20


class Arena:
    """Hands out tensors back to back from large regions.

    Weights that were streamed through ordinary 4 KiB pages would miss the TLB all the way.
    """

    def __init__(self, region_bytes: int = REGION_BYTES) -> None:
        self._region_bytes = region_bytes
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = _map_region(max(size, self._region_bytes))
        taken = self._free[:size]
        self._free = self._free[round_up(size, CACHE_LINE) :]
        return taken.view(dtype).view(shape)


def return_freed_memory() -> None:
    """Give the holes in the heap back to the system. glibc keeps any that has a lasting allocation above it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _map_region(size: int) -> torch.Tensor:
    """Map at least `size` bytes that start on a huge page."""
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only a hint, and not every kernel takes it
        mapping.madvise(mmap.MADV_HUGEPAGE)
    region = torch.frombuffer(mapping, dtype=torch.uint8)
    return region[-region.data_ptr() % HUGE_PAGE :]
