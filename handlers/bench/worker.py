"""Run one contender of the benchmark in a process of its own, so that its memory can be measured apart."""

from __future__ import annotations

import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import psutil

from handlers.bench.workloads import Job, Timing
from utilities.distributed.processes import ChildProcess
from utilities.errors import LoadError

if TYPE_CHECKING:
    from handlers.bench.contenders import EngineContender, TransformersContender


@dataclass(frozen=True)
class ContenderInfo:
    """What a contender reports once it has loaded the model."""

    description: str
    device: str
    context: int
    vocab_size: int
    weight_bytes: int
    imports_bytes: int  # the resident memory before the load
    loading_peak_bytes: int


class ContenderProcess:
    """The parent's handle on a contender's process. Each method calls the one of that name in `_Worker`."""

    def __init__(self, set_up_process: Callable[[], None]) -> None:
        self._child = ChildProcess(_run_worker)
        self._child.connection.send(set_up_process)

    def load(self, properties: Mapping[str, str], peer_device: str | None = None) -> ContenderInfo:
        """Load the model on our engine, or on transformers if `peer_device` is given."""
        info: ContenderInfo = self._call("load", properties, peer_device)
        return info

    def run(self, jobs: Sequence[Job], in_flight: int) -> Timing:
        timing: Timing = self._call("run", jobs, in_flight)
        return timing

    def peak_bytes(self) -> int:
        return int(self._call("peak_bytes"))

    def close(self) -> None:
        self._child.kill()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            self._child.connection.send((method, arguments))
            result = self._child.connection.recv()
        except (EOFError, OSError):
            raise LoadError(f"A process of the benchmark {self._child.describe_exit()}") from None
        if isinstance(result, LoadError):
            raise result
        return result


def _run_worker(connection: Connection) -> None:
    """Serve the parent's calls. A `LoadError` is sent back, and any other exception ends the process."""
    set_up_process = connection.recv()
    set_up_process()
    worker = _Worker()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(getattr(worker, method)(*arguments))
        except LoadError as error:
            connection.send(error)


class _Worker:
    _contender: EngineContender | TransformersContender

    def load(self, properties: Mapping[str, str], peer_device: str | None) -> ContenderInfo:
        # These are imported here, so that the parent never imports torch.
        from handlers.bench.contenders import EngineContender, TransformersContender
        from handlers.services.discovery import import_families

        import_families()  # so that they count as imports, and not as loading
        imports_bytes = psutil.Process().memory_info().rss
        if peer_device:
            self._contender = TransformersContender.load(properties, peer_device)
        else:
            self._contender = EngineContender.load(properties)
        return ContenderInfo(
            description=self._contender.description,
            device=self._contender.device,
            context=self._contender.context,
            vocab_size=self._contender.vocab_size,
            weight_bytes=self._contender.weight_bytes,
            imports_bytes=imports_bytes,
            loading_peak_bytes=peak_bytes(),
        )

    def run(self, jobs: Sequence[Job], in_flight: int) -> Timing:
        return self._contender.run(jobs, in_flight)

    def peak_bytes(self) -> int:
        return peak_bytes()


def peak_bytes() -> int:
    """Return this process's peak resident memory."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
