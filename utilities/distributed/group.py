"""The ranks of one model: gloo for messages and for CPU tensors, NCCL for GPU tensors, and a heartbeat.

The process groups are our own and not torch's default one, which belongs to the user's program.
"""

from __future__ import annotations

import os
import pickle
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from utilities.distributed.launcher import RankInfo
from utilities.errors import LoadError

JOINING = timedelta(minutes=10)  # ranks may differ by a download
NEVER = timedelta(days=3650)  # a follower may wait that long for a step
SILENCE = timedelta(seconds=30)  # a closed connection is noticed at once, and a vanished machine after this
HEARTBEAT_SECONDS = 0.5
FIRST_BYTES = 4096  # of a message. Most fit, and so take one broadcast
DEFAULT_PORT = 29500


def launchers_store(place: RankInfo) -> dist.Store:
    one_machine = "127.0.0.1" if place.local_size == place.size else None
    address = os.environ.get("MASTER_ADDR") or os.environ.get("DJL_LEADER_ADDR") or one_machine
    if address is None:
        raise LoadError("The ranks are on several machines, so set MASTER_ADDR to the address of rank 0's")
    port = int(os.environ.get("MASTER_PORT") or DEFAULT_PORT)
    hosts_it = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        # Left to itself, torch listens on every interface.
        listener = (
            socket.create_server((address if one_machine or address == "127.0.0.1" else "", port)).detach()
            if hosts_it
            else None
        )
        store = dist.TCPStore(
            address, port, is_master=hosts_it, timeout=JOINING, wait_for_workers=False, master_listen_fd=listener
        )
    except (OSError, RuntimeError) as error:
        raise LoadError(
            f"The ranks cannot meet at {address}:{port}: {error}. Check MASTER_ADDR and MASTER_PORT"
        ) from None
    return dist.PrefixStore(f"djl-llm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Group:
    def __init__(
        self, store: dist.Store, place: RankInfo, on_loopback: bool, check: Callable[[], None] = lambda: None
    ) -> None:
        """`check` raises if a rank that has not joined yet never will."""
        self.place = place
        self.lost: Future[None] = Future()  # done once a rank is gone
        self._store, self._check, self._on_loopback = store, check, on_loopback
        self._closing = threading.Event()
        self.share("arrival", None, deadline=time.monotonic() + JOINING.total_seconds())
        self._gloo, beats = self._new_gloo("steps", NEVER), self._new_gloo("heartbeat", SILENCE)
        self._heartbeat = threading.Thread(target=self._beat, args=[beats], name="heartbeat", daemon=True)
        self._heartbeat.start()

    def share(self, topic: str, value: Any, deadline: float = float("inf")) -> list[Any]:
        """Every rank's value, for use while loading. It raises what another rank has given up with."""
        keys = [f"{topic}/{rank}" for rank in range(self.place.size)]
        self._store.set(keys[self.place.rank], pickle.dumps(value))
        while not self._store.check(keys):
            self.raise_if_another_gave_up()
            self._check()
            if self.lost.done() or time.monotonic() > deadline:
                absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                raise LoadError(f"Ranks {absent} of {len(keys)} did not get as far as the {topic}")
            time.sleep(0.02)
        return [pickle.loads(self._store.get(key)) for key in keys]

    def give_up(self, reason: str) -> None:
        self._store.set("reason", f"Rank {self.place.rank}: {reason}")

    def raise_if_another_gave_up(self) -> None:
        if self._store.check(["reason"]):
            raise LoadError(self._store.get("reason").decode())

    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.contiguous()
        self._group_for(total).allreduce([total]).wait()
        return total

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """On rank 0, every rank's tensor. They must have one shape."""
        parts = [torch.empty_like(tensor) for _ in range(self.place.size)] if self.place.rank == 0 else []
        self._group_for(tensor).gather([parts] if parts else [], [tensor], dist.GatherOptions()).wait()
        return parts

    def announce(self, message: Any) -> None:
        """From rank 0."""
        body = pickle.dumps(message)
        framed = bytearray((len(body).to_bytes(8, "little") + body).ljust(FIRST_BYTES))
        for part in torch.frombuffer(framed, dtype=torch.uint8).tensor_split([FIRST_BYTES]):
            self._broadcast(part)

    def listen(self) -> Any:
        first = self._broadcast(torch.empty(FIRST_BYTES, dtype=torch.uint8))
        rest = self._broadcast(
            torch.empty(max(int.from_bytes(first[:8], "little") + 8 - FIRST_BYTES, 0), dtype=torch.uint8)
        )
        return pickle.loads(first[8:] + rest)

    def close(self) -> None:
        """Every rank's heartbeat ends on the same beat, so that none takes another's exit for a death."""
        self._closing.set()
        self._heartbeat.join(SILENCE.total_seconds())

    def _broadcast(self, tensor: Tensor) -> bytes:
        if len(tensor):
            self._gloo.broadcast([tensor]).wait()
        return tensor.numpy().tobytes()

    def _beat(self, beats: Any) -> None:
        """NCCL waits for a dead rank for ever, so the alarm cannot come from the steps themselves."""
        closers = torch.zeros(1)
        try:
            while not closers:
                closers.fill_(self._closing.wait(HEARTBEAT_SECONDS))
                beats.allreduce([closers]).wait()
        except RuntimeError:
            self.lost.set_result(None)
            if self._uses_nccl:  # or its kernels would wait on the GPU for ever
                self._nccl.abort()

    def _group_for(self, tensor: Tensor) -> Any:
        return self._nccl if tensor.is_cuda else self._gloo

    @property
    def _uses_nccl(self) -> bool:
        return "_nccl" in vars(self)

    @cached_property
    def _nccl(self) -> Any:
        return dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), self.place.rank, self.place.size)

    def _new_gloo(self, name: str, timeout: timedelta) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        arguments = (dist.PrefixStore(name, self._store), self.place.rank, self.place.size)
        if not self._on_loopback:
            return gloo(*arguments, timeout)
        options = gloo._Options()  # otherwise it listens on the address of the machine's name
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        return gloo(*arguments, options)
