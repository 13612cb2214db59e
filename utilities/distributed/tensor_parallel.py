"""Load a decoder across ranks: those that a launcher made, or else children of our own."""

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
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
import torch.distributed as dist

from utilities.checkpoint.reader import Checkpoint
from utilities.distributed.group import Group, launchers_store
from utilities.distributed.launcher import RankInfo, rank_to_join
from utilities.distributed.processes import LOOPBACK_INTERFACES, ChildProcess
from utilities.distributed.rank import Leader, Rank, follow
from utilities.engine.loading import Loaded, load_adapter
from utilities.errors import LoadError
from utilities.model.sharding import Shard
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings

logger = logging.getLogger(__name__)

SOME_RANK = "A tensor-parallel rank has failed"
DYING_SECONDS = 1  # a killed process closes its sockets a moment before its status can be read


def degree_of(settings: Settings) -> int:
    if place := rank_to_join(settings):
        return place.size
    if settings.tensor_parallel_degree == "max":
        return 1 if settings.device_id == -1 else max(torch.cuda.device_count(), 1)
    return settings.tensor_parallel_degree or 1


def load_across_ranks(settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> Loaded:
    """It returns only on rank 0. The launcher's other ranks follow that one, and then end their process."""
    size = degree_of(settings)
    Shard(spec, 0, size)  # refuses a degree that the heads do not allow, before any rank is started
    if place := rank_to_join(settings):
        on_loopback = place.local_size == place.size or os.environ.get("MASTER_ADDR") == "127.0.0.1"
        group, settings = Group(launchers_store(place), place, on_loopback), _for_place(settings, place, launched=True)
        if place.rank:
            _follow_then_exit(group, settings, checkpoint, spec)
        return lead(group, settings, checkpoint, spec, ExitStack())

    places = [RankInfo(rank, size, rank, size) for rank in range(size)]
    own_settings = [_for_place(settings, place, launched=False) for place in places]
    os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK_INTERFACES["NCCL_SOCKET_IFNAME"])
    with ExitStack() as cleanup:
        meeting = tempfile.mkdtemp(prefix="djl-llm-ranks-")
        cleanup.callback(shutil.rmtree, meeting, ignore_errors=True)
        children = [ChildProcess(_follow_the_parent) for _ in places[1:]]
        for child in children:
            cleanup.callback(child.kill)
        for child, place, its_settings in zip(children, places[1:], own_settings[1:], strict=True):
            # Not with `send`, whose pickler passes tensors by a handle that only multiprocessing's children can open.
            child.connection.send_bytes(pickle.dumps((f"{meeting}/store", place, its_settings, checkpoint, spec)))

        def check() -> None:
            if (fault := _fault_among(children)) != SOME_RANK:
                raise LoadError(f"{fault} while the model was loading")

        group = Group(dist.FileStore(f"{meeting}/store", -1), places[0], on_loopback=True, check=check)
        return lead(group, own_settings[0], checkpoint, spec, cleanup, lambda: _fault_among(children, DYING_SECONDS))


def lead(
    group: Group,
    settings: Settings,
    checkpoint: Checkpoint,
    spec: DecoderSpec,
    cleanup: ExitStack,
    whose_fault: Callable[[], str] = lambda: SOME_RANK,
) -> Loaded:
    """The result's `close` takes `cleanup` over."""
    rank = load_rank(group, settings, checkpoint, spec)
    shares = ", ".join(f"{size / 1e6:.0f}" for size in rank.weight_bytes)
    logger.info("Tensor parallelism over %d ranks, which hold %s MB of weights", group.place.size, shares)
    leader, closing = Leader(group, rank, whose_fault), cleanup.pop_all()
    closing.callback(leader.close)
    rank.runner.forward = leader.step
    adapters = partial(load_adapter, spec, leader.share_adapter)
    changes = {"load_adapter": adapters, "failure": leader.failure, "close": closing.close}
    return replace(rank.loaded, vocab_size=spec.vocab_size, **changes)  # type: ignore[arg-type]


def load_rank(group: Group, settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> Rank:
    try:
        rank = Rank(group, settings, checkpoint, spec)
        group.share("first step", None)
    except Exception as error:
        group.raise_if_another_gave_up()
        group.give_up(str(error))
        raise
    return rank


def _follow_the_parent(connection: Connection) -> None:
    store, place, settings, checkpoint, spec = connection.recv()
    _follow_then_exit(Group(dist.FileStore(store, -1), place, on_loopback=True), settings, checkpoint, spec)


def _follow_then_exit(group: Group, settings: Settings, checkpoint: Checkpoint, spec: DecoderSpec) -> NoReturn:
    def give_up(reason: object) -> NoReturn:
        logger.error("Rank %d is ending: %s", group.place.rank, str(reason).partition("\n")[0])
        os._exit(1)  # another thread may be stuck in a collective

    group.lost.add_done_callback(lambda _: give_up("another rank is gone"))
    try:
        follow(group, load_rank(group, settings, checkpoint, spec))
    except Exception as error:
        give_up(error)
    sys.stdout.flush()
    os._exit(0)  # an orderly exit might tear NCCL down before the graphs that hold it, and hang


def _for_place(settings: Settings, place: RankInfo, launched: bool) -> Settings:
    """With this rank's GPU, and its share of the machine's cores."""
    changes: dict[str, int] = {}
    if "num_threads" not in settings.model_fields_set:
        changes["num_threads"] = max(settings.num_threads // place.local_size, 1)
    # DJL's MPI mode gives every rank a device_id of -1.
    wants_the_cpu = settings.attention_backend == "cpu" or (
        settings.device_id == -1 and "OMPI_COMM_WORLD_RANK" not in os.environ
    )
    if (gpus := torch.cuda.device_count()) and not wants_the_cpu:
        sees_only_its_own = launched and gpus == 1 and "TORCHELASTIC_RUN_ID" not in os.environ
        changes["device_id"] = (
            0 if sees_only_its_own else place.local_rank + (0 if launched else settings.device_id or 0)
        )
        if changes["device_id"] >= gpus:
            raise LoadError(f"tensor_parallel_degree puts {place.local_size} ranks here, but there are {gpus} GPUs")
    return settings.model_copy(update=changes)


def _fault_among(children: Sequence[ChildProcess], patience: float = 0) -> str:
    """A rank that was killed is the cause, since the others then end by themselves."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline and not any(child.process.poll() for child in children):
        time.sleep(0.01)
    ended = [(status > 0, rank) for rank, child in enumerate(children, start=1) if (status := child.process.poll())]
    return f"Tensor-parallel rank {min(ended)[1]} {children[min(ended)[1] - 1].describe_exit()}" if ended else SOME_RANK
