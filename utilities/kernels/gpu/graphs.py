"""Run steps by replaying CUDA graphs, since launching their kernels one by one takes longer than running them."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from utilities.errors import one_line
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.gpu.staging import DeviceBatch, GraphShape, Stager

logger = logging.getLogger(__name__)

Replay: TypeAlias = Callable[[], None]


def one_token(groups: int) -> Batch:
    """Return the batch that graphs are captured on. It writes to the first pages of the cache, still unused then."""
    return Batch.of([BatchEntry([0], start=0, pages=range(groups), sampled=1)])


def graph_shapes(limits: StepLimits) -> list[GraphShape]:
    """Return the shapes to capture graphs for, smallest first.

    They are close together, since padding rows cost time, but few enough to capture in seconds.
    """
    decodes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, limits.sequences, 64)]
    # Up to a hundred tokens or so, a step takes about as long as reading the weights does.
    prompts = [8, 32, 64, 128, 192, *range(256, 1024, 128), *range(1024, 4096, 256), *range(4096, limits.tokens, 1024)]
    return sorted(
        GraphShape(tokens, only_decodes, has_adapters)
        for only_decodes, sizes, limit in [(True, decodes, limits.sequences), (False, prompts, limits.tokens)]
        for tokens in [*(size for size in sizes if size < limit), limit]
        for has_adapters in (False, True)
    )


class GraphedSteps:
    """A `Step` that pads each batch to the next graph's shape, and replays that graph.

    Every graph is captured here, so no kernel is compiled under live traffic. Without `use_graphs` each shape is run
    once for the same reason, and then steps run eagerly, unpadded.
    """

    def __init__(
        self, forward: Callable[[DeviceBatch], Tensor], stager: Stager, device: torch.device, use_graphs: bool
    ) -> None:
        self._forward = forward
        self.stager = stager
        self._device = device
        self._logits: Tensor | None = None  # every graph leaves its own here, so that none holds on to memory
        self._replays: dict[GraphShape, Replay] = {}
        self._shapes = graph_shapes(stager.limits) if use_graphs else []
        with self._on_device():
            self._graphs = self._start_graphs() if use_graphs else None
            # The largest goes first, so that the others fit in the memory that it leaves in their shared pool.
            for shape in reversed(graph_shapes(stager.limits)):
                staged = stager.upload(one_token(stager.limits.groups), shape)
                self._replays[shape] = self._capture(partial(self._run, staged))

    def __call__(self, batch: Batch) -> Tensor:
        shape = None if self.stager.suits_flash_attn(batch) else self._choose_shape(batch)
        with self._on_device():
            staged = self.stager.upload(batch, shape)
            if shape is None:
                return self._forward(staged)[: len(batch.sampled_rows)]
            self._replays[shape]()
        assert self._logits is not None
        return self._logits[: len(batch.sampled_rows)]

    def _start_graphs(self) -> CudaGraphs | None:
        return CudaGraphs() if self._device.type == "cuda" else None

    def _choose_shape(self, batch: Batch) -> GraphShape | None:
        tokens = len(batch.token_ids)
        kind = tokens == len(batch.first_rows) - 1, bool(batch.adapter_runs)
        fitting = (shape for shape in self._shapes if shape.tokens >= tokens)
        return next((shape for shape in fitting if (shape.only_decodes, shape.has_adapters) == kind), None)

    def _run(self, staged: DeviceBatch) -> None:
        logits = self._forward(staged)
        if self._logits is None:
            self._logits = logits.new_empty(self.stager.limits.sampled, logits.shape[1])
        self._logits[: len(logits)].copy_(logits)

    def _capture(self, call: Replay) -> Replay:
        """Return the replay of a call. With no graph, as off a GPU, that is the same call on the same static views."""
        if self._device.type == "cuda":
            call()  # compiling kernels and setting up cuBLAS are not allowed during a capture
        if self._graphs is None:
            return call
        try:
            return self._graphs.capture(call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.warning(
                "Launching kernels one by one, which is slower, because a CUDA graph cannot be captured: %s. Check "
                "that torch, Triton and the driver match, or set option.enforce_eager=true.",
                one_line(error),
            )
            self._graphs = None
            return call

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
        self._is_warm = False

    def capture(self, call: Replay) -> Replay:
        """Capture `call`, and return a function that replays it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        # Entering the stream here too puts the usual one back even if the capture fails.
        with torch.cuda.stream(self._stream), _pause_garbage_collection():
            if not self._is_warm:
                call()  # cuBLAS sets up a workspace for each stream
                self._is_warm = True
            # `torch.cuda.graph` does the same, but older versions also collect all garbage, which takes far longer.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                call()
            finally:
                self._end_capture(graph)
        return graph.replay

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Older versions raise before they tell the allocator that the capture is over, and it then cannot free.
            for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
                with suppress(AttributeError, RuntimeError):
                    getattr(torch._C, name)(torch.cuda.current_device(), self._pool)
            raise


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
