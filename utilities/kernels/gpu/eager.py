"""Triton's quantized product, for torch code that calls it one product at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from utilities.kernels.eager import TensorMatrices
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.packing import PackedMatrix, pack
from utilities.kernels.gpu.product import multiply
from utilities.kernels.gpu.unpacking import look_up_rows
from utilities.kernels.interface import Matrix
from utilities.quantization.formats import Weight


class TritonMatrices(TensorMatrices):
    """Implements `MatrixBackend` on one GPU, or in Triton's interpreter."""

    def __init__(self, gpu: GpuInfo, dtype: torch.dtype) -> None:
        super().__init__(gpu.device, dtype)
        self.description = f"Triton back end on {gpu.name}"
        self.compute_dtype = dtype
        self._gpu = gpu

    def load(self, weight: Weight) -> Matrix:
        return pack(super().load(weight))

    def multiply(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if not isinstance(matrix, PackedMatrix):
            return super().multiply(x, matrix, bias)
        with torch.cuda.device_of(x):  # Triton launches on the calling thread's device
            y = multiply(x.reshape(-1, matrix.inputs).contiguous(), matrix, bias, self._gpu)
        return y.view(*x.shape[:-1], -1)

    def look_up(self, outputs: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(matrix, PackedMatrix):
            return super().look_up(outputs, matrix)
        if ((outputs < 0) | (outputs >= matrix.outputs)).any():  # the kernel would read beyond the table
            raise IndexError(f"an index is out of range for a table of {matrix.outputs} rows")
        with torch.cuda.device_of(outputs):
            return look_up_rows(outputs.flatten(), matrix, self.compute_dtype).reshape(*outputs.shape, -1)
