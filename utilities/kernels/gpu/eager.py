"""Triton's quantized product, for torch code that calls it one product at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from utilities.kernels.eager import TensorMatrices
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.quantized_linear import quantized_linear
from utilities.quantization.formats import QuantizedTensor, Weight


class TritonMatrices(TensorMatrices):
    """Implements `MatrixBackend` on one GPU, or in Triton's interpreter."""

    def __init__(self, gpu: GpuInfo, dtype: torch.dtype) -> None:
        super().__init__(gpu.device, dtype)
        self.description = f"Triton back end on {gpu.name}"
        self.compute_dtype = dtype
        self._gpu = gpu

    def multiply(self, x: Tensor, matrix: Weight, bias: Tensor | None = None) -> Tensor:
        if not isinstance(matrix, QuantizedTensor):
            return super().multiply(x, matrix, bias)
        with torch.cuda.device_of(x):  # Triton launches on the calling thread's device
            y = quantized_linear(x.reshape(-1, matrix.inputs).contiguous(), matrix, bias, self._gpu)
        return y.view(*x.shape[:-1], -1)
