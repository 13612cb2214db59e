"""Choose the device, and measure its bandwidth and how much of the time it is busy."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if HAS_GPU and torch.cuda.get_device_capability() >= (8, 0) else torch.float16
BACKEND = "auto" if HAS_GPU else "triton"


def measure_bandwidth() -> float:
    """Return the device's read bandwidth in bytes per second: the best of several sums of a very large buffer."""
    buffer = torch.zeros(1 << 29 if HAS_GPU else 1 << 25, device=DEVICE)

    def seconds() -> float:
        started = time.perf_counter()
        sum(buffer.sum() for _ in range(10)).item()
        return (time.perf_counter() - started) / 10

    return buffer.nbytes / min(seconds() for _ in range(5))


class BusyClock:
    """Times a runner's forward passes and sampling on the device, with a CUDA event before and after each.

    A pass's time starts once its batch is uploaded. On an idle device, the host's work until then would count as busy.
    """

    def __init__(self, runner: Any) -> None:
        self._calls: list[tuple[float, Callable[[], float]]] = []  # when each was made, and how to read its seconds
        self._start_event: torch.cuda.Event | None = None
        if HAS_GPU and (stager := getattr(runner.forward, "stager", None)):
            stager.upload = self._restarting_the_clock(stager.upload)
        runner.forward = self._timed(runner.forward)
        runner.sample_kernel = self._timed(runner.sample_kernel)

    def busy_share(self, start: float, end: float) -> float:
        """Return the share of this stretch of `time.monotonic()` that the device worked for. It must be idle by now."""
        return sum(seconds() for made, seconds in self._calls if start <= made < end) / (end - start)

    def _restarting_the_clock(self, upload: Callable[..., Any]) -> Callable[..., Any]:
        def upload_and_restart(*arguments: Any) -> Any:
            staged = upload(*arguments)
            if self._start_event is not None:
                self._start_event.record()
            return staged

        return upload_and_restart

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_on_gpu(*arguments: Any) -> Any:
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._start_event = before
            before.record()
            result = function(*arguments)
            after.record()
            self._calls.append((time.monotonic(), lambda: before.elapsed_time(after) / 1000))
            return result

        def call_on_cpu(*arguments: Any) -> Any:
            started = time.monotonic()
            result = function(*arguments)
            seconds = time.monotonic() - started
            self._calls.append((started, lambda: seconds))
            return result

        return call_on_gpu if HAS_GPU else call_on_cpu
