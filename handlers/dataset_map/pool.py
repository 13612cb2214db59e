"""The workers of the dataset map. Each has one batch at most, which bounds memory and rules out a full pipe."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from handlers.dataset_map.batching import WINDOW, RecordBatch
from handlers.dataset_map.worker import Failure, Setup, save_model, work
from utilities.distributed.processes import ChildProcess


class WorkerError(RuntimeError):
    """A worker died, or this holds the traceback of what it raised."""


class MapPool:
    def __init__(
        self, model: Any, devices: Sequence[torch.device], threads: int, fsdp: bool, cpu_offload: bool
    ) -> None:
        self._in_step, self._scratch = fsdp, tempfile.TemporaryDirectory(prefix="djl-llm-map-")
        self._busy: dict[ChildProcess, list[int]] = {}  # with the numbers of the records that each has
        self.workers = [ChildProcess(work) for _ in devices]
        try:
            file = Path(self._scratch.name, "model.pt")
            save_model(model, file)
            for rank, (worker, device) in enumerate(zip(self.workers, devices, strict=True)):
                self._send(worker, Setup(file, device, threads, rank, len(devices), fsdp, cpu_offload))
            self._wait_for_all()
            file.unlink()  # the mappings keep it, and a kill now leaves nothing large behind
        except BaseException:
            self.close()
            raise

    def run(self, closure: Callable[[Any], Any] | None, batches: Iterator[RecordBatch]) -> Iterator[Any]:
        """The results, in the records' order."""
        while self._busy:  # an abandoned run's, whose errors are nobody's business now
            self._receive(raising=False)
        for worker in self.workers:
            self._send(worker, closure)
        self._wait_for_all()
        ready: dict[int, Any] = {}
        due, exhausted = 0, False
        while self._busy or not exhausted:
            # FSDP's ranks gather each layer together, so they all start together.
            if not (exhausted or (self._busy and (self._in_step or len(ready) > 2 * WINDOW))):
                exhausted = not self._hand_out(batches)
            if self._busy:
                ready |= self._receive()
            while due in ready:
                yield ready.pop(due)
                due += 1

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
        self.workers, self._busy = [], {}
        self._scratch.cleanup()

    def _hand_out(self, batches: Iterator[RecordBatch]) -> bool:
        """False once there are no more. All are made before any is sent, since making one can raise."""
        idle = [worker for worker in self.workers if worker not in self._busy]
        given = [batch for _, batch in zip(idle, batches, strict=False)]
        fillers = [given[-1]._replace(numbers=[])] * len(idle) if given and self._in_step else []
        for worker, batch in zip(idle, given + fillers, strict=False):
            self._send(worker, batch)
        return len(given) == len(idle)

    def _send(self, worker: ChildProcess, message: Any) -> None:
        payload = cloudpickle.dumps(message)
        with self._closing_if_cut_short(worker):
            worker.connection.send_bytes(payload)
            self._busy[worker] = message.numbers if isinstance(message, RecordBatch) else []

    def _wait_for_all(self) -> None:
        while self._busy:
            self._receive()

    def _receive(self, raising: bool = True) -> dict[int, Any]:
        readable = wait([worker.connection for worker in self.workers])  # an idle worker's only if it has died
        worker = next(each for each in self.workers if each.connection in readable)
        with self._closing_if_cut_short(worker):
            payload, numbers = worker.connection.recv_bytes(), self._busy.pop(worker)
        reply = pickle.loads(payload)
        if not isinstance(reply, Failure):
            return dict(zip(numbers, reply or (), strict=True))
        if reply.in_the_model and self._in_step:
            self.close()
        elif not raising:
            return {}
        if reply.error is None:
            raise WorkerError(reply.traceback)
        raise reply.error from WorkerError(reply.traceback)

    @contextlib.contextmanager
    def _closing_if_cut_short(self, worker: ChildProcess) -> Iterator[None]:
        """Half a message, as after Ctrl-C, cannot be recovered from."""
        try:
            yield
        except (EOFError, OSError):
            death = WorkerError(f"Worker {self.workers.index(worker)} {worker.describe_exit()}")
            self.close()
            raise death from None
        except BaseException:
            self.close()
            raise
