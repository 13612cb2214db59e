"""`handlers.InferenceServer`."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from handlers.dataset_map.batching import Batcher
from handlers.dataset_map.models import load_model, tokenizer_of
from handlers.dataset_map.pool import MapPool
from utilities.distributed.launcher import launched_rank
from utilities.machine import default_threads

logger = logging.getLogger(__name__)

ROOM_FOR_ACTIVATIONS = 1.2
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
        self._model, self._tokenizer, self._batch_tokens = model, tokenizer, batch_tokens
        self._num_workers, self._fsdp, self._cpu_offload = num_workers, fsdp, cpu_offload
        self._pool: MapPool | None = None
        self._latest_run = object()

    def __enter__(self) -> InferenceServer:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def running(self) -> bool:
        return self._pool is not None and bool(self._pool.workers)

    def start(self) -> None:
        if self.running:
            raise RuntimeError("The server is already running")
        model = load_model(os.fspath(self._model)) if isinstance(self._model, str | os.PathLike) else self._model
        devices, place = self._devices(model), launched_rank()
        tokenizer = tokenizer_of(model) if self._tokenizer is None else self._tokenizer
        self._batcher = Batcher(model, tokenizer, self._batch_tokens or BATCH_TOKENS[devices[0].type])
        threads = max(default_threads() // (len(devices) * (place.local_size if place else 1)), 1)
        self._pool = MapPool(model, devices, threads, self._fsdp, self._cpu_offload)
        weakref.finalize(self, self._pool.close)

    def shutdown(self) -> None:
        if self._pool:
            self._pool.close()

    def map(self, closure: Callable[[Any], Any] | None, dataset: Iterable[Any], progress: bool = True) -> list[Any]:
        return list(self.imap(closure, dataset, progress))

    def imap(
        self, closure: Callable[[Any], Any] | None, dataset: Iterable[Any], progress: bool = True
    ) -> Iterator[Any]:
        """Starting to read one ends any earlier one."""
        if not (self._pool and self.running):
            raise RuntimeError("The server is not running. Call start(), or use it in a with statement")
        if isinstance(dataset, str | dict):
            raise ValueError(f"dataset: should be a sequence of records, got a {type(dataset).__name__}")
        results, console = self._results(self._pool, closure, dataset), Console(stderr=True)
        if not (progress and (console.is_terminal or console.is_jupyter)):
            return results
        return iter(
            track(
                results,
                "Mapping",
                len(dataset) if isinstance(dataset, Sized) else None,
                console=console,
                transient=True,
            )
        )

    def _results(self, pool: MapPool, closure: Callable[[Any], Any] | None, dataset: Iterable[Any]) -> Iterator[Any]:
        def check_that_it_may_go_on() -> None:
            if self._latest_run is not this_run or not pool.workers:
                raise RuntimeError("This imap was ended by a later one, or by the server's shutdown")

        self._latest_run = this_run = object()
        check_that_it_may_go_on()
        for result in pool.run(closure, self._batcher.batches(dataset)):
            yield result
            check_that_it_may_go_on()

    def _devices(self, model: Any) -> list[torch.device]:
        gpus, place = list(range(torch.cuda.device_count())), launched_rank()
        if place and len(gpus) >= place.local_size:  # the launcher's other ranks on this machine get the rest
            gpus = gpus[place.local_rank :: place.local_size]
        weights = sum(tensor.nbytes for tensor in model.parameters())
        needed = 0 if self._cpu_offload else weights / (max(len(gpus), 1) if self._fsdp else 1) * ROOM_FOR_ACTIVATIONS
        roomy = [torch.device("cuda", index) for index in gpus if torch.cuda.mem_get_info(index)[0] > needed]
        if gpus and not roomy:
            logger.warning("Using the CPU: no GPU has %.1f GB free. Try fsdp=True with cpu_offload=True.", needed / 1e9)
        if roomy and self._num_workers > len(roomy):
            raise ValueError(f"num_workers is {self._num_workers}, but only {len(roomy)} GPUs have room for the model")
        if not roomy:
            return [torch.device("cpu")] * max(self._num_workers, 1)
        return roomy if self._num_workers == -1 else roomy[: self._num_workers]
