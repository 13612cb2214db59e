"""Choose the device, the back end and the weights' type."""

from __future__ import annotations

import logging

import torch

from utilities.errors import LoadError
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.library import KernelsUnavailableError, load_library
from utilities.kernels.interface import Backend
from utilities.kernels.reference import TorchBackend
from utilities.settings import Settings

logger = logging.getLogger(__name__)


def select_backend(settings: Settings, stored_dtype: torch.dtype) -> Backend:
    torch.set_num_threads(settings.num_threads)
    device = _device(settings)
    if device.type == "cuda":
        return TorchBackend(device, _half_unless_asked(settings, stored_dtype))
    if settings.attention_backend != "torch":
        try:
            library = load_library()
        except KernelsUnavailableError as reason:
            if settings.attention_backend == "cpu":
                raise LoadError(f"option.attention_backend=cpu cannot be had: {reason}") from reason
            logger.warning("Using the torch back end, which is several times slower: %s", reason)
        else:
            return CpuBackend(library, _half_unless_asked(settings, stored_dtype), settings.num_threads)
    return TorchBackend(device, stored_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype))


def _device(settings: Settings) -> torch.device:
    if settings.attention_backend == "cpu" or settings.device_id == -1:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if settings.device_id is not None:
            logger.warning(
                "Using the CPU: torch %s cannot reach GPU %d. Install a build of torch that matches the driver.",
                torch.__version__,
                settings.device_id,
            )
        return torch.device("cpu")
    return torch.device("cuda", settings.device_id or 0)


def _half_unless_asked(settings: Settings, stored_dtype: torch.dtype) -> torch.dtype:
    if settings.dtype != "auto":
        asked: torch.dtype = getattr(torch, settings.dtype)
        return asked
    if stored_dtype.itemsize == 2:
        return stored_dtype
    logger.info("Packing the fp32 checkpoint to fp16 for speed. Set option.dtype=fp32 to keep every bit.")
    return torch.float16
