"""Check for what Triton needs at run time. Slim or read-only containers lack it, and Triton's errors do not say so."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

from utilities.errors import UnavailableError
from utilities.system.machine import cache_directory


def prepare_toolchain(compiles: bool) -> None:
    """Raise `UnavailableError` unless Triton can run. `compiles` is false in its interpreter, which needs less."""
    if not importlib.util.find_spec("triton"):
        raise UnavailableError("Triton is not installed. Run: pip install triton")
    if not compiles:
        return
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (has_compiler and Path(sysconfig.get_path("include"), "Python.h").is_file()):
        raise UnavailableError("Triton builds a launcher, for which it needs gcc and Python's headers (python3-dev)")
    if not os.access(os.path.expanduser("~"), os.W_OK):  # noqa: PTH111 (Path.home() raises where there is none)
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_directory() / "triton"))
