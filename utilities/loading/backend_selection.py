"""Choose the device and the back end: the fastest that this machine can run and that gives the right numbers."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from utilities.errors import LoadError, UnavailableError, UnsupportedError, one_line
from utilities.kernels import reference_sampler
from utilities.kernels.cpu import sampler as cpu_sampler
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.converter import NativeConverter
from utilities.kernels.cpu.packing import FINE_DTYPE
from utilities.kernels.cpu.selection import select_library
from utilities.kernels.gpu.flash_attention import load_flash_attention
from utilities.kernels.gpu.gpu_info import INTERPRETER, GpuInfo, find_gpu, interpreter_is_on
from utilities.kernels.gpu.toolchain import prepare_toolchain
from utilities.kernels.interface import Backend, dtype_name
from utilities.kernels.reference import TorchBackend
from utilities.kernels.sampling import SampleKernel
from utilities.loading.self_check import check_backend, check_sampler
from utilities.model.blocks.attention import AttentionBlock
from utilities.model.heads.hidden_states import HiddenStates
from utilities.model.spec import DecoderSpec
from utilities.quantization.converter import IN_TORCH, Converter
from utilities.settings import Settings

logger = logging.getLogger(__name__)

# Fastest first.
GPU_BACKENDS = ("flash_attn", "triton", "torch")
CPU_BACKENDS = ("cpu", "torch")
WHEEL_FOLDER = "lib/extra_dependencies"
MAX_REASON_LENGTH = 300


@dataclass(frozen=True)
class Selection:
    """The chosen back end, with the explanation that `djl-llm doctor` prints."""

    name: str
    backend: Backend
    why: str
    passed_over: dict[str, str]  # each faster back end, with the reason that it could not be used


def select_backend(settings: Settings, spec: DecoderSpec, stored_dtype: torch.dtype) -> Selection:
    """Return the first back end that works, and warn once about each faster one that does not."""
    torch.set_num_threads(settings.num_threads)
    gpu = _select_gpu(settings)
    if settings.attention_backend != "auto":
        candidates: tuple[str, ...] = (settings.attention_backend,)
        why = "option.attention_backend asks for it"
    elif gpu:
        candidates = GPU_BACKENDS[1:] if spec.is_bidirectional else GPU_BACKENDS  # flash-attn gets only causal prompts
        why = f"the fastest that works on {gpu.name}"
    else:
        candidates, why = CPU_BACKENDS, "the fastest that works without a GPU"

    passed_over: dict[str, str] = {}
    for name in candidates:
        try:
            dtype = _select_dtype(name, settings, spec, stored_dtype, gpu)
            backend = _create_backend(name, settings, spec, gpu, dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler, a driver or an extension can raise anything
            logger.debug("The %s back end failed", name, exc_info=True)
            passed_over[name] = _describe_failure(error)
            continue
        for faster, reason in passed_over.items():
            logger.warning("Using the %s back end, which is slower than %s: %s", name, faster, reason)
        _report_dtype_change(settings, stored_dtype, backend.dtype, gpu)
        return Selection(name, backend, why, passed_over)
    raise LoadError(f"option.attention_backend={candidates[-1]} is not available: {passed_over[candidates[-1]]}")


def check_backend_allows_fallback(settings: Settings, reason: UnsupportedError) -> None:
    """Raise if the options name a back end of ours, which transformers' model would not run on."""
    if settings.attention_backend not in ("auto", "torch"):
        raise LoadError(f"option.attention_backend={settings.attention_backend} is not available: {reason}") from None


def select_device(settings: Settings) -> torch.device:
    """Return the device alone, for a model that does not run on one of our back ends."""
    torch.set_num_threads(settings.num_threads)
    gpu = _select_gpu(settings)
    return gpu.device if gpu else torch.device("cpu")


def runs_on_gpu(settings: Settings) -> bool:
    return settings.attention_backend != "cpu" and _wanted_gpu(settings) is not None


def keeps_fp8(settings: Settings) -> bool:
    """Whether the back end can hold FP8 weights as they are. On a CPU they are rounded to int8."""
    return runs_on_gpu(settings) or settings.attention_backend in ("triton", "flash_attn")


def select_sampler(device: torch.device, settings: Settings) -> SampleKernel:
    """Return the fastest sampling kernel that works, for a model or a back end that brings none of its own."""
    try:
        if device.type != "cuda":
            return partial(cpu_sampler.sample, select_library(), settings.num_threads)
        prepare_toolchain(compiles=True)
        from utilities.kernels.gpu import sampler  # here, because it imports Triton

        check_sampler(sampler.sample, device)
        return sampler.sample
    except Exception as error:  # a compiler or a driver can raise anything
        logger.warning("Sampling with numpy, which is slower: %s", _describe_failure(error))
        return reference_sampler.sample


