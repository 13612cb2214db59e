"""Which tile a Triton kernel is launched with: the fastest that was measured on this architecture, or its default.

A launcher describes its problem and its tiles with frozen dataclasses. A table maps the `repr` of a problem to that of
a tile, and so can only pick one of the launcher's own candidates: a stale or broken table costs speed and nothing else.
`python -m benchmarks.gpu.bringup` writes the tables. Triton's autotuner would time at every start, under live traffic.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from utilities.errors import LoadError
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.system.files import atomic_write, read_text

logger = logging.getLogger(__name__)

TILES_VARIABLE = "DJL_LLM_TILES"
SHIPPED_TABLES = Path(__file__).parent / "tiles"

Tile = TypeVar("Tile")


@dataclass
class Trial:
    """The tiles that some problems are made to use, and every problem that was posed meanwhile."""

    forced: Mapping[Hashable, Any]
    posed: dict[Hashable, list[Any]] = field(default_factory=dict)  # each problem's tiles, the default first


_trial: ContextVar[Trial | None] = ContextVar("trial", default=None)


def choose_tile(problem: Hashable, default: Tile, candidates: Iterable[Tile], gpu: GpuInfo) -> Tile:
    """Return the candidate that the table names for this problem, or else the default.

    Every candidate must give the right result. They are not iterated unless the table has the problem.
    """
    if trial := _trial.get():
        trial.posed[problem] = list(dict.fromkeys([default, *candidates]))
        forced: Tile = trial.forced.get(problem, default)
        return forced
    table = _read_tables(gpu.architecture, os.environ.get(TILES_VARIABLE))
    if table and (name := table.get(repr(problem))):
        return next((tile for tile in candidates if repr(tile) == name), default)
    return default


@contextmanager
def trying(forced: Mapping[Hashable, Any] | None = None) -> Iterator[Trial]:
    """Ignore the tables in this block: give these problems these tiles, and every other one its default."""
    trial = Trial(forced or {})
    token = _trial.set(trial)
    try:
        yield trial
    finally:
        _trial.reset(token)


def write_table(folder: Path, gpu: GpuInfo, tiles: Mapping[str, str]) -> Path:
    """Write the table for this GPU's architecture into a folder, and return its path."""
    path = folder / f"{gpu.architecture}.json"
    table = {"gpu": gpu.name, "triton": _triton_release(), "tiles": dict(sorted(tiles.items()))}
    with atomic_write(path, overwrite=True) as draft:
        draft.write_text(json.dumps(table, indent=1) + "\n")
    _read_tables.cache_clear()
    return path


@cache
def _read_tables(architecture: str, own_folder: str | None) -> dict[str, str]:
    """Return the shipped table for an architecture, with the user's own laid over it."""
    shipped = SHIPPED_TABLES / f"{architecture}.json"
    tiles = _read_table(shipped, logging.INFO) if shipped.exists() else {}
    if own_folder:
        tiles |= _read_table(Path(own_folder).expanduser() / shipped.name, logging.WARNING)
    return tiles


def _read_table(path: Path, level: int) -> dict[str, str]:
    """Return a table's tiles, or log why not. Under another Triton a tile may no longer fit in shared memory."""
    try:
        table = json.loads(read_text(path))
        if table["triton"] == _triton_release():
            return dict(table["tiles"])
        reason = f"it was measured with Triton {table['triton']}, and this is {_triton_release()}"
    except (LoadError, OSError, ValueError, KeyError, TypeError) as error:
        reason = f"it cannot be read ({type(error).__name__}: {error})"
    logger.log(level, "The table of tiles %s is not used: %s. benchmarks.gpu.bringup writes a new one.", path, reason)
    return {}


def _triton_release() -> str:
    import triton

    return ".".join(triton.__version__.split(".")[:2])
