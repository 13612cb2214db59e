"""Find the kernels that suit this processor, building them once if the installation has none."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from utilities.errors import UnavailableError
from utilities.kernels.cpu import abi
from utilities.kernels.cpu.build import (
    INSTRUCTION_SETS,
    BuildError,
    build_library,
    buildable_instruction_sets,
    library_name,
)
from utilities.system.machine import cache_directory

logger = logging.getLogger(__name__)

PREBUILT = Path(__file__).parent
CPUINFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Library:
    instruction_set: str
    find_peaks: Callable[..., None]
    round_weights: Callable[..., None]
    read_ggml_blocks: Callable[..., None]
    repack_levels: Callable[..., None]
    choose_kernel: Callable[..., None]
    pack_panels: Callable[..., None]
    run_step: Callable[..., None]
    multiply_rows: Callable[..., None]
    sample_rows: Callable[..., None]


def usable_instruction_sets() -> list[str]:
    """Return the builds that this processor can run, fastest last. `ATEN_CPU_CAPABILITY` can lower the choice."""
    capability = torch.backends.cpu.get_cpu_capability()
    cpuinfo_flags = set(CPUINFO.read_text().split()) if CPUINFO.is_file() else set()
    if "amx_tile" in cpuinfo_flags and not _request_amx():
        cpuinfo_flags.remove("amx_tile")

    def is_usable(name: str) -> bool:
        needs = INSTRUCTION_SETS[name]
        torch_agrees = not needs.torch_capabilities or capability in needs.torch_capabilities
        return torch_agrees and cpuinfo_flags.issuperset(needs.cpuinfo_flags)

    return list(filter(is_usable, buildable_instruction_sets()))


@cache
def _request_amx() -> bool:
    """Ask Linux to let this process use AMX's tile registers, and return whether it may."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0:
        return True
    logger.warning("This processor has AMX, but the system does not allow its use, so bf16 products are slower.")
    return False


def load_library(instruction_set: str | None = None) -> Library:
    """Load the kernels for this instruction set, or else the fastest that the processor can run."""
    instruction_set = instruction_set or usable_instruction_sets()[-1]
    try:
        library = ctypes.CDLL(str(library_file(instruction_set)))
    except BuildError as error:
        raise UnavailableError(f"the C++ kernels are not built, and {error}") from error
    except OSError as error:
        raise UnavailableError(
            f"the C++ kernels cannot be loaded ({error}). Reinstall on this machine, or set DJL_LLM_CACHE to a "
            "folder that can be written and executed"
        ) from error
    functions = {name: ctypes.CFUNCTYPE(None, *arguments)((name, library)) for name, arguments in abi.FUNCTIONS.items()}
    return Library(instruction_set, **functions)


def library_file(instruction_set: str) -> Path:
    """Return the path of the installed library, or else of one that is built once into the cache."""
    prebuilt = PREBUILT / library_name(instruction_set)
    if prebuilt.exists():
        return prebuilt
    library = cache_directory() / library_name(instruction_set)
    with FileLock(library.with_suffix(".lock")):  # workers start together
        if not library.exists():
            logger.info("Building the C++ kernels, once, into %s", library.parent)
            build_library(instruction_set, library.parent)
    return library
