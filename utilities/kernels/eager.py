"""The matrix kernels alone, for torch code that calls them one product at a time."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from utilities.kernels.interface import Matrix
from utilities.kernels.tensor_ops import TensorStorage, apply_projection
from utilities.quantization.formats import Projection, Weight, to_dense


class MatrixBackend(Protocol):
    """Holds matrices in its own layout, and multiplies by them. Any thread may call it while a decoder's step runs."""

    description: str
    device: torch.device
    dtype: torch.dtype  # of the weights that are not quantized
    compute_dtype: torch.dtype  # of the inputs and the outputs

    def load(self, weight: Weight) -> Matrix:
        """Copy [outputs, inputs] into the back end's own memory. Only one thread may load at a time."""

    def multiply(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """Return `x @ matrix.T + bias`, for an `x` of [..., inputs] that is not empty."""

    def look_up(self, outputs: Tensor, matrix: Matrix) -> Tensor:
        """Return the weights of these outputs, as [..., inputs]."""


class TensorMatrices(TensorStorage):
    """Implements `MatrixBackend` in plain torch, on any device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, compute_dtype=torch.float32 if device.type == "cpu" else dtype)
        self.description = f"torch back end on {device}"

    def load(self, weight: Weight) -> Weight:
        return self.copy(Projection(weight)).weight

    def multiply(self, x: Tensor, matrix: Weight, bias: Tensor | None = None) -> Tensor:
        return apply_projection(x, Projection(matrix, bias))

    def look_up(self, outputs: Tensor, matrix: Weight) -> Tensor:
        return to_dense(matrix[outputs], self.compute_dtype)
