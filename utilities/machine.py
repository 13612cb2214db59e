"""Find the cores, memory and cache folder that this process may use. A container gets less than its host has."""

from __future__ import annotations

import math
import os
import tempfile
from functools import cache
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Return the number of cores, within the affinity mask and the cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = _read_cgroup_limit("cpu.max") or _read_cgroup_limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if not limit:
        return cores
    quota, period = limit
    return min(cores, math.ceil(quota / period))


def default_threads() -> int:
    """Return `OMP_NUM_THREADS`, or else the usable cores. A 1 is ignored, because DJL's start script always sets it."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdigit() and int(requested) > 1 else usable_cores()


def available_memory() -> int:
    """Return the bytes of RAM that this process can still take, within the cgroup's limit."""
    available: int = psutil.virtual_memory().available
    limit = _read_cgroup_limit("memory.max") or _read_cgroup_limit("memory/memory.limit_in_bytes")
    if not limit:
        return available
    return min(available, limit[0] - psutil.Process().memory_info().rss)


def cache_directory() -> Path:
    """Return `DJL_LLM_CACHE`, else a folder in the user's cache, else a temporary one if that cannot be written."""
    if configured := os.environ.get("DJL_LLM_CACHE"):
        return _create_writable(Path(configured))
    try:
        user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return _create_writable(Path(user_cache, "djl-llm"))
    except (OSError, RuntimeError):  # Path.home raises the second for a user who has no home
        return _temporary_folder()


def _create_writable(folder: Path) -> Path:
    """Create the folder if need be, and raise `OSError` unless a file can be written in it."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder


@cache
def _temporary_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="djl-llm-"))


def _read_cgroup_limit(*files: str) -> list[int]:
    """Return the numbers in these control files, or an empty list if they are absent or set no limit."""
    try:
        numbers = [int(word) for file in files for word in (CGROUP / file).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
