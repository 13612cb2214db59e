"""Choose the kernels for the matrices of a model that transformers runs."""

from __future__ import annotations

import logging

import torch

from utilities.checkpoint.tensors import FLOAT_TYPES
from utilities.errors import UnavailableError, one_line
from utilities.fallback.matrices import Kernels
from utilities.kernels.cpu.eager import EagerCpuBackend
from utilities.kernels.cpu.selection import ALLOWED_ERROR, INPUTS, OUTPUTS, ROW_COUNTS, select_library
from utilities.kernels.eager import MatrixBackend, TensorMatrices
from utilities.kernels.gpu.gpu_info import GpuInfo, find_gpu
from utilities.kernels.gpu.toolchain import prepare_toolchain
from utilities.loading.backend_selection import MAX_REASON_LENGTH, select_converter, select_device
from utilities.quantization.grouping import format_for
from utilities.quantization.rounding import quantize
from utilities.settings import Settings

logger = logging.getLogger(__name__)


def select_kernels(settings: Settings, stored_dtype: torch.dtype) -> Kernels | None:
    """Return the fastest kernels that work, or None where torch does as well with the weights as they are."""
    device = select_device(settings)
    gpu = find_gpu(device.index) if device.type == "cuda" else None
    dtype = stored_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    dtype = dtype if dtype in FLOAT_TYPES else torch.float32
    if settings.attention_backend != "torch" and (settings.quantize or not gpu):
        try:
            backend = (
                triton_matrices(gpu, dtype) if gpu else EagerCpuBackend(select_library(), dtype, settings.num_threads)
            )
            return Kernels(backend, settings.quantize, select_converter(settings))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler or a driver can raise anything
            logger.warning("Multiplying with torch, which is slower: %s", one_line(error)[:MAX_REASON_LENGTH])
    return Kernels(TensorMatrices(device, dtype), settings.quantize) if settings.quantize else None


def triton_matrices(gpu: GpuInfo, dtype: torch.dtype) -> MatrixBackend:
    """Return the back end with Triton's quantized product, once that has agreed with torch."""
    prepare_toolchain(compiles=gpu.device.type == "cuda")
    from utilities.kernels.gpu.eager import TritonMatrices  # here, because it imports Triton

    backend = TritonMatrices(gpu, dtype)
    generator = torch.Generator().manual_seed(0)
    weight = quantize(torch.randn(OUTPUTS, INPUTS, generator=generator), format_for(4, 32), torch.device("cpu"))
    for rows in ROW_COUNTS:
        x = torch.randn(rows, INPUTS, generator=generator).to(dtype)
        expected = x.float() @ weight.dequantize().T
        actual = backend.multiply(x.to(gpu.device), backend.load(weight)).cpu()
        if not (actual - expected).norm() <= ALLOWED_ERROR * expected.norm():  # so that NaN fails too
            raise UnavailableError("Triton failed the self-check. Check that it and torch were built for each other")
    return backend
