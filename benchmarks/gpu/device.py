"""The device that the stages run on, and how to time it. Nearly all that only a GPU runs is here."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

from utilities.errors import UnavailableError
from utilities.kernels.gpu.gpu_info import INTERPRETER, GpuInfo, find_gpu, interpreter_is_on
from utilities.kernels.gpu.graphs import CudaGraphs

ROUND_SECONDS = 0.002  # long enough that the wait for the device hardly counts
ROUNDS = 3
MIN_CALLS_PER_GRAPH = 8


def _find_device() -> GpuInfo:
    if gpu := INTERPRETER if interpreter_is_on() else find_gpu(0):
        return gpu
    raise UnavailableError(f"torch {torch.__version__} can reach no GPU. --tiny runs without one")


GPU = _find_device()
DEVICE = GPU.device
IS_CARD = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if GPU.has_bf16 else torch.float16


def random_tensor(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=DTYPE, device=DEVICE).normal_(0, deviation)


def synchronize() -> None:
    if IS_CARD:
        torch.cuda.synchronize()


def seconds_per_call(call: Callable[[], object]) -> float:
    """Return the time that a call takes in the best of a few rounds, with all that it launches."""

    def timed(calls: int) -> float:
        synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - started) / calls

    warm_up = timed(1)
    if not IS_CARD:
        return warm_up  # the interpreter is slow, and its times mean nothing
    calls = math.ceil(ROUND_SECONDS / timed(1))
    return min(timed(calls) for _ in range(ROUNDS))


def seconds_in_a_graph(calls: Sequence[Callable[[], object]]) -> float:
    """Return the mean time of these calls when a CUDA graph replays them in turn, as it does a model's layers."""
    if IS_CARD:
        calls = [*calls] * math.ceil(MIN_CALLS_PER_GRAPH / len(calls))

    def call_all() -> None:
        for call in calls:
            call()

    return seconds_per_call(CudaGraphs().capture(call_all) if IS_CARD else call_all) / len(calls)


def seconds_behind_other_work(call: Callable[[], object]) -> float:
    """Return a call's time on the device when the host launches it ahead, as it does the sampler during a step."""
    if not IS_CARD:
        return seconds_per_call(call)
    matrix, times = random_tensor(8192, 8192), []
    for _ in range(2 * ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        matrix @ matrix @ matrix  # milliseconds of work
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)


def read_bandwidth(memory: Tensor) -> float:
    """Return the bytes a second at which a tensor is read, by a sum or by a product, whichever is faster."""
    words = memory.view(torch.float32)
    return memory.nbytes / min(seconds_per_call(call) for call in (words.sum, lambda: words @ words[0]))


@contextmanager
def kernel_times(seconds: Counter[str]) -> Iterator[None]:
    """Add up the seconds of each kernel that runs in this block. Off a GPU, torch's operations stand in for them."""
    activity, kind = (ProfilerActivity.CUDA, DeviceType.CUDA) if IS_CARD else (ProfilerActivity.CPU, DeviceType.CPU)
    # Without these, a second profile can crash a process that has CUDA graphs. torch sets them only for its own.
    os.environ.update(TEARDOWN_CUPTI="0", DISABLE_CUPTI_LAZY_REINIT="1")
    with profile(activities=[activity]) as profiler:
        yield
        synchronize()
    for event in profiler.events():
        if event.device_type == kind:
            seconds[event.name] += event.time_range.elapsed_us() / 1e6
