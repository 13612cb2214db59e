"""The C++ matrix kernels, called one product at a time: each is a step of one instruction."""

from __future__ import annotations

import ctypes
import math

import torch
from torch import Tensor
from torch.nn import functional

from utilities.kernels.cpu import abi
from utilities.kernels.cpu.library import Library
from utilities.kernels.cpu.memory import Arena, round_up
from utilities.kernels.cpu.packing import PackedMatrix, pack
from utilities.kernels.cpu.recorder import ROW_SKEW
from utilities.quantization.formats import Projection, Weight


class NativeMatrices:
    """Implements `MatrixBackend`. The kernels read and write torch's own tensors, and calls share no buffer."""

    device = torch.device("cpu")
    compute_dtype = torch.float32

    def __init__(self, library: Library, dtype: torch.dtype, threads: int) -> None:
        self.description = f"C++ matrix kernels ({library.instruction_set})"
        self.dtype = dtype
        self._library = library
        self._threads = threads
        self._arena = Arena()

    def load(self, weight: Weight) -> PackedMatrix:
        return pack(Projection(weight), None, self.dtype, self._arena, self._library)

    def multiply(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        rows, width = x.numel() // matrix.inputs, round_up(matrix.outputs, abi.PANEL_WIDTH)
        padding = width - matrix.outputs  # the kernels work in whole panels
        out = x.new_empty(*x.shape[:-1], width)
        op = abi.Linear(_rows(x), _rows(out), matrix=matrix.native, scale=1, clip=math.inf)
        if bias is not None:
            bias = functional.pad(bias, (0, padding)) if padding else bias.contiguous()
            op.matrix.bias = bias.data_ptr()
        if matrix.rounded_width:
            rounded = x.new_empty(rows, round_up(matrix.rounded_width, abi.PANEL_WIDTH) + ROW_SKEW)
            op.rounded = _rows(rounded)
        self._run(op, abi.Batch(tokens=rows))
        return out[..., :-padding].contiguous() if padding else out

    def look_up(self, outputs: Tensor, matrix: PackedMatrix) -> Tensor:
        if outputs.min() < 0 or outputs.max() >= matrix.outputs:
            raise IndexError(f"An index is out of range for a table of {matrix.outputs} rows")
        indices = outputs.to(torch.int32).contiguous()
        out = torch.empty(*outputs.shape, matrix.inputs, dtype=self.compute_dtype)
        op = abi.Embed(tokens=matrix.native, out=_rows(out), scale=1)
        self._run(op, abi.Batch(tokens=indices.numel(), token_ids=indices.data_ptr()))
        return out

    def _run(self, op: ctypes.Structure, batch: abi.Batch) -> None:
        instruction = abi.Instruction(abi.KINDS.index(type(op)), ctypes.addressof(op))
        self._library.run_step(instruction, 1, batch, self._threads)


def _rows(tensor: Tensor) -> abi.Rows:
    width = tensor.shape[-1]
    return abi.Rows(tensor.data_ptr(), width, width)
