"""The conversions that a load applies to every weight, in one object, so that native code can take their place."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from utilities.quantization.formats import QuantizedTensor, Weight, WeightFormat, concatenate
from utilities.quantization.ggml import BLOCK_TYPES, read_blocks, split_rows
from utilities.quantization.grouping import PackedLevels, repack
from utilities.quantization.rounding import quantize


class Converter:
    """Converts weights in torch, which works everywhere. kernels/cpu/converter.py gets the same bits faster."""

    def __init__(self, device: torch.device) -> None:
        self.device = device  # where it repacks, and leaves the result

    def row_peaks(self, tensor: Tensor) -> Tensor:
        """Return the largest magnitude in each row, without copying the tensor. A meta tensor gives 0."""
        if tensor.is_meta:
            return torch.zeros(1)
        return torch.maximum(-tensor.amin(-1), tensor.amax(-1)).float()

    def quantize(
        self, weight: Weight, format: WeightFormat, device: torch.device, importance: Tensor | None = None
    ) -> QuantizedTensor:
        """Round a matrix, as `rounding.quantize` describes."""
        return quantize(weight, format, device, importance)

    def read_blocks(self, rows: Tensor, type_name: str) -> QuantizedTensor:
        """Convert the bytes, [outputs, bytes in a row], of a matrix that has one of GGUF's `BLOCK_TYPES`."""
        runs = split_rows(rows.to(self.device))
        joined: QuantizedTensor = concatenate([read_blocks(run, BLOCK_TYPES[type_name]) for run in runs])
        return joined

    def repack(self, levels: PackedLevels, format: WeightFormat, input_order: Tensor | None) -> Tensor:
        """Return a checkpoint's levels in our own words, as `grouping.repack` describes."""
        return repack(replace(levels, words=levels.words.to(self.device)), format, input_order)


IN_TORCH = Converter(torch.device("cpu"))
