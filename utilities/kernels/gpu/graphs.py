"""Run decode steps by replaying CUDA graphs, and every other step eagerly."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from utilities.kernels.batch import Batch, BatchEntry
from utilities.kernels.gpu.staging import DeviceBatch, Stager

# The batch that graphs are captured on. It writes to the first slot of the cache, which is still unused then.
ONE_TOKEN = Batch.of([BatchEntry([0], start=0, pages=[0], sampled=1)])


def bucket_sizes(sequences: int) -> list[int]:
    """Return the batch sizes to capture graphs for.

    They are close together, since padding rows cost time, but few enough to capture in seconds.
    """
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, sequences, 64)]
    return [*(size for size in sizes if size < sequences), sequences]


class GraphedSteps:
    """A `Step` that pads each decode batch to the next bucket size, and replays that size's graph."""

    def __init__(
        self, forward: Callable[[DeviceBatch], Tensor], stager: Stager, device: torch.device, buckets: list[int]
    ) -> None:
        self._forward = forward
        self._stager = stager
        self._device = device
        self._buckets = buckets
        with self._on_device():
            # Off a GPU, a "graph" is the same call again on the same static, padded views.
            self._capture = CudaGraphs().capture if device.type == "cuda" else lambda call: call
            # The key is the size, and whether the batch has adapters. The largest graph is captured first, so that the
            # others fit in the memory that it leaves in their shared pool.
            self._replays = {
                (size, False): self._capture(partial(forward, stager.upload(ONE_TOKEN, size)))
                for size in sorted(buckets, reverse=True)
            }

    def __call__(self, batch: Batch) -> Tensor:
        rows = len(batch.token_ids)
        decoding = rows == len(batch.first_rows) - 1
        bucket = min((size for size in self._buckets if size >= rows), default=None) if decoding else None
        with self._on_device():
            staged = self._stager.upload(batch, bucket)
            logits = self._graph(bucket, staged)() if bucket else self._forward(staged)
        return logits[: len(batch.sampled_rows)]

    def _graph(self, bucket: int, staged: DeviceBatch) -> Callable[[], Tensor]:
        """Return the graph for this batch. One with adapters is captured when it is first needed.

        Capturing runs the live batch an extra time, which is harmless: it only stores the same keys again.
        """
        key = bucket, staged.lora_spans is not None
        if key not in self._replays:
            self._replays[key] = self._capture(partial(self._forward, staged))
        return self._replays[key]

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Make our GPU the current device, where Triton launches. That setting belongs to each thread."""
        with torch.no_grad(), torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            yield


class CudaGraphs:
    """Captures graphs that share one memory pool."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `call`, and return a function that replays it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            call()  # compiling kernels and setting up cuBLAS are not allowed during a capture
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        with _pause_garbage_collection(), capturing:
            result = call()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep Python from freeing an old graph or kernel in the middle of a capture, which would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
