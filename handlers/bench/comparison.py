"""Take turns between the contenders. On a noisy machine only neighbouring runs can be compared."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from statistics import median

from handlers.bench import worker
from handlers.bench.workloads import WARM_UP, Workload, workloads
from utilities.errors import LoadError

logger = logging.getLogger(__name__)

OURS, PEER = "djl-llm", "transformers"


@dataclass(frozen=True)
class Contender:
    description: str
    weight_bytes: int
    imports_bytes: int
    loading_peak_bytes: int
    loading_over_weights: float  # the peak above the imports, as a multiple of the weights
    peak_bytes: int


@dataclass(frozen=True)
class Result:
    tokens_per_second: dict[str, float]
    ratio: float | None  # the median of each round's ratio


@dataclass(frozen=True)
class Report:
    rounds: int
    workloads: dict[str, Result]
    contenders: dict[str, Contender]


def compare(
    properties: Mapping[str, str], rounds: int, progress: Callable[[str], None], set_up_process: Callable[[], None]
) -> Report:
    def process() -> Executor:
        return ProcessPoolExecutor(1, get_context("spawn"), initializer=set_up_process)

    with process() as ours, process() as peer:
        processes = {OURS: ours, PEER: peer}
        loaded = {OURS: ours.submit(worker.load, properties).result()}
        try:
            loaded[PEER] = peer.submit(worker.load, properties, loaded[OURS].device).result()
        except LoadError as error:
            logger.warning("Measuring without a peer, because %s", error)
            del processes[PEER]
        chosen = _that_fit(workloads(loaded[OURS].vocab_size), min(each.context for each in loaded.values()))
        for executor in processes.values():
            executor.submit(worker.run, WARM_UP, 1).result()
        results = {workload.name: _measure(workload, processes, rounds, progress) for workload in chosen}
        peaks = {name: executor.submit(worker.peak_bytes).result() for name, executor in processes.items()}
    return Report(rounds, results, {name: _contender(loaded[name], peak) for name, peak in peaks.items()})


def _that_fit(candidates: list[Workload], context: int) -> list[Workload]:
    for workload in candidates:
        if workload.context > context:
            logger.warning(
                "Skipping %s: it needs %d tokens, and the limit is %d", workload.name, workload.context, context
            )
    fitting = [workload for workload in candidates if workload.context <= context]
    if not fitting:
        raise LoadError(f"No workload fits the model's limit of {context} tokens")
    return fitting


def _measure(
    workload: Workload, processes: Mapping[str, Executor], rounds: int, progress: Callable[[str], None]
) -> Result:
    rates: dict[str, list[float]] = {name: [] for name in processes}
    for number in range(1, rounds + 1):
        for name, executor in processes.items():
            rates[name].append(workload.rate(executor.submit(worker.run, workload.jobs, workload.in_flight).result()))
            progress(f"{workload.name}, round {number} of {rounds}: {name} {rates[name][-1]:.1f} tokens/s")
    ratios = [ours / peer for ours, peer in zip(rates[OURS], rates.get(PEER, ()), strict=False)]
    return Result({name: median(values) for name, values in rates.items()}, median(ratios) if ratios else None)


def _contender(loaded: worker.Loaded, peak_bytes: int) -> Contender:
    return Contender(
        loaded.description,
        loaded.weight_bytes,
        loaded.imports_bytes,
        loaded.loading_peak_bytes,
        (loaded.loading_peak_bytes - loaded.imports_bytes) / loaded.weight_bytes,
        peak_bytes,
    )
