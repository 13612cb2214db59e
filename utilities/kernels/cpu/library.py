"""Find the kernels that suit this processor, building them once if the installation has none."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock

from utilities.errors import UnavailableError
from utilities.kernels.cpu import abi
from utilities.kernels.cpu.build import BuildError, build_library, library_name
from utilities.machine import cache_directory

logger = logging.getLogger(__name__)

PREBUILT = Path(__file__).parent
PROCESSOR = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Library:
    instruction_set: str
    run_step: Callable[..., None]


def usable_instruction_sets() -> list[str]:
    """Fastest last. Asking torch honours `ATEN_CPU_CAPABILITY`, but its answer does not mention VNNI."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability != "AVX512":
        return ["AVX2"] if capability == "AVX2" else []
    has_vnni = PROCESSOR.is_file() and "avx512_vnni" in PROCESSOR.read_text()
    return ["AVX2", "AVX512", "AVX512-VNNI"] if has_vnni else ["AVX2", "AVX512"]


def load_library(instruction_set: str | None = None) -> Library:
    if not (usable := usable_instruction_sets()):
        raise UnavailableError("the C++ kernels need an x86-64 processor with AVX2. Use one, or a GPU")
    instruction_set = instruction_set or usable[-1]
    try:
        run_step = ctypes.CDLL(str(library_file(instruction_set))).run_step
    except BuildError as error:
        raise UnavailableError(f"the C++ kernels are not built, and {error}") from error
    except OSError as error:
        raise UnavailableError(
            f"the C++ kernels cannot be loaded ({error}). Reinstall on this machine, or set DJL_LLM_CACHE to a "
            "folder that can be written and executed"
        ) from error
    run_step.argtypes = [ctypes.POINTER(abi.Instruction), abi.Index, ctypes.POINTER(abi.Batch), abi.Index]
    run_step.restype = None
    return Library(instruction_set, run_step)


def library_file(instruction_set: str) -> Path:
    if (prebuilt := PREBUILT / library_name(instruction_set)).exists():
        return prebuilt
    library = cache_directory() / library_name(instruction_set)
    with FileLock(library.with_suffix(".lock")):  # workers start together
        if not library.exists():
            logger.info("Building the C++ kernels, once, into %s", library.parent)
            build_library(instruction_set, library.parent)
    return library
