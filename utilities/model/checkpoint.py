"""A checkpoint's config and tensors."""

from __future__ import annotations

from collections.abc import Iterator, KeysView
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from utilities.errors import LoadError
from utilities.model.files import read_json, weight_files


class Checkpoint:
    """Each read maps its file anew, so a tensor's pages leave the process as soon as the tensor is dropped."""

    def __init__(self, folder: Path, *, with_weights: bool = True) -> None:
        self.folder = folder
        self._with_weights = with_weights
        self.config: dict[str, Any] = read_json(folder / "config.json")

    @property
    def tensor_names(self) -> KeysView[str]:
        return self._file_of.keys()

    def read(self, name: str) -> torch.Tensor:
        file = self._file_of.get(name)
        if file is None:
            raise LoadError(f"{self.folder} has no tensor {name}, which its config.json calls for")
        with _reading(file):
            if file.suffix != ".safetensors":
                return _unpickle(file)[name].detach()
            with safe_open(file, framework="pt") as tensors:
                tensor: torch.Tensor = tensors.get_tensor(name)
                return tensor

    @cached_property
    def _file_of(self) -> dict[str, Path]:
        files = weight_files(self.folder) if self._with_weights else []
        return {name: file for file in files for name in self._names_in(file)}

    def _names_in(self, file: Path) -> list[str]:
        with _reading(file):
            if file.suffix != ".safetensors":
                return list(_unpickle(file))
            with safe_open(file, framework="pt") as tensors:
                return list(tensors.keys())


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return tensors


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickle, zip and safetensors each raise kinds of their own
        reason = str(error).partition("\n")[0]
        raise LoadError(f"{file} is damaged or holds more than tensors: {reason}") from error
