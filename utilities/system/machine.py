"""Find the cores, memory and cache folder that this process may use. A container gets less than its host has."""

from __future__ import annotations

import atexit
import errno
import logging
import math
import os
import resource
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from utilities.errors import LoadError

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "DJL_LLM_CACHE"
WEIGHT_CACHE_VARIABLE = "DJL_LLM_WEIGHT_CACHE_GB"
WEIGHT_CACHE_GB = 20
CGROUP = Path("/sys/fs/cgroup")
OUR_CGROUPS = Path("/proc/self/cgroup")
ULIMIT_HEADROOM = 512 << 20  # for what is mapped and hardly written: threads' stacks and the allocators' regions
SMALLEST_ULIMIT = (1 << 30) + ULIMIT_HEADROOM

_choosing_cache = threading.Lock()


def usable_cores() -> int:
    """Return the number of cores, within the affinity mask and the cgroups' CPU quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in limits)])


def default_threads() -> int:
    """Return `OMP_NUM_THREADS`, or else the usable cores. A 1 is ignored, because DJL's start script always sets it."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdigit() and int(requested) > 1 else usable_cores()


def available_memory() -> int:
    """Return the bytes of RAM that this process can still take, within the cgroups' limits and its own."""
    resident: int = psutil.Process().memory_info().rss
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    free: int = psutil.virtual_memory().available
    free = min([free, *(limit - resident for (limit,) in limits)])
    for ulimit in _ulimits():
        if (room := ulimit.limit - ulimit.used - ULIMIT_HEADROOM) < free:
            _report_ulimit(ulimit.command, ulimit.limit)
            free = room
    return free


def check_ulimits() -> None:
    """Raise if a ulimit leaves no room for torch. Its libraries would abort or hang while they are imported."""
    for ulimit in _ulimits():
        if ulimit.limit < SMALLEST_ULIMIT:
            raise LoadError(
                f"{ulimit.command} allows {ulimit.limit / 1e9:.1f} GB of memory. Raise it to "
                f"{SMALLEST_ULIMIT / 1e9:.1f} GB for Python and torch, plus twice the size of the model"
            )


class _Ulimit(NamedTuple):
    command: str
    limit: int
    used: int


def _ulimits() -> Iterator[_Ulimit]:
    """Yield this process's own limits on memory. They count it when it is mapped, before it is written."""
    usage = psutil.Process().memory_info()
    for command, kind, used in [
        ("ulimit -d", resource.RLIMIT_DATA, getattr(usage, "data", usage.rss)),  # only Linux reports it
        ("ulimit -v", resource.RLIMIT_AS, usage.vms),
    ]:
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield _Ulimit(command, limit, used)


@cache
def _report_ulimit(command: str, limit: int) -> None:
    logger.warning("%s allows this process only %.1f GB of the machine's memory.", command, limit / 1e9)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that RAM was refused. torch says so only in the words of a `RuntimeError`."""
    return isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error)


def cache_directory() -> Path:
    """Return `DJL_LLM_CACHE` or else a folder in the user's cache, or a temporary one if that cannot be written."""
    with _choosing_cache:
        name = os.environ.get(CACHE_VARIABLE) or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/djl-llm"
        try:
            folder = Path(name).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, RuntimeError) as error:  # expanduser raises the second for a user who has no home
            return _temporary_cache(f"The cache folder {name} cannot be written ({getattr(error, 'strerror', error)})")
        return folder


def weight_cache_limit() -> int:
    """Return the bytes that rounded weights may take in the cache folder."""
    gigabytes = os.environ.get(WEIGHT_CACHE_VARIABLE) or WEIGHT_CACHE_GB
    with suppress(ValueError, OverflowError):
        if float(gigabytes) >= 0:
            return round(float(gigabytes) * 1e9)
    raise LoadError(f"{WEIGHT_CACHE_VARIABLE} should be a number of gigabytes, 0 or more, got {gigabytes!r}")


def _temporary_cache(problem: str) -> Path:
    """Create a cache folder that this process and its children share until it exits."""
    remedy = f"Set {CACHE_VARIABLE} to a folder that can be"
    try:
        folder = tempfile.mkdtemp(prefix="djl-llm-")
    except OSError:
        raise LoadError(f"{problem}, nor can a temporary one. {remedy}") from None
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.update({CACHE_VARIABLE: folder, WEIGHT_CACHE_VARIABLE: "0"})
    logger.warning("%s, so nothing is kept for the next start. %s.", problem, remedy)
    return Path(folder)


def _cgroup_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these control files, for our cgroup and each one above it that sets a limit.

    `controller` names a hierarchy of cgroup v1, and is empty for v2. A container may see only the top of its path.
    """
    ours = _cgroup_path(controller)
    for group in (ours, *ours.parents):
        folder = CGROUP / controller / group
        with suppress(OSError, ValueError):  # they are absent, or say "max"
            numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
            if numbers and min(numbers) > 0:
                yield numbers


def _cgroup_path(controller: str) -> Path:
    """Return the path of this process's cgroup, relative to the top of its hierarchy."""
    with suppress(OSError):
        for line in OUR_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return Path(path.lstrip("/"))
    return Path()
