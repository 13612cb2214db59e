"""Read single tensors from a safetensors file, without parsing its header again for each.

The library parses it whenever the file is opened, which takes longer than loading a small matrix. Keeping the file open
instead would keep every tensor that was read in this process's memory.
"""

from __future__ import annotations

import json
import struct
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

HEADER_LENGTH = struct.Struct("<Q")
USUAL_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._version = self._current_version()
        with safe_open(path, framework="pt") as tensors:  # which checks the header against the file
            self.names: list[str] = list(tensors.keys())
        with path.open("rb") as file:
            (length,) = HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))
            self._header: dict[str, Any] = json.loads(file.read(length))
        self._data_start = HEADER_LENGTH.size + length

    def read(self, name: str) -> torch.Tensor:
        """Map a tensor into memory, where it stays only as long as the result does."""
        entry = self._header[name]
        start, end = (self._data_start + offset for offset in entry["data_offsets"])
        dtype = USUAL_TYPES.get(entry["dtype"])
        if dtype and end > start and start % dtype.itemsize == 0 and self._current_version() == self._version:
            # Python's own mmap would hold a file descriptor for each tensor.
            storage = torch.UntypedStorage.from_file(str(self._path), shared=False, nbytes=end)[start:]
            return torch.empty(0, dtype=dtype).set_(storage).view(entry["shape"])
        with safe_open(self._path, framework="pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
            return tensor

    def _current_version(self) -> tuple[int, ...]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns
