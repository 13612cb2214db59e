"""Load a decoder across tensor-parallel ranks: those that a launcher started, or else child processes of our own."""

from __future__ import annotations

import logging
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
import torch.distributed as dist

from utilities.checkpoint.reader import Checkpoint
from utilities.distributed.group import LOOPBACK, RankGroup, connect_to_store
from utilities.distributed.launcher import RankInfo, launched_by_mpi, launched_by_torchrun, rank_to_join
from utilities.distributed.leader import Leader, follow
from utilities.distributed.processes import LOOPBACK_INTERFACES, ChildProcess
from utilities.distributed.rank import load_rank
from utilities.engine.runners.decoder import DecoderRunner
from utilities.errors import LoadError
from utilities.loading.decoder import load_adapter
from utilities.loading.loaded_model import LoadedModel
from utilities.model.parameters import weight_bytes
from utilities.model.sharding import Shard
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings

logger = logging.getLogger(__name__)

UNKNOWN_FAILURE = "A tensor-parallel rank has failed"
EXIT_STATUS_TIMEOUT_SECONDS = 1  # a killed process closes its sockets a moment before its status can be read
EXIT_STATUS_POLL_SECONDS = 0.01


def resolve_degree(settings: Settings) -> int:
    """Return how many ranks the model is split over."""
    if info := rank_to_join(settings):
        return info.size
    if settings.tensor_parallel_degree == "max":
        return 1 if settings.device_id == -1 else max(torch.cuda.device_count(), 1)
    return settings.tensor_parallel_degree or 1


def settings_for_leader(settings: Settings) -> Settings | None:
    """Return the settings for what only rank 0 loads, or None on a launcher's other ranks."""
    info = rank_to_join(settings)
    if info is None:
        degree = resolve_degree(settings)
        own = RankInfo(0, degree, local_rank=0, local_size=degree)
        return _settings_for_rank(settings, own, launched=False) if degree > 1 else settings
    return _settings_for_rank(settings, info, launched=True) if info.rank == 0 else None


def load_across_ranks(settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> LoadedModel:
    """Load a shard on every rank, and return the model on rank 0.

    On a launcher's other ranks this never returns: they follow rank 0 until it shuts down, and then exit.
    """
    if settings.async_scheduling:
        logger.warning("option.async_scheduling has no effect with tensor parallelism, where steps do not overlap.")
    degree = resolve_degree(settings)
    Shard(spec, 0, degree)  # this refuses a degree that the heads do not allow, before any rank is started
    info = rank_to_join(settings)
    if info is None:
        return _load_with_child_processes(degree, settings, checkpoint, spec)

    on_loopback = info.on_one_machine or os.environ.get("MASTER_ADDR") == LOOPBACK
    group = RankGroup(connect_to_store(info), info, on_loopback)
    settings = _settings_for_rank(settings, info, launched=True)
    if info.rank > 0:
        _follow_then_exit(group, settings, checkpoint, spec)
    return load_leader(group, settings, checkpoint, spec, ExitStack())


def load_leader(
    group: RankGroup,
    settings: Settings,
    checkpoint: Checkpoint,
    spec: DecoderSpec,
    cleanup: ExitStack,
    describe_failure: Callable[[], str] = lambda: UNKNOWN_FAILURE,
) -> LoadedModel:
    """Load rank 0's shard, and return a model whose steps run on the whole group.

    If it succeeds, the callbacks of `cleanup` move to the result's `close`.
    """
    rank = load_rank(group, settings, checkpoint, spec)
    _log_shard_sizes(spec, group.info.size, rank.backend.float_weight_bytes)
    leader = Leader(rank, describe_failure)
    on_close = cleanup.pop_all()
    on_close.callback(leader.close)
    return LoadedModel(
        runner=DecoderRunner(leader.forward, rank.backend.sample),
        capacity=rank.capacity,
        backend=rank.backend,
        vocab_size=spec.vocab_size,
        load_adapter=partial(load_adapter, spec, leader.load_adapter),
        failure=leader.failure,
        close=on_close.close,
    )


def _load_with_child_processes(
    degree: int, settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec
) -> LoadedModel:
    """Become rank 0, and start the other ranks as child processes that find each other through a temporary file."""
    infos = [RankInfo(rank, degree, local_rank=rank, local_size=degree) for rank in range(degree)]
    rank_settings = [_settings_for_rank(settings, info, launched=False) for info in infos]
    os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK_INTERFACES["NCCL_SOCKET_IFNAME"])
    with ExitStack() as cleanup:
        store_folder = tempfile.mkdtemp(prefix="djl-llm-ranks-")
        cleanup.callback(shutil.rmtree, store_folder, ignore_errors=True)
        store_path = f"{store_folder}/store"

        children = []
        for _ in range(1, degree):
            child = ChildProcess(_follower_main)
            cleanup.callback(child.kill)
            children.append(child)
        for rank, child in enumerate(children, start=1):
            # Not with `send`, whose pickler passes tensors by a handle that only multiprocessing's children can open.
            child.connection.send_bytes(pickle.dumps((store_path, infos[rank], rank_settings[rank], checkpoint, spec)))

        def check_alive() -> None:
            if failure := _find_failed_child(children):
                raise LoadError(f"{failure} while the model was loading")

        def describe_failure() -> str:
            return _find_failed_child(children, timeout=EXIT_STATUS_TIMEOUT_SECONDS) or UNKNOWN_FAILURE

        group = RankGroup(dist.FileStore(store_path, -1), infos[0], on_loopback=True, check_alive=check_alive)
        return load_leader(group, rank_settings[0], checkpoint, spec, cleanup, describe_failure)


