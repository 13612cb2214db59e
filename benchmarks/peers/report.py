"""Hold the results against the targets, in one Markdown table."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.peers.results import (
    LLAMA_F16,
    LLAMA_Q8,
    OPENVINO,
    OURS,
    OURS_IN_PROCESS,
    OURS_INT8,
    OURS_ON_DJL,
    ROOFLINE,
    ROOFLINE_INT8,
    STOCK_HANDLER,
    TRANSFORMERS,
    Results,
)

WORKLOADS = ("single", "concurrent", "prefill")
OUR_ROWS = (OURS_INT8, OURS_IN_PROCESS, OURS, OURS_ON_DJL)
PEER_ROWS = (LLAMA_Q8, LLAMA_F16, OPENVINO, TRANSFORMERS, STOCK_HANDLER)
ROOFLINE_SHARE = 0.9  # no target asks for more


@dataclass(frozen=True)
class Target:
    label: str
    ours: str
    peer: str
    roofline: str
    ratios: tuple[float | None, ...]  # for each of WORKLOADS


TARGETS = (
    Target("16-bit / llama.cpp f16", OURS, LLAMA_F16, ROOFLINE, (1.2, 1.6, 1.3)),
    Target("int8 / llama.cpp q8_0", OURS_INT8, LLAMA_Q8, ROOFLINE_INT8, (1.3, 2.2, 1.8)),
    Target("16-bit / OpenVINO f16", OURS, OPENVINO, ROOFLINE, (2, 1.3, 1.05)),
    Target("through DJL / its stock handler", OURS_ON_DJL, STOCK_HANDLER, ROOFLINE, (4, 4, None)),
    Target("through DJL / in process", OURS_ON_DJL, OURS_IN_PROCESS, ROOFLINE, (0.85, 0.85, 0.85)),
)


def table(models: Sequence[Results]) -> str:
    """With the notes that belong under it."""
    columns = [(results, workload) for results in models for workload in WORKLOADS]
    headings = [
        f"{results.name}: {workload}" if workload == WORKLOADS[0] else workload for results, workload in columns
    ]
    lines = [_row("Tokens per second", headings), _row("---", ["---:"] * len(columns))]
    for name in (ROOFLINE_INT8, ROOFLINE, *OUR_ROWS, *PEER_ROWS):
        lines.append(_row(name, [_rate(results.rate(workload, name)) for results, workload in columns]))
    lines.append(_row("**Ratio (target)**", [""] * len(columns)))
    lines += [_row(target.label, [verdict(target, *column) for column in columns]) for target in TARGETS]
    lines += ["", f"† Lowered to {ROOFLINE_SHARE:.0%} of the roofline.", ""]
    lines += [note for results in models for note in _notes(results)]
    return "\n".join(lines) + "\n"


def verdict(target: Target, results: Results, workload: str) -> str:
    ratio = results.median_of(workload, operator.truediv, target.ours, target.peer)
    wanted = target.ratios[WORKLOADS.index(workload)]
    if ratio is None:
        return "-"
    if wanted is None:
        return f"{ratio:.2f}x"
    headroom = results.median_of(workload, operator.truediv, target.roofline, target.peer)
    goal = min(wanted, ROOFLINE_SHARE * headroom) if headroom else wanted
    return f"{ratio:.2f}x ({goal:.2f}x{'†' if goal < wanted else ''}, {'met' if ratio >= goal else '**missed**'})"


def _notes(results: Results) -> list[str]:
    rounds = ", ".join(f"{workload} {len(rounds)}" for workload, rounds in results.rounds.items())
    summary = f"- {results.name}: {results.machine}. Rounds: {rounds}."
    if results.peaks:
        summary += (
            f" Peaks: {median(each.bandwidth for each in results.peaks) / 1e9:.0f} GB/s,"
            f" {median(each.fp32 for each in results.peaks) / 1e9:.0f} GFLOP/s in fp32,"
            f" {median(each.int16 for each in results.peaks) / 1e9:.0f} GOP/s in int16."
        )
    return [summary, *(f"  - {name} failed: {reason}" for name, reason in results.failures.items())]


def _rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.{0 if rate >= 100 else 1}f}"


def _row(label: str, cells: Iterable[str]) -> str:
    return f"| {' | '.join([label, *cells])} |"
