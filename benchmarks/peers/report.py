"""Format the results as Markdown: the rates and ratios for the manual, and a separate check against targets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.peers.results import (
    ENGINE,
    ENGINE_IN_PROCESS,
    ENGINE_INT8,
    ENGINE_ON_DJL,
    LLAMA_F16,
    LLAMA_Q8,
    OPENVINO,
    ROOFLINE,
    ROOFLINE_INT8,
    STOCK_HANDLER,
    TRANSFORMERS,
    Results,
)

WORKLOADS = ("single", "concurrent", "prefill")
ENGINE_ROWS = (ENGINE_INT8, ENGINE_IN_PROCESS, ENGINE, ENGINE_ON_DJL)
PEER_ROWS = (LLAMA_Q8, LLAMA_F16, OPENVINO, TRANSFORMERS, STOCK_HANDLER)
MAX_ROOFLINE_SHARE = 0.9  # a target is lowered if it would need more of the roofline than this


@dataclass(frozen=True)
class Target:
    """A comparison between one of our contenders and a peer, and the ratios that we aim for."""

    label: str
    contender: str
    peer: str
    roofline: str
    ratios: tuple[float | None, ...]  # one for each of WORKLOADS, or None where there is no target


TARGETS = (
    Target("16-bit / llama.cpp f16", ENGINE, LLAMA_F16, ROOFLINE, (1.2, 1.6, 1.3)),
    Target("int8 / llama.cpp q8_0", ENGINE_INT8, LLAMA_Q8, ROOFLINE_INT8, (1.3, 2.2, 1.8)),
    Target("16-bit / OpenVINO f16", ENGINE, OPENVINO, ROOFLINE, (2, 1.3, 1.05)),
    Target("through DJL / its stock handler", ENGINE_ON_DJL, STOCK_HANDLER, ROOFLINE, (4, 4, None)),
    Target("through DJL / in process", ENGINE_ON_DJL, ENGINE_IN_PROCESS, ROOFLINE, (0.85, 0.85, 0.85)),
)


def table(models: Sequence[Results]) -> str:
    """Return the tables of rates and ratios for docs/performance.md, followed by notes on each run."""
    columns = _columns(models)
    lines = _header("Tokens per second", models)
    for name in (ROOFLINE_INT8, ROOFLINE, *ENGINE_ROWS, *PEER_ROWS):
        lines.append(_row(name, [_format_rate(results.rate(workload, name)) for results, workload in columns]))
    lines += ["", *_header("Ratio", models)]
    for target in TARGETS:
        ratios = [results.ratio(workload, target.contender, target.peer) for results, workload in columns]
        lines.append(_row(target.label, map(_format_ratio, ratios)))
    lines.append("")
    for results in models:
        lines += _notes(results)
    return "\n".join(lines) + "\n"


def targets_table(models: Sequence[Results]) -> str:
    """Return a table that says whether each ratio meets its target. It is for developers, and not for the manual."""
    lines = _header("Ratio (target)", models)
    for target in TARGETS:
        lines.append(_row(target.label, [verdict(target, results, workload) for results, workload in _columns(models)]))
    lines += ["", f"† Lowered to {MAX_ROOFLINE_SHARE:.0%} of the roofline."]
    return "\n".join(lines) + "\n"


def verdict(target: Target, results: Results, workload: str) -> str:
    """Return the measured ratio, with its target and whether it was met."""
    ratio = results.ratio(workload, target.contender, target.peer)
    wanted = target.ratios[WORKLOADS.index(workload)]
    if ratio is None or wanted is None:
        return _format_ratio(ratio)
    best_possible = results.ratio(workload, target.roofline, target.peer)
    goal = min(wanted, MAX_ROOFLINE_SHARE * best_possible) if best_possible else wanted
    lowered_mark = "†" if goal < wanted else ""
    outcome = "met" if ratio >= goal else "**missed**"
    return f"{ratio:.2f}x ({goal:.2f}x{lowered_mark}, {outcome})"


def _columns(models: Sequence[Results]) -> list[tuple[Results, str]]:
    return [(results, workload) for results in models for workload in WORKLOADS]


def _header(title: str, models: Sequence[Results]) -> list[str]:
    """Return a table's first two lines. Each model is named only in the first of its columns."""
    headings = []
    for results in models:
        headings += [f"{results.name}: {WORKLOADS[0]}", *WORKLOADS[1:]]
    return [_row(title, headings), _row("---", ["---:"] * len(headings))]


def _notes(results: Results) -> list[str]:
    """Return list items that give a run's machine, rounds and peak rates, and any contender that failed."""
    round_counts = ", ".join(f"{workload} {len(rounds)}" for workload, rounds in results.rounds.items())
    summary = f"- {results.name}: {results.machine}. Rounds: {round_counts}."
    if results.peaks:
        summary += (
            f" Peaks: {median(peaks.bandwidth for peaks in results.peaks) / 1e9:.0f} GB/s,"
            f" {median(peaks.fp32 for peaks in results.peaks) / 1e9:.0f} GFLOP/s in fp32,"
            f" {median(peaks.int16 for peaks in results.peaks) / 1e9:.0f} GOP/s in int16."
        )
    return [summary, *(f"  - {name} failed: {reason}" for name, reason in results.failures.items())]


def _format_rate(rate: float | None) -> str:
    if rate is None:
        return "-"
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.1f}"


def _format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _row(label: str, cells: Iterable[str]) -> str:
    return f"| {' | '.join([label, *cells])} |"
