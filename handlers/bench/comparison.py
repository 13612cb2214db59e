"""Compare our engine with transformers on the same model.

The two take turns, round by round, because on a noisy machine only neighbouring runs can be compared.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from statistics import median

from handlers.bench.worker import ContenderInfo, ContenderProcess
from handlers.bench.workloads import WARM_UP, Workload, workloads
from utilities.errors import LoadError

logger = logging.getLogger(__name__)

# The contenders' names in a report.
ENGINE = "djl-llm"
PEER = "transformers"


@dataclass(frozen=True)
class MemoryReport:
    """A contender's description, and the resident memory that it took."""

    description: str
    weight_bytes: int
    imports_bytes: int
    loading_peak_bytes: int
    loading_over_weights: float  # the peak above the imports, as a multiple of the weights
    peak_bytes: int


@dataclass(frozen=True)
class SpeedReport:
    """The rates on one workload."""

    tokens_per_second: dict[str, float]  # each contender's median over the rounds
    ratio: float | None  # the median of the rounds' ratios, or None without a peer


@dataclass(frozen=True)
class Comparison:
    """The whole report, whose fields `djl-llm bench --json` prints."""

    rounds: int
    workloads: dict[str, SpeedReport]
    contenders: dict[str, MemoryReport]


def compare(
    properties: Mapping[str, str], rounds: int, progress: Callable[[str], None], set_up_process: Callable[[], None]
) -> Comparison:
    """Measure every workload that fits the model. If transformers cannot load it, our engine is measured alone."""
    with closing(ContenderProcess(set_up_process)) as engine, closing(ContenderProcess(set_up_process)) as peer:
        processes = {ENGINE: engine}
        infos = {ENGINE: engine.load(properties)}
        try:
            infos[PEER] = peer.load(properties, peer_device=infos[ENGINE].device)
            processes[PEER] = peer
        except LoadError as error:
            logger.warning("Measuring without a peer, because %s", error)

        context = min(info.context for info in infos.values())
        selected = _select_workloads(workloads(infos[ENGINE].vocab_size), context)
        for process in processes.values():
            process.run(WARM_UP, in_flight=1)
        speeds = {workload.name: _measure(workload, processes, rounds, progress) for workload in selected}
        memory = {name: _memory_report(infos[name], process.peak_bytes()) for name, process in processes.items()}
    return Comparison(rounds, speeds, memory)


def _select_workloads(candidates: list[Workload], context: int) -> list[Workload]:
    """Return the workloads that fit in `context` tokens, and warn about the others."""
    selected = []
    for workload in candidates:
        if workload.context <= context:
            selected.append(workload)
        else:
            logger.warning(
                "Skipping %s: it needs %d tokens, and the limit is %d", workload.name, workload.context, context
            )
    if not selected:
        raise LoadError(f"No workload fits the model's limit of {context} tokens")
    return selected


def _measure(
    workload: Workload, processes: Mapping[str, ContenderProcess], rounds: int, progress: Callable[[str], None]
) -> SpeedReport:
    """Run the workload on each contender in turn, `rounds` times."""
    rates: dict[str, list[float]] = {name: [] for name in processes}
    for round_number in range(1, rounds + 1):
        for name, process in processes.items():
            rate = workload.rate(process.run(workload.jobs, workload.in_flight))
            rates[name].append(rate)
            progress(f"{workload.name}, round {round_number} of {rounds}: {name} {rate:.1f} tokens/s")
    ratio = None
    if PEER in rates:
        ratio = median(rate / peer_rate for rate, peer_rate in zip(rates[ENGINE], rates[PEER], strict=True))
    return SpeedReport({name: median(values) for name, values in rates.items()}, ratio)


def _memory_report(info: ContenderInfo, peak_bytes: int) -> MemoryReport:
    return MemoryReport(
        description=info.description,
        weight_bytes=info.weight_bytes,
        imports_bytes=info.imports_bytes,
        loading_peak_bytes=info.loading_peak_bytes,
        loading_over_weights=(info.loading_peak_bytes - info.imports_bytes) / info.weight_bytes,
        peak_bytes=peak_bytes,
    )
