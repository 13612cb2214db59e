"""Choose the back end: the fastest that this machine can run and that gives the right numbers."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from utilities.errors import LoadError, UnavailableError, one_line
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.library import load_library
from utilities.kernels.gpu.flash_attention import load_flash_attention
from utilities.kernels.gpu.gpu_info import INTERPRETER, GpuInfo, find_gpu, interpreter_is_on
from utilities.kernels.gpu.toolchain import prepare_toolchain
from utilities.kernels.interface import Backend, dtype_name
from utilities.kernels.reference import TorchBackend
from utilities.model.self_check import check_backend
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings

logger = logging.getLogger(__name__)

ON_A_GPU = ("flash_attn", "triton", "torch")
ON_A_CPU = ("cpu", "torch")
WHEEL_FOLDER = "lib/extra_dependencies"
MAX_REASON_LENGTH = 300


@dataclass(frozen=True)
class Selection:
    name: str
    backend: Backend
    why: str
    passed_over: dict[str, str]  # the faster back ends, each with its reason


def select_backend(settings: Settings, spec: DecoderSpec, stored_dtype: torch.dtype) -> Selection:
    torch.set_num_threads(settings.num_threads)
    gpu = _gpu(settings)
    names = (ON_A_GPU if gpu else ON_A_CPU) if settings.attention_backend == "auto" else (settings.attention_backend,)
    passed_over: dict[str, str] = {}
    for name in names:
        try:
            backend = _create(name, settings, spec, gpu, _dtype(name, settings, stored_dtype, gpu))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler, a driver or an extension can raise anything
            logger.debug("The %s back end failed", name, exc_info=True)
            passed_over[name] = _reason(error)
            continue
        for faster, reason in passed_over.items():
            logger.warning("Using the %s back end, which is slower than %s: %s", name, faster, reason)
        _report_dtype(settings, stored_dtype, backend.dtype, gpu)
        return Selection(name, backend, _why(settings, gpu), passed_over)
    raise LoadError(f"option.attention_backend={names[-1]} cannot be had: {passed_over[names[-1]]}")


def select_device(settings: Settings) -> torch.device:
    """For a model that brings its own kernels."""
    torch.set_num_threads(settings.num_threads)
    gpu = _gpu(settings)
    return gpu.device if gpu else torch.device("cpu")


def wheel_folders(settings: Settings) -> list[Path]:
    """The option's folder, or else the one in the model directory, in the checkpoint or beside our code."""
    if settings.flash_attn_wheel_dir:
        return [settings.path(settings.flash_attn_wheel_dir)]
    roots = [settings.model_dir, settings.model_id or settings.checkpoint, Path(__file__).parents[2]]
    return [Path(root, WHEEL_FOLDER) for root in roots if root and Path(root).is_dir()]


def _create(name: str, settings: Settings, spec: DecoderSpec, gpu: GpuInfo | None, dtype: torch.dtype) -> Backend:
    if name == "torch":
        return TorchBackend(gpu.device if gpu else torch.device("cpu"), dtype)
    if name == "cpu":
        return CpuBackend(load_library(), dtype, settings.num_threads)
    if gpu is None:
        raise UnavailableError("there is no GPU. To run its kernels slowly on the CPU, set TRITON_INTERPRET=1")
    prepare_toolchain(compiles=gpu.device.type == "cuda")
    from utilities.kernels.gpu.backend import TritonBackend  # imports Triton

    flash = load_flash_attention(gpu, dtype, spec.attention, wheel_folders(settings)) if name == "flash_attn" else None
    backend = TritonBackend(gpu, dtype, spec.attention, flash, use_graphs=not settings.enforce_eager)
    check_backend(backend, spec)
    return backend


def _gpu(settings: Settings) -> GpuInfo | None:
    if settings.attention_backend == "cpu":
        return None
    gpu = None if settings.device_id == -1 else find_gpu(settings.device_id or 0)
    if gpu is None and settings.attention_backend in ("triton", "flash_attn"):
        return INTERPRETER if interpreter_is_on() else None
    if gpu is None and settings.device_id not in (None, -1):
        if torch.cuda.is_available():
            raise LoadError(f"device_id is {settings.device_id}, but there are {torch.cuda.device_count()} GPUs")
        logger.warning(
            "Using the CPU: torch %s cannot reach GPU %d. Install a build of torch that matches the driver.",
            torch.__version__,
            settings.device_id,
        )
    return gpu


def _dtype(name: str, settings: Settings, stored: torch.dtype, gpu: GpuInfo | None) -> torch.dtype:
    dtype: torch.dtype = stored if settings.dtype == "auto" else getattr(torch, settings.dtype)
    # Only the torch back end on a CPU gains nothing from 16 bits.
    packed = settings.dtype == "auto" and stored.itemsize > 2 and (gpu is not None or name != "torch")
    lacking = dtype == torch.bfloat16 and gpu is not None and not gpu.has_bf16
    return torch.float16 if packed or lacking else dtype


def _report_dtype(settings: Settings, stored: torch.dtype, chosen: torch.dtype, gpu: GpuInfo | None) -> None:
    wanted = dtype_name(stored) if settings.dtype == "auto" else settings.dtype
    if wanted == "float32" != dtype_name(chosen):
        logger.info("Packing the fp32 checkpoint to fp16 for speed. Set option.dtype=fp32 to keep every bit.")
    elif gpu and wanted != dtype_name(chosen):
        logger.warning("Using fp16, because %s has no bf16. If the model overflows, set option.dtype=fp32.", gpu.name)


def _why(settings: Settings, gpu: GpuInfo | None) -> str:
    if settings.attention_backend != "auto":
        return "option.attention_backend asks for it"
    return f"the fastest that works on {gpu.name}" if gpu else "the fastest that works without a GPU"


def _reason(error: Exception) -> str:
    if isinstance(error, UnavailableError):
        return str(error)
    return f"it raised {type(error).__name__}: {one_line(error)[:MAX_REASON_LENGTH]}"
