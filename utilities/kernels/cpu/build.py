"""Compile the kernels. setup.py runs this file too, so it imports only the standard library."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "csrc"

FLAGS = [
    "-std=c++17",
    "-O3",
    "-shared",
    "-fPIC",
    "-fopenmp",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # so the only fused multiply-adds are those that the source spells out, in every tile alike
    "-fno-math-errno",
]


class InstructionSet(NamedTuple):
    """One build of the kernels, and the processors that can run it."""

    machine: str  # as `platform.machine()` spells it
    torch_capabilities: tuple[str, ...]  # torch must report one of these, if any are listed
    compiler_flags: list[str]
    cpuinfo_flags: tuple[str, ...] = ()  # the further instructions that it uses, as /proc/cpuinfo names them


_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_VNNI = [*_AVX512, "-mavx512vnni"]
# On Arm, g++ would move loads so far ahead that a tile no longer fits the registers.
_ARM = ["-fno-schedule-insns"]
# Fastest last.
INSTRUCTION_SETS = {
    "AVX2": InstructionSet("x86_64", ("AVX2", "AVX512"), _AVX2),
    "AVX512": InstructionSet("x86_64", ("AVX512",), _AVX512),
    "AVX512-VNNI": InstructionSet("x86_64", ("AVX512",), _VNNI, ("avx512_vnni",)),
    "AVX512-BF16": InstructionSet("x86_64", ("AVX512",), [*_VNNI, "-mavx512bf16"], ("avx512_vnni", "avx512_bf16")),
    "AMX": InstructionSet(
        "x86_64",
        ("AVX512",),
        [*_VNNI, "-mavx512bf16", "-mamx-tile", "-mamx-bf16"],
        ("avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16"),
    ),
    "NEON": InstructionSet("aarch64", (), [*_ARM, "-march=armv8-a"]),
    "NEON-DOTPROD": InstructionSet("aarch64", (), [*_ARM, "-march=armv8.2-a+dotprod"], ("asimddp",)),
    "NEON-BF16": InstructionSet(
        "aarch64", (), [*_ARM, "-march=armv8.2-a+dotprod+bf16+i8mm"], ("asimddp", "bf16", "i8mm")
    ),
}
REQUIRED_PROCESSOR = "an x86-64 processor with AVX2, or a 64-bit Arm processor under Linux"


class BuildError(RuntimeError):
    """The kernels cannot be compiled here. The message gives the reason and the remedy."""


def buildable_instruction_sets() -> list[str]:
    """Return the instruction sets of this machine's architecture, whether or not its own processor has them."""
    return [name for name, instruction_set in INSTRUCTION_SETS.items() if instruction_set.machine == platform.machine()]


def library_name(instruction_set: str) -> str:
    """Return the library's file name. It holds a hash of the sources and flags, so a stale build is never loaded."""
    digest = hashlib.sha256(" ".join(_flags(instruction_set)).encode())
    for source in sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")]):
        digest.update(source.read_bytes())
    return f"kernels-{instruction_set.lower()}-{digest.hexdigest()[:12]}.so"


def build_library(instruction_set: str, folder: Path) -> Path:
    """Compile the kernels into `folder`, where the library appears whole or not at all."""
    compiler = shlex.split(os.environ.get("CXX") or ("g++" if shutil.which("g++") else "c++"))
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C++ compiler ({compiler[0]}). Install g++, or a wheel of djl-llm-handlers")
    library = folder / library_name(instruction_set)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, library.name)
        command = [*compiler, *_flags(instruction_set), str(SOURCES / "step.cpp"), "-o", str(draft)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode != 0:
            first_error = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip())
            raise BuildError(f"{compiler[0]} failed ({first_error}). Set CXX to a g++ with C++17 and OpenMP")
        draft.replace(library)
    return library


def _flags(instruction_set: str) -> list[str]:
    return FLAGS + INSTRUCTION_SETS[instruction_set].compiler_flags
