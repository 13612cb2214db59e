"""What this process may use: cores, memory and a cache folder. Containers get less than the host has."""

from __future__ import annotations

import math
import os
import tempfile
from functools import cache
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def default_threads() -> int:
    """`OMP_NUM_THREADS` counts only above 1, because DJL's start script sets 1 on everyone's behalf."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) > 1 else usable_cores()


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    return min(available, limit[0] - psutil.Process().memory_info().rss) if limit else available


def cache_directory() -> Path:
    """`DJL_LLM_CACHE`, else the user's cache folder, else a temporary one where there is no home to write to."""
    chosen = os.environ.get("DJL_LLM_CACHE")
    try:
        folder = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "djl-llm"))
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        if chosen:
            raise
        return _temporary_folder()
    return folder


@cache
def _temporary_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="djl-llm-"))


def _cgroup_numbers(*files: str) -> list[int]:
    """The numbers in these control files. Empty when they are absent or say that there is no limit."""
    try:
        numbers = [int(word) for file in files for word in (CGROUP / file).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
