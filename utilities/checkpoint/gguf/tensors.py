"""Read a GGUF model's tensors, by the index that folder.py wrote."""

from __future__ import annotations

import math
from collections.abc import Set
from functools import cached_property
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from utilities.checkpoint.files import GGUF_INDEX, read_json
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import Shape, Tensors
from utilities.errors import LoadError
from utilities.quantization.converter import Converter
from utilities.quantization.formats import INT8, QuantizedTensor, Weight, WeightFormat, to_dense
from utilities.quantization.ggml import BLOCK_TYPES, split_rows

TORCH_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufTensors(Tensors):
    method = "GGUF"

    def __init__(self, checkpoint: Checkpoint, converter: Converter) -> None:
        super().__init__(checkpoint, converter)
        index = read_json(checkpoint.folder / GGUF_INDEX)
        if index.get("format_version") != 1:
            raise LoadError(f"{checkpoint.folder / GGUF_INDEX} was written by a newer djl-llm-handlers. Install that")
        self._files: dict[str, str] = index["weight_map"]
        self._entries: dict[str, dict[str, Any]] = index["tensors"]

    @cached_property
    def names(self) -> Set[str]:
        return self._entries.keys() - set(map(self._scale_name, self._entries))

    def format_of(self, name: str, shape: Shape, is_table: bool) -> WeightFormat | None:
        stored_type = self._entry(name)["type"]
        if stored_type in TORCH_TYPES:
            return None
        return INT8 if self.needs_rounding(name, shape) else BLOCK_TYPES[stored_type].format

    def needs_rounding(self, name: str, shape: Shape) -> bool:
        return self._entry(name)["type"] not in BLOCK_TYPES

    def read(self, name: str, shape: Shape) -> Weight:
        entry = self._entry(name)
        weight = _decode(self._map(name).view(math.prod(entry["shape"][:-1]), -1), entry["type"], name, self.converter)
        rows = entry["shape"][:-1]
        if isinstance(weight, QuantizedTensor):
            weight = weight.map(lambda tensor: tensor.view(*rows, -1))
        else:
            weight = weight.view(*rows, -1)
        if scale_name := self._scale_name(name):
            weight = self._apply_scale(weight, scale_name)
        if head_dim := entry.get("interleaved_head_dim"):
            order = torch.arange(len(weight))
            weight = weight[rearrange(order, "(head pair half) -> (head half pair)", half=2, pair=head_dim // 2)]
        return weight - entry["added"] if "added" in entry else weight

    def _scale_name(self, name: str) -> str | None:
        """Return the name of the tensor that a matrix is to be multiplied by, as NVFP4's are, if it has one."""
        scale_name = f"{name.removesuffix('.weight')}.scale"
        return scale_name if name.endswith(".weight") and scale_name in self._entries else None

    def _apply_scale(self, weight: Weight, scale_name: str) -> Weight:
        """Multiply by one number, or by one for each output or each expert."""
        scale = to_dense(self.read(scale_name, ()), torch.float32)
        if scale.numel() not in (1, len(weight)):
            raise LoadError(f"{scale_name} has {scale.numel()} numbers, and should have 1 or {len(weight)}")
        factors = scale.view(-1, *[1] * (len(weight.shape) - 1))
        return weight.scaled(factors) if isinstance(weight, QuantizedTensor) else weight.float() * factors

    def _entry(self, name: str) -> dict[str, Any]:
        if name not in self._entries:
            raise LoadError(f"{min(self._files.values())} has no tensor for {name}, which its metadata calls for")
        return self._entries[name]

    def _map(self, name: str) -> Tensor:
        """Map a tensor's bytes into memory, where they stay only as long as the result does."""
        entry, file = self._entries[name], self.checkpoint.folder / self._files[name]
        try:
            return torch.from_numpy(np.memmap(file, np.uint8, mode="c", offset=entry["offset"], shape=entry["bytes"]))
        except (OSError, ValueError) as error:
            raise LoadError(f"{file} is missing or cut short: {error}") from error


def _decode(rows: Tensor, stored_type: str, name: str, converter: Converter) -> Weight:
    """Convert [rows, bytes]. The gguf library widens the types that our kernels lack, such as IQ3_S, to fp16."""
    if stored_type in TORCH_TYPES:
        return rows.view(TORCH_TYPES[stored_type])
    if stored_type in BLOCK_TYPES:
        return converter.read_blocks(rows, stored_type)
    try:
        import gguf  # only here, so that a package needs it only for such a type

        ggml_type = gguf.GGMLQuantizationType[stored_type]
        return torch.cat([torch.from_numpy(gguf.dequantize(run.numpy(), ggml_type)).half() for run in split_rows(rows)])
    except (ImportError, KeyError, NotImplementedError) as error:
        raise LoadError(
            f"{name} has the type {stored_type}, which our kernels lack and no installed gguf library decodes. Use a "
            "file with K quants, such as Q4_K_M"
        ) from error
