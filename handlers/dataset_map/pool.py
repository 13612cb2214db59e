"""Distribute the dataset map's batches over worker processes, and return the results in order.

A worker has one batch at a time. That bounds memory, and rules out a deadlock on a full pipe.
"""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from handlers.dataset_map.batching import WINDOW, MapBatch
from handlers.dataset_map.worker import WorkerConfig, WorkerFailure, run_worker, save_model
from utilities.distributed.processes import ChildProcess

MAX_BUFFERED_RESULTS = 2 * WINDOW  # that wait for an earlier record's


class WorkerError(RuntimeError):
    """A worker died, or raised an exception whose traceback is this error's message."""


class MapPool:
    """One worker process for each device, with a replica of the model or an FSDP shard of it."""

    def __init__(
        self, model: Any, devices: Sequence[torch.device], threads: int, fsdp: bool, cpu_offload: bool
    ) -> None:
        self._fsdp = fsdp
        self._scratch = tempfile.TemporaryDirectory(prefix="djl-llm-map-")
        self._busy: dict[ChildProcess, list[int]] = {}  # the workers that owe a reply, with their records' indices
        self.workers = [ChildProcess(run_worker) for _ in devices]
        try:
            model_file = Path(self._scratch.name, "model.pt")
            save_model(model, model_file)
            for rank, (worker, device) in enumerate(zip(self.workers, devices, strict=True)):
                config = WorkerConfig(
                    model_file=model_file,
                    device=device,
                    threads=threads,
                    rank=rank,
                    world_size=len(devices),
                    fsdp=fsdp,
                    cpu_offload=cpu_offload,
                )
                self._send(worker, config)
            self._wait_for_all()
            model_file.unlink()  # the workers have mapped it, and a kill from here on leaves no large file behind
        except BaseException:
            self.close()
            raise

    def run(self, closure: Callable[[Any], Any] | None, batches: Iterator[MapBatch]) -> Iterator[Any]:
        """Yield the closure's result for each record, in the dataset's order."""
        while self._busy:  # with the batches of an abandoned run
            self._receive(ignore_errors=True)
        for worker in self.workers:
            self._send(worker, closure)
        self._wait_for_all()

        results: dict[int, Any] = {}
        next_index = 0
        has_more_batches = True
        while self._busy or has_more_batches:
            if has_more_batches and self._may_dispatch(buffered_results=len(results)):
                has_more_batches = self._dispatch(batches)
            if self._busy:
                results |= self._receive()
            while next_index in results:
                yield results.pop(next_index)
                next_index += 1

    def close(self) -> None:
        """Kill the workers, and delete their files."""
        for worker in self.workers:
            worker.kill()
        self.workers = []
        self._busy = {}
        self._scratch.cleanup()

    def _may_dispatch(self, buffered_results: int) -> bool:
        if not self._busy:
            return True
        # FSDP's ranks gather each layer together, so they must all start a batch at once.
        return not self._fsdp and buffered_results <= MAX_BUFFERED_RESULTS

    def _dispatch(self, batches: Iterator[MapBatch]) -> bool:
        """Send a batch to each idle worker. Return False if the batches ran out."""
        idle_workers = [worker for worker in self.workers if worker not in self._busy]
        taken = list(islice(batches, len(idle_workers)))  # all are made before any is sent, since making one can raise
        shortfall = len(idle_workers) - len(taken)
        if self._fsdp and taken:  # every rank must take part, so the spare ones repeat a batch and return nothing
            taken += [taken[-1]._replace(indices=[])] * shortfall
        for worker, batch in zip(idle_workers, taken, strict=False):
            self._send(worker, batch)
        return shortfall == 0

    def _send(self, worker: ChildProcess, message: Any) -> None:
        payload = cloudpickle.dumps(message)
        with self._close_if_interrupted(worker):
            worker.connection.send_bytes(payload)
            self._busy[worker] = message.indices if isinstance(message, MapBatch) else []

    def _wait_for_all(self) -> None:
        while self._busy:
            self._receive()

    def _receive(self, ignore_errors: bool = False) -> dict[int, Any]:
        """Wait for one worker's reply. Return its results by record index, or raise what it raised."""
        # Idle workers are watched too: their connection becomes readable if they die.
        readable = wait([worker.connection for worker in self.workers])
        worker = next(worker for worker in self.workers if worker.connection in readable)
        with self._close_if_interrupted(worker):
            payload = worker.connection.recv_bytes()
            indices = self._busy.pop(worker)
        reply = pickle.loads(payload)
        if not isinstance(reply, WorkerFailure):
            return dict(zip(indices, reply, strict=True))

        if reply.in_model and self._fsdp:  # the other ranks are left waiting for this one
            self.close()
        elif ignore_errors:
            return {}
        if reply.error is None:
            raise WorkerError(reply.traceback)
        raise reply.error from WorkerError(reply.traceback)

    @contextlib.contextmanager
    def _close_if_interrupted(self, worker: ChildProcess) -> Iterator[None]:
        """Close the pool if a transfer fails. There is no recovering from half a message, as after Ctrl-C."""
        try:
            yield
        except (EOFError, OSError):
            message = f"Worker {self.workers.index(worker)} {worker.describe_exit()}"
            self.close()
            raise WorkerError(message) from None
        except BaseException:
            self.close()
            raise
