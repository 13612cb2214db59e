"""Get a working flash-attn: the installed one, or else a bundled wheel."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from utilities.errors import UnavailableError
from utilities.kernels.cache import HeadShape
from utilities.kernels.gpu import flash_wheels
from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo


@dataclass(frozen=True)
class FlashAttention:
    varlen: Callable[..., torch.Tensor]  # flash_attn_varlen_func
    source: str  # where it was found, for the log


def load_flash_attention(
    gpu: GpuInfo, dtype: torch.dtype, head_shapes: Iterable[HeadShape], folders: Sequence[Path]
) -> FlashAttention:
    """Import a flash-attn that can run this model, or raise `UnavailableError` with the reason and the remedy."""
    if gpu.capability < AMPERE:
        capability = ".".join(map(str, gpu.capability))
        raise UnavailableError(
            f"it needs compute capability 8.0, and {gpu.name} has {capability}. On a newer GPU, "
            f"{flash_wheels.fitting_name()} would fit"
        )
    if dtype == torch.float32:
        raise UnavailableError("it has no fp32 kernels. Set option.dtype to fp16 or bf16")
    for shape in head_shapes:
        if shape.head_dim > 256 or shape.head_dim % 8:
            raise UnavailableError(f"it needs a head size that is a multiple of 8 up to 256, not {shape.head_dim}")

    reasons = []
    if _is_installed():
        try:
            flash_wheels.probe()
            return _import_flash_attn("the installed package")
        except UnavailableError as reason:
            reasons.append(f"the installed package {reason}")
    found = flash_wheels.survey(folders)
    for wheel in found.fitting:
        try:
            sys.path.insert(0, str(flash_wheels.install(wheel)))
            return _import_flash_attn(str(wheel))
        except (UnavailableError, OSError) as reason:
            reasons.append(f"{wheel.name} {reason}")
    why = "; ".join(reasons + found.rejected) or "it is not installed, and there is no wheel"
    raise UnavailableError(f"{why}. {flash_wheels.remedy(folders[0])}")


def _is_installed() -> bool:
    return importlib.util.find_spec("flash_attn") is not None


def _import_flash_attn(source: str) -> FlashAttention:
    importlib.invalidate_caches()
    return FlashAttention(importlib.import_module("flash_attn").flash_attn_varlen_func, source)
