"""Communication among the ranks of one model: gloo for messages and CPU tensors, NCCL for GPU tensors, and a heartbeat.

These process groups are our own. torch's default group is left alone, because it belongs to the user's program.
"""

from __future__ import annotations

import math
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from utilities.distributed.launcher import RankInfo
from utilities.errors import LoadError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500

JOIN_TIMEOUT = timedelta(minutes=10)  # one rank may have to download the model first
STEP_TIMEOUT = timedelta(days=3650)  # in effect none, since a follower waits for as long as the server is idle
HEARTBEAT_TIMEOUT = timedelta(seconds=30)  # for a machine that vanishes: a closed connection is noticed at once
HEARTBEAT_SECONDS = 0.5
FAILED_HEARTBEAT_SECONDS = 2
STORE_POLL_SECONDS = 0.02

LENGTH_BYTES = 8  # a message starts with its length
FIRST_BROADCAST_BYTES = 4096  # most messages fit in this, and so take a single broadcast
LOAD_FAILURE_KEY = "load failure"


def connect_to_store(info: RankInfo) -> dist.Store:
    """Return the key-value store through which a launcher's ranks find each other.

    Rank 0 hosts it, unless torchrun's agent already does.
    """
    address = os.environ.get("MASTER_ADDR") or os.environ.get("DJL_LEADER_ADDR")
    if not address:
        if not info.on_one_machine:
            raise LoadError("The ranks are on several machines, so set MASTER_ADDR to the address of rank 0's")
        address = LOOPBACK
    port = int(os.environ.get("MASTER_PORT") or DEFAULT_PORT)
    is_host = info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        listen_fd = None
        if is_host:
            # We open the socket ourselves, since torch would listen on every interface even for a single machine.
            is_local = info.on_one_machine or address == LOOPBACK
            listen_fd = socket.create_server((address if is_local else "", port)).detach()
        store = dist.TCPStore(
            address, port, is_master=is_host, timeout=JOIN_TIMEOUT, wait_for_workers=False, master_listen_fd=listen_fd
        )
    except (OSError, RuntimeError) as error:
        raise LoadError(
            f"The ranks cannot meet at {address}:{port}: {error}. Check MASTER_ADDR and MASTER_PORT"
        ) from None
    return dist.PrefixStore(f"djl-llm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class RankGroup:
    """One rank's connection to all the others."""

    def __init__(
        self, store: dist.Store, info: RankInfo, on_loopback: bool, check_alive: Callable[[], None] = lambda: None
    ) -> None:
        """Wait for every rank to join, and start the heartbeat.

        `check_alive` is polled during such waits, and raises if a rank has died and so will never come.
        """
        self.info = info
        self.is_leader = info.rank == 0
        self.lost: Future[None] = Future()  # done once the heartbeat finds that a rank is gone
        self._store = store
        self._on_loopback = on_loopback
        self._check_alive = check_alive
        self._closing = threading.Event()
        self._nccl: Any = None  # made for the first GPU tensor

        self.all_gather_object("arrival", None, timeout=JOIN_TIMEOUT.total_seconds())
        self._gloo = self._new_gloo("steps", STEP_TIMEOUT)
        heartbeat_gloo = self._new_gloo("heartbeat", HEARTBEAT_TIMEOUT)
        self._heartbeat = threading.Thread(
            target=self._run_heartbeat, args=[heartbeat_gloo], name="heartbeat", daemon=True
        )
        self._heartbeat.start()

    def all_gather_object(self, stage: str, value: Any, timeout: float = math.inf) -> list[Any]:
        """Wait for every rank to reach this stage of loading, and return their values.

        It polls the store and uses no collective, so that it can raise when another rank fails to load.
        """
        deadline = time.monotonic() + timeout
        keys = [f"{stage}/{rank}" for rank in range(self.info.size)]
        self._store.set(keys[self.info.rank], pickle.dumps(value))
        while not self._store.check(keys):
            self.raise_if_load_failed()
            self._check_alive()
            if self.lost.done() or time.monotonic() > deadline:
                absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                raise LoadError(f"Ranks {absent} of {len(keys)} did not get as far as the {stage}")
            time.sleep(STORE_POLL_SECONDS)
        return [pickle.loads(self._store.get(key)) for key in keys]

    def report_load_failure(self, reason: str) -> None:
        """Tell the other ranks why this one cannot load, so that they stop waiting for it."""
        self._store.set(LOAD_FAILURE_KEY, f"Rank {self.info.rank}: {reason}")

    def raise_if_load_failed(self) -> None:
        """Raise the failure that a rank has reported, if one has."""
        if self._store.check([LOAD_FAILURE_KEY]):
            raise LoadError(self._store.get(LOAD_FAILURE_KEY).decode())

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of this tensor over the ranks. The input may be overwritten."""
        total = tensor.contiguous()
        self._process_group_for(total).allreduce([total]).wait()
        return total

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's tensor on rank 0, and an empty list on the others. All must have the same shape."""
        process_group = self._process_group_for(tensor)
        if self.info.rank > 0:
            process_group.gather([], [tensor], dist.GatherOptions()).wait()
            return []
        parts = [torch.empty_like(tensor) for _ in range(self.info.size)]
        process_group.gather([parts], [tensor], dist.GatherOptions()).wait()
        return parts

    def broadcast_object(self, message: Any) -> None:
        """Send a message from rank 0 to the other ranks, which must be calling `receive_object`."""
        body = pickle.dumps(message)
        frame = bytearray(len(body).to_bytes(LENGTH_BYTES, "little") + body).ljust(FIRST_BROADCAST_BYTES)
        data = torch.frombuffer(frame, dtype=torch.uint8)
        self._gloo.broadcast([data[:FIRST_BROADCAST_BYTES]]).wait()
        if len(data) > FIRST_BROADCAST_BYTES:
            self._gloo.broadcast([data[FIRST_BROADCAST_BYTES:]]).wait()

    def receive_object(self) -> Any:
        """Wait for rank 0's next message, and return it."""
        frame = self._receive_bytes(FIRST_BROADCAST_BYTES)
        frame_length = LENGTH_BYTES + int.from_bytes(frame[:LENGTH_BYTES], "little")
        if frame_length > FIRST_BROADCAST_BYTES:
            frame += self._receive_bytes(frame_length - FIRST_BROADCAST_BYTES)
        return pickle.loads(frame[LENGTH_BYTES:frame_length])

    def close(self) -> None:
        """Stop the heartbeat. It stops on the same beat on every rank, so that none mistakes an exit for a crash."""
        self._closing.set()
        self._heartbeat.join(HEARTBEAT_TIMEOUT.total_seconds())

    def wait_for_failed_heartbeat(self) -> None:
        """Give the heartbeat's thread time to end after a rank has died.

        The process aborts if Python exits while that thread is still tearing its gloo group down.
        """
        if threading.current_thread() is not self._heartbeat:  # a finalizer may run on any thread
            self._heartbeat.join(FAILED_HEARTBEAT_SECONDS)

    def _receive_bytes(self, count: int) -> bytes:
        data = torch.empty(count, dtype=torch.uint8)
        self._gloo.broadcast([data]).wait()
        return data.numpy().tobytes()

    def _run_heartbeat(self, gloo: Any) -> None:
        """Run an all-reduce at intervals until some rank closes, and set `lost` if one fails.

        NCCL waits for a dead rank for ever, so the steps themselves cannot be relied on to notice one.
        """
        closing_ranks = torch.zeros(1)
        try:
            while closing_ranks.item() == 0:
                is_closing = self._closing.wait(HEARTBEAT_SECONDS)
                closing_ranks.fill_(int(is_closing))
                gloo.allreduce([closing_ranks]).wait()
        except RuntimeError:
            self.lost.set_result(None)
            if self._nccl is not None:
                self._nccl.abort()  # or its kernels would wait on the GPU for ever

    def _process_group_for(self, tensor: Tensor) -> Any:
        if not tensor.is_cuda:
            return self._gloo
        if self._nccl is None:
            self._nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), self.info.rank, self.info.size)
        return self._nccl

    def _new_gloo(self, name: str, timeout: timedelta) -> Any:
        gloo_class: Any = dist.ProcessGroupGloo
        store = dist.PrefixStore(name, self._store)
        if not self._on_loopback:
            return gloo_class(store, self.info.rank, self.info.size, timeout)
        # By default gloo listens on the address of the machine's host name. Only its private options can change that.
        options = gloo_class._Options()
        options._devices = [gloo_class.create_device(hostname=LOOPBACK)]
        options._timeout = timeout
        return gloo_class(store, self.info.rank, self.info.size, options)
