"""Provide `InferenceServer`, which maps a function over a transformers model's outputs on a dataset."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from handlers.dataset_map.batching import MapBatcher
from handlers.dataset_map.models import load_transformers_model, tokenizer_of
from handlers.dataset_map.pool import MapPool
from utilities.distributed.launcher import launched_rank
from utilities.system.machine import default_threads

logger = logging.getLogger(__name__)

MEMORY_PER_WEIGHT_BYTE = 1.2  # leaves room for activations
BATCH_TOKENS = {"cpu": 512, "cuda": 4096}


class InferenceServer:
    """Runs a closure on each record's own output of a transformers model, in worker processes."""

    def __init__(
        self,
        model: Any,
        num_workers: int = -1,
        fsdp: bool = False,
        cpu_offload: bool = False,
        *,
        tokenizer: Any = None,
        batch_tokens: int | None = None,
    ) -> None:
        if num_workers < 1 and num_workers != -1:
            raise ValueError(f"num_workers: should be -1 or at least 1, got {num_workers}")
        if cpu_offload and not fsdp:
            raise ValueError("cpu_offload: needs fsdp=True")
        self._model = model
        self._num_workers = num_workers
        self._fsdp = fsdp
        self._cpu_offload = cpu_offload
        self._tokenizer = tokenizer
        self._batch_tokens = batch_tokens
        self._pool: MapPool | None = None
        self._latest_run = object()  # identifies the one `imap` that may use the workers

    def __enter__(self) -> InferenceServer:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def running(self) -> bool:
        return self._pool is not None and bool(self._pool.workers)

    def start(self) -> None:
        """Start the workers, and wait until each has the model."""
        if self.running:
            raise RuntimeError("The server is already running")
        model = (
            load_transformers_model(os.fspath(self._model))
            if isinstance(self._model, str | os.PathLike)
            else self._model
        )
        devices = self._select_devices(model)
        tokenizer = tokenizer_of(model) if self._tokenizer is None else self._tokenizer
        self._batcher = MapBatcher(model, tokenizer, self._batch_tokens or BATCH_TOKENS[devices[0].type])
        launched = launched_rank()
        workers_on_machine = len(devices) * (launched.local_size if launched else 1)
        threads = max(default_threads() // workers_on_machine, 1)
        self._pool = MapPool(model, devices, threads, self._fsdp, self._cpu_offload)
        weakref.finalize(self, self._pool.close)

    def shutdown(self) -> None:
        """Stop the workers. The server can be started again."""
        if self._pool:
            self._pool.close()

    def map(self, closure: Callable[[Any], Any] | None, dataset: Iterable[Any], progress: bool = True) -> list[Any]:
        """Return `closure(output)` for each record, in order. With no closure, return the outputs themselves."""
        return list(self.imap(closure, dataset, progress))

    def imap(
        self, closure: Callable[[Any], Any] | None, dataset: Iterable[Any], progress: bool = True
    ) -> Iterator[Any]:
        """Like `map`, but yield the results as they come. Reading from one such iterator ends any earlier one."""
        if not (self._pool and self.running):
            raise RuntimeError("The server is not running. Call start(), or use it in a with statement")
        if isinstance(dataset, str | dict):
            raise ValueError(f"dataset: should be a sequence of records, got a {type(dataset).__name__}")
        results = self._run(self._pool, closure, dataset)
        console = Console(stderr=True)
        if not (progress and (console.is_terminal or console.is_jupyter)):
            return results
        total = len(dataset) if isinstance(dataset, Sized) else None
        return iter(track(results, "Mapping", total, console=console, transient=True))

    def _run(self, pool: MapPool, closure: Callable[[Any], Any] | None, dataset: Iterable[Any]) -> Iterator[Any]:
        """Yield the pool's results for as long as this is the latest run."""
        this_run = object()
        self._latest_run = this_run

        def check_still_current() -> None:
            if self._latest_run is not this_run or not pool.workers:
                raise RuntimeError("This imap was ended by a later one, or by the server's shutdown")

        check_still_current()
        for result in pool.run(closure, self._batcher.batches(dataset)):
            yield result
            check_still_current()

    def _select_devices(self, model: Any) -> list[torch.device]:
        """Return a device for each worker: the GPUs that have room for the model, or else the CPU."""
        gpus = list(range(torch.cuda.device_count()))
        launched = launched_rank()
        if launched and len(gpus) >= launched.local_size:  # share them with the launcher's other ranks on this machine
            gpus = gpus[launched.local_rank :: launched.local_size]

        needed = self._bytes_per_gpu(model, len(gpus))
        usable = [torch.device("cuda", index) for index in gpus if _free_bytes(index) > needed]
        if not usable:
            if gpus:
                logger.warning(
                    "Using the CPU: no GPU has %.1f GB free. Try fsdp=True with cpu_offload=True.", needed / 1e9
                )
            return [torch.device("cpu")] * max(self._num_workers, 1)
        if self._num_workers > len(usable):
            raise ValueError(f"num_workers is {self._num_workers}, but only {len(usable)} GPUs have room for the model")
        return usable if self._num_workers == -1 else usable[: self._num_workers]

    def _bytes_per_gpu(self, model: Any, gpu_count: int) -> float:
        if self._cpu_offload:
            return 0
        weight_bytes: int = sum(tensor.nbytes for tensor in model.parameters())
        workers = gpu_count if self._num_workers == -1 else self._num_workers
        shards = max(workers, 1) if self._fsdp else 1
        return weight_bytes / shards * MEMORY_PER_WEIGHT_BYTE


def _free_bytes(gpu: int) -> int:
    free, _total = torch.cuda.mem_get_info(gpu)
    return free
