"""Compile the kernels. setup.py runs this file too, so it imports the standard library alone."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"

# With contraction off, the only fused multiply-adds are the ones that the source spells out, in every tile alike.
FLAGS = [
    "-std=c++17",
    "-O3",
    "-shared",
    "-fPIC",
    "-fopenmp",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-math-errno",
]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {"AVX2": _AVX2, "AVX512": _AVX512, "AVX512-VNNI": [*_AVX512, "-mavx512vnni"]}


class BuildError(RuntimeError):
    pass


def library_name(instruction_set: str) -> str:
    """The name holds a digest of the sources and flags, so a stale library is never loaded."""
    digest = hashlib.sha256(" ".join(FLAGS + INSTRUCTION_SETS[instruction_set]).encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    return f"kernels-{instruction_set.lower()}-{digest.hexdigest()[:12]}.so"


def build_library(instruction_set: str, folder: Path) -> Path:
    """The library appears in `folder` whole or not at all."""
    compiler = shlex.split(os.environ.get("CXX") or ("g++" if shutil.which("g++") else "c++"))
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C++ compiler ({compiler[0]}). Install g++, or a wheel of djl-llm-handlers")
    library = folder / library_name(instruction_set)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, library.name)
        command = [*compiler, *FLAGS, *INSTRUCTION_SETS[instruction_set], str(SOURCES / "step.cpp"), "-o", str(draft)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode != 0:
            complaint = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip())
            raise BuildError(f"{compiler[0]} failed ({complaint}). Set CXX to a g++ with C++17 and OpenMP")
        draft.replace(library)
    return library
