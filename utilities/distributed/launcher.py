"""The ranks that a launcher made: torchrun, SLURM's srun, or Open MPI as DJL's MPI mode uses it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from utilities.errors import LoadError
from utilities.settings import Settings

# The rank, the number of ranks, the rank on this machine, and the number on this machine.
VARIABLES = {
    # First, since DJL copies some of these to torchrun's names.
    "MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    # Not SLURM_NTASKS, which a batch script has too, with no other ranks to wait for.
    "SLURM": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
}


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    local_size: int


def launched_rank() -> RankInfo | None:
    """None unless a launcher made several ranks."""
    for names in VARIABLES.values():
        values = [os.environ.get(name, "") for name in names]
        rank, size, local_rank, local_size = (int(value) if value.isdecimal() else None for value in values)
        if rank is not None and size is not None and size > 1:
            machines = int(os.environ.get("SLURM_STEP_NUM_NODES") or 1)
            return RankInfo(rank, size, rank if local_rank is None else local_rank, local_size or -(-size // machines))
    return None


def rank_to_join(settings: Settings) -> RankInfo | None:
    """SLURM's and MPI's tasks may be separate jobs, so they are joined only when a degree asks for that."""
    place, degree = launched_rank(), settings.tensor_parallel_degree
    if place is None or degree == 1 or (degree is None and "TORCHELASTIC_RUN_ID" not in os.environ):
        return None
    if degree not in (None, "max", place.size):
        raise LoadError(f"tensor_parallel_degree is {degree}, but the launcher made {place.size} ranks")
    return place
