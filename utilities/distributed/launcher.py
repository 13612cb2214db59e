"""Find this process's rank when a launcher started it: torchrun, SLURM's srun, or Open MPI in DJL's MPI mode."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from utilities.errors import LoadError
from utilities.settings import Settings

# Each launcher's environment variables, in the order of `RankInfo`'s fields.
LAUNCHER_VARIABLES = {
    # This one is first, since DJL copies some of its variables to torchrun's names.
    "MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    # Not SLURM_NTASKS, which is also set for a batch script, where there are no other ranks to wait for.
    "SLURM": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
}


@dataclass(frozen=True)
class RankInfo:
    """Where one process stands among all the ranks, and among those on its own machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @property
    def on_one_machine(self) -> bool:
        return self.local_size == self.size


def launched_rank() -> RankInfo | None:
    """Return this process's rank if a launcher started several, or else None."""
    for variables in LAUNCHER_VARIABLES.values():
        rank, size, local_rank, local_size = (_read_integer(name) for name in variables)
        if rank is None or size is None or size <= 1:
            continue
        if local_rank is None:
            local_rank = rank
        if not local_size:
            machines = _read_integer("SLURM_STEP_NUM_NODES") or 1
            local_size = math.ceil(size / machines)
        return RankInfo(rank, size, local_rank, local_size)
    return None


def rank_to_join(settings: Settings) -> RankInfo | None:
    """Return this process's rank if the launcher's ranks are to serve one model together, or else None.

    torchrun's ranks do so by default. The tasks of SLURM and MPI may be independent jobs, so they do only when
    tensor_parallel_degree asks for it.
    """
    info = launched_rank()
    degree = settings.tensor_parallel_degree
    if info is None or degree == 1:
        return None
    if degree is None and not launched_by_torchrun():
        return None
    if degree not in (None, "max", info.size):
        raise LoadError(f"tensor_parallel_degree is {degree}, but the launcher made {info.size} ranks")
    return info


def launched_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launched_by_mpi() -> bool:
    return "OMPI_COMM_WORLD_RANK" in os.environ


def _read_integer(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
