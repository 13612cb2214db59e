"""Choose the kernels for the matrices of a model that transformers runs."""

from __future__ import annotations

import logging

import torch

from utilities.checkpoint.tensors import FLOAT_TYPES
from utilities.errors import one_line
from utilities.fallback.matrices import Kernels
from utilities.kernels.cpu.eager import EagerCpuBackend
from utilities.kernels.cpu.selection import INPUTS, OUTPUTS, select_library
from utilities.kernels.eager import MatrixBackend, TensorMatrices
from utilities.kernels.gpu.gpu_info import GpuInfo, find_gpu
from utilities.kernels.gpu.toolchain import prepare_toolchain
from utilities.loading.backend_selection import MAX_REASON_LENGTH, select_converter, select_device
from utilities.model.modules import Role
from utilities.model.recipes import RECIPES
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
            backend: MatrixBackend
            if gpu and settings.quantize:
                backend = triton_matrices(gpu, dtype, settings.quantize)
            else:
                backend = EagerCpuBackend(select_library(), dtype, settings.num_threads)
            return Kernels(backend, settings.quantize, select_converter(settings))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler or a driver can raise anything
            logger.warning("Multiplying with torch, which is slower: %s", one_line(error)[:MAX_REASON_LENGTH])
    return Kernels(TensorMatrices(device, dtype), settings.quantize) if settings.quantize else None


def triton_matrices(gpu: GpuInfo, dtype: torch.dtype, quantize: str) -> MatrixBackend:
    """Return the back end with Triton's quantized product, once that has agreed with torch in the recipe's formats."""
    prepare_toolchain(compiles=gpu.device.type == "cuda")
    from utilities.kernels.gpu.eager import TritonMatrices  # here, because it imports Triton
    from utilities.loading.product_check import Variant, check_products

    formats = {RECIPES[quantize](role, INPUTS, False) for role in Role}
    check_products([Variant(format, OUTPUTS, INPUTS, has_bias=True, is_table=True) for format in formats], gpu, dtype)
    return TritonMatrices(gpu, dtype)