def _follower_main(connection: Connection) -> None:
    """Run one of our child processes as a follower."""
    store_path, info, settings, checkpoint, spec = connection.recv()
    group = RankGroup(dist.FileStore(store_path, -1), info, on_loopback=True)
    _follow_then_exit(group, settings, checkpoint, spec)


def _follow_then_exit(group: RankGroup, settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> NoReturn:
    """Load a follower's shard, run the leader's batches, and end the process when the leader ends or any rank fails."""

    def exit_with_error(reason: str) -> NoReturn:
        logger.error("Rank %d is ending: %s", group.info.rank, reason.partition("\n")[0])
        os._exit(1)  # not sys.exit, since another thread may be stuck in a collective

    group.lost.add_done_callback(lambda _: exit_with_error("another rank is gone"))
    try:
        follow(load_rank(group, settings, checkpoint, spec))
    except Exception as error:
        exit_with_error(str(error))
    sys.stdout.flush()
    os._exit(0)  # an orderly exit might tear NCCL down before the graphs that hold it, and hang


def _settings_for_rank(settings: Settings, info: RankInfo, launched: bool) -> Settings:
    """Return the settings with this rank's GPU, and its share of the machine's cores.

    `launched` says that a launcher started the rank, and not we.
    """
    changes: dict[str, int] = {}
    if "num_threads" not in settings.model_fields_set:
        changes["num_threads"] = max(settings.num_threads // info.local_size, 1)
    # DJL's MPI mode gives every rank a device_id of -1, so there it does not ask for the CPU.
    wants_cpu = settings.attention_backend == "cpu" or (settings.device_id == -1 and not launched_by_mpi())
    if torch.cuda.device_count() > 0 and not wants_cpu:
        changes["device_id"] = _select_gpu(settings, info, launched)
    return settings.model_copy(update=changes)


def _select_gpu(settings: Settings, info: RankInfo, launched: bool) -> int:
    """Return the index of a rank's GPU."""
    gpu_count = torch.cuda.device_count()
    if not launched:
        index = (settings.device_id or 0) + info.local_rank
    elif gpu_count == 1 and not launched_by_torchrun():
        index = 0  # SLURM and MPI can show each task only its own GPU
    else:
        index = info.local_rank
    if index >= gpu_count:
        raise LoadError(f"tensor_parallel_degree puts {info.local_size} ranks here, but there are {gpu_count} GPUs")
    return index


def _find_failed_child(children: Sequence[ChildProcess], timeout: float = 0) -> str | None:
    """Say which child has failed and how, or return None if none has within `timeout` seconds.

    A child that a signal killed is blamed first, since the others then exit with an error by themselves.
    """
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not any(child.process.poll() for child in children):
        time.sleep(EXIT_STATUS_POLL_SECONDS)
    failed = [child for child in children if child.process.poll()]
    if not failed:
        return None
    killed = [child for child in failed if child.process.returncode < 0]
    culprit = (killed or failed)[0]
    return f"Tensor-parallel rank {children.index(culprit) + 1} {culprit.describe_exit()}"


def _log_shard_sizes(spec: DecoderSpec, degree: int, float_weight_bytes: float) -> None:
    sizes = [weight_bytes(Shard(spec, rank, degree).spec, float_weight_bytes) for rank in range(degree)]
    megabytes = ", ".join(f"{size / 1e6:.0f}" for size in sizes)
    logger.info("Tensor parallelism over %d ranks, which hold %s MB of weights", degree, megabytes)