def select_converter(settings: Settings) -> Converter:
    """Return what unpacks and rounds the weights: the C++ library, if the model is to run on that, or else torch.

    torch does that on the GPU, if there is one.
    """
    if settings.attention_backend != "cpu" and (gpu := _wanted_gpu(settings)):
        return Converter(gpu.device)
    if settings.attention_backend in ("cpu", "auto"):
        with suppress(UnavailableError):  # `select_backend` reports it
            return NativeConverter(select_library(), settings.num_threads)
    return IN_TORCH


def wheel_folders(settings: Settings) -> list[Path]:
    """Return the folders to search for flash-attn wheels.

    That is the option's folder, or else the one in the model directory and the one beside our code. A checkpoint's
    folder is never searched, since a wheel is code.
    """
    if settings.flash_attn_wheel_dir:
        return [settings.path(settings.flash_attn_wheel_dir)]
    roots = [settings.model_dir, Path(__file__).parents[2]]
    return [Path(root, WHEEL_FOLDER) for root in roots if root and Path(root).is_dir()]


def _create_backend(
    name: str, settings: Settings, spec: DecoderSpec, gpu: GpuInfo | None, dtype: torch.dtype
) -> Backend:
    if name == "torch":
        reference = TorchBackend(gpu.device if gpu else torch.device("cpu"), dtype)
        if reference.device.type == "cuda":  # numpy would need all the logits copied to the host
            reference.sample = select_sampler(reference.device, settings)
        return reference
    if name == "cpu":
        return CpuBackend(select_library(), dtype, settings.num_threads)
    if gpu is None:
        raise UnavailableError("there is no GPU. To run its kernels slowly on the CPU, set TRITON_INTERPRET=1")
    prepare_toolchain(compiles=gpu.device.type == "cuda")
    from utilities.kernels.gpu.backend import TritonBackend  # here, because it imports Triton

    if name == "flash_attn" and any(isinstance(mixer, AttentionBlock) and mixer.sinks for mixer in spec.mixers):
        raise UnavailableError("it has no attention sinks, which this model needs. Set option.attention_backend=triton")
    shapes = spec.kv_caches
    flash = load_flash_attention(gpu, dtype, shapes, wheel_folders(settings)) if name == "flash_attn" else None
    backend = TritonBackend(gpu, dtype, shapes, flash, use_graphs=not settings.enforce_eager)
    check_backend(backend, spec, gpu)
    return backend


def _select_gpu(settings: Settings) -> GpuInfo | None:
    """Return the GPU that the options ask for, or None to run on the CPU."""
    if settings.attention_backend == "cpu":
        return None
    if gpu := _wanted_gpu(settings):
        # Where torch prefers cuDNN's attention, that plans again for each new shape, and so at every token.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return gpu
    if settings.attention_backend in ("triton", "flash_attn"):
        return INTERPRETER if interpreter_is_on() else None
    if settings.device_id not in (None, -1):
        if torch.cuda.is_available():
            raise LoadError(f"device_id is {settings.device_id}, but there are {torch.cuda.device_count()} GPUs")
        logger.warning(
            "Using the CPU: torch %s cannot reach GPU %d. Install a build of torch that matches the driver.",
            torch.__version__,
            settings.device_id,
        )
    return None


def _wanted_gpu(settings: Settings) -> GpuInfo | None:
    return None if settings.device_id == -1 else find_gpu(settings.device_id or 0)


def _select_dtype(
    backend_name: str, settings: Settings, spec: DecoderSpec, stored: torch.dtype, gpu: GpuInfo | None
) -> torch.dtype:
    """Return the type to hold the weights in: the option's, or else the checkpoint's, with fp32 packed to fp16.

    Vectors are compared with others that were stored long ago, so on a CPU a model that pools must be more exact than
    bf16. Any rounding could change a token's experts, so one that has those is in fp32. On a GPU it keeps its own
    type: the activations there are in the weights' type, and some overflow fp16.
    """
    gains_from_16_bits = gpu is not None or backend_name != "torch"
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
    elif isinstance(spec.head, HiddenStates):
        on_a_cpu = FINE_DTYPE if backend_name == "cpu" and not spec.has_experts else torch.float32
        dtype = stored if gpu else on_a_cpu
    elif stored == torch.float32 and gains_from_16_bits:
        dtype = torch.float16
    else:
        dtype = stored
    if dtype == torch.bfloat16 and gpu and not gpu.has_bf16:
        return torch.float16
    return dtype


def _report_dtype_change(settings: Settings, stored: torch.dtype, chosen: torch.dtype, gpu: GpuInfo | None) -> None:
    wanted = dtype_name(stored) if settings.dtype == "auto" else settings.dtype
    if wanted == dtype_name(chosen):
        return
    if wanted == "float32":
        name = "int16" if chosen == torch.int16 else "fp16"
        logger.info("Packing the fp32 checkpoint to %s for speed. Set option.dtype=fp32 to keep every bit.", name)
    elif gpu:
        logger.warning("Using fp16, because %s has no bf16. If the model overflows, set option.dtype=fp32.", gpu.name)


def _describe_failure(error: Exception) -> str:
    if isinstance(error, UnavailableError):
        return str(error)
    return f"it raised {type(error).__name__}: {one_line(error)[:MAX_REASON_LENGTH]}"
