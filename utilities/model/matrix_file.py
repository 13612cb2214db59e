"""A file of quantized matrices, which is written one matrix at a time and checked as it is read.

It holds each matrix's tensors back to back, then an index in JSON, then the index's length and checksum. safetensors
would need all the matrices in memory at once, and has no checksums.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import struct
import zlib
from dataclasses import asdict
from typing import Any, BinaryIO

import torch
from torch import Tensor

from utilities.kernels.interface import dtype_name
from utilities.quantization.formats import QuantizedTensor, WeightFormat

FOOTER = struct.Struct("<QI")
RUN_BYTES = 512  # each tensor is padded to whole runs


class DamagedFileError(Exception):
    """The file does not hold what was written to it."""


class MatrixWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._index: dict[str, Any] = {}

    def add(self, name: str, matrix: QuantizedTensor) -> None:
        """Append a matrix as rounding returns it, which is with its inputs in order and unscaled."""
        tensors = {field: self._write(tensor) for field, tensor in matrix.tensors.items()}
        self._index[name] = {"format": asdict(matrix.format), "inputs": matrix.inputs, "tensors": tensors}

    def finish(self) -> None:
        index = json.dumps(self._index).encode()
        self._file.write(index + FOOTER.pack(len(index), zlib.crc32(index)))
        self._file.flush()

    def _write(self, tensor: Tensor) -> dict[str, Any]:
        data = tensor.contiguous().flatten().view(torch.uint8)
        if padding := -len(data) % RUN_BYTES:
            data = torch.cat([data, data.new_zeros(padding)])
        start = self._file.tell()
        self._file.write(data.numpy().data)
        dtype = dtype_name(tensor.dtype)
        return {"start": start, "size": len(data), "checksum": _checksum(data), "dtype": dtype, "shape": tensor.shape}


class MatrixReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        size = file.seek(0, os.SEEK_END) - FOOTER.size
        length, checksum = FOOTER.unpack(os.pread(file.fileno(), FOOTER.size, size)) if size > 0 else (0, 0)
        index = os.pread(file.fileno(), length, size - length) if length <= size else b""
        if not index or zlib.crc32(index) != checksum:
            raise DamagedFileError("its index is cut short or does not match its checksum")
        self._index: dict[str, Any] = json.loads(index)

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def read(self, name: str) -> QuantizedTensor:
        """Map a matrix into memory, where it stays only as long as the result does."""
        entry = self._index[name]
        tensors: dict[str, Any] = {field: self._map(**place) for field, place in entry["tensors"].items()}
        return QuantizedTensor(WeightFormat(**entry["format"]), entry["inputs"], **tensors)

    def _map(self, start: int, size: int, checksum: int, dtype: str, shape: list[int]) -> Tensor:
        skipped = start % mmap.ALLOCATIONGRANULARITY
        try:
            mapping = mmap.mmap(self._file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=start - skipped)
        except ValueError:
            raise DamagedFileError("it is cut short") from None
        data = torch.frombuffer(mapping, dtype=torch.uint8, offset=skipped)
        if _checksum(data) != checksum:
            raise DamagedFileError("a matrix does not match its checksum")
        return data.view(getattr(torch, dtype))[: math.prod(shape)].view(shape)


def _checksum(data: Tensor) -> int:
    """Return the CRC of the sums of each run's words. The CRC of the bytes would take longer than rounding them."""
    return zlib.crc32(data.view(torch.int64).view(-1, RUN_BYTES // 8).sum(1).numpy().data)
