"""Round and repack weights with the functions of csrc/convert/, on all cores."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from utilities.kernels.cpu import abi
from utilities.kernels.cpu.library import Library
from utilities.kernels.cpu.memory import round_up
from utilities.quantization.converter import Converter
from utilities.quantization.formats import QuantizedTensor, Weight, WeightFormat
from utilities.quantization.ggml import BLOCK_TYPES
from utilities.quantization.grouping import PackedLevels
from utilities.quantization.rounding import rounded_format


class NativeConverter(Converter):
    """Gets the bits that `Converter` does, in one pass over the weights."""

    def __init__(self, library: Library, threads: int) -> None:
        super().__init__(torch.device("cpu"))
        self._library = library
        self._threads = threads

    def row_peaks(self, tensor: Tensor) -> Tensor:
        rows, peaks = _as_rows(tensor), tensor.new_empty(tensor.shape[:-1])
        source = abi.FloatWeights(_describe_rows(rows), abi.element_number(rows.dtype), rows.shape[1])
        self._library.find_peaks(source, len(rows), peaks.data_ptr(), self._threads)
        return peaks.float()

    def quantize(
        self, weight: Weight, format: WeightFormat, device: torch.device, importance: Tensor | None = None
    ) -> QuantizedTensor:
        if isinstance(weight, QuantizedTensor):
            weight = weight.dequantize()
        *outputs, inputs = weight.shape
        result = _allocate(rounded_format(format), outputs, inputs)
        rows = _as_rows(weight)
        importance = functional.pad(
            torch.ones(inputs) if importance is None else importance, (0, result.depth - inputs)
        )
        source = abi.FloatWeights(_describe_rows(rows), abi.element_number(rows.dtype), inputs, importance.data_ptr())
        self._library.round_weights(source, _describe(result), self._threads)
        return result

    def read_blocks(self, rows: Tensor, type_name: str) -> QuantizedTensor:
        format, field_bytes, _, our_blocks = BLOCK_TYPES[type_name]
        blocks = rows.contiguous().unflatten(1, (-1, sum(field_bytes)))
        result = _allocate(format, [len(blocks)], inputs=blocks.shape[1] * our_blocks * format.block_size)
        source = abi.GgmlBlocks(_describe_rows(blocks), abi.GGML_TYPES.index(type_name.lower()))
        self._library.read_ggml_blocks(source, _describe(result), self._threads)
        return result

    def repack(self, levels: PackedLevels, format: WeightFormat, input_order: Tensor | None) -> Tensor:
        result = _allocate(format, list(levels.outputs), levels.inputs if input_order is None else len(input_order))
        words = levels.words.contiguous().T if levels.is_awq else levels.words.flatten(0, -2)
        order = None if input_order is None else input_order.data_ptr()
        source = abi.PackedLevels(words.data_ptr(), order, *words.stride(), levels.bits, levels.inputs, levels.is_awq)
        self._library.repack_levels(source, _describe(result), self._threads)
        return result.levels


def _allocate(format: WeightFormat, outputs: list[int], inputs: int) -> QuantizedTensor:
    """Return a matrix, or a stack of them, whose tensors are yet to be filled."""
    depth = round_up(inputs, format.block_size)

    def empty(is_present: bool, shared_by: int, dtype: torch.dtype) -> Tensor | None:
        return torch.empty(*outputs, depth // shared_by, dtype=dtype) if is_present else None

    return QuantizedTensor(
        format,
        inputs,
        levels=torch.empty(*outputs, depth * format.bits // 32, dtype=torch.int32),
        scales=torch.empty(*outputs, depth // format.block_size, dtype=torch.float16),
        zeros=empty(format.has_zeros, format.block_size, torch.int8),
        mins=empty(format.has_mins, format.block_size, torch.float16),
        group_scales=empty(format.has_group_scales, format.group_size, torch.int8),
        group_mins=empty(format.has_group_scales and format.has_mins, format.group_size, torch.int8),
    )


def _describe(matrix: QuantizedTensor) -> abi.Quantized:
    return abi.Quantized(
        outputs=math.prod(matrix.shape[:-1]),
        depth=matrix.depth,
        bits=matrix.format.bits,
        group_depth=matrix.format.group_size,
        block_depth=matrix.format.block_size,
        **{name: tensor.data_ptr() for name, tensor in matrix.tensors.items()},
    )


def _as_rows(tensor: Tensor) -> Tensor:
    """Return [rows, columns] with each row in one piece. That copies only a matrix that is stored transposed."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _describe_rows(rows: Tensor) -> abi.WeightRows:
    return abi.WeightRows(rows.data_ptr(), rows.stride(0) * rows.itemsize)
