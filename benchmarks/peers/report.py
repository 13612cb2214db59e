"""Format the results as Markdown: the rates and their ratios."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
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
# Each ratio's label, our contender, and the peer.
COMPARISONS = (
    ("16-bit / llama.cpp f16", ENGINE, LLAMA_F16),
    ("int8 / llama.cpp q8_0", ENGINE_INT8, LLAMA_Q8),
    ("16-bit / OpenVINO f16", ENGINE, OPENVINO),
    ("through DJL / its stock handler", ENGINE_ON_DJL, STOCK_HANDLER),
    ("through DJL / in process", ENGINE_ON_DJL, ENGINE_IN_PROCESS),
)


def table(models: Sequence[Results]) -> str:
    """Return the tables of rates and ratios, followed by notes on each run."""
    columns = _columns(models)
    lines = _header("Tokens per second", models)
    for name in (ROOFLINE_INT8, ROOFLINE, *ENGINE_ROWS, *PEER_ROWS):
        lines.append(_row(name, [_format_rate(results.rate(workload, name)) for results, workload in columns]))
    lines += ["", *_header("Ratio", models)]
    for label, contender, peer in COMPARISONS:
        ratios = [results.ratio(workload, contender, peer) for results, workload in columns]
        lines.append(_row(label, map(_format_ratio, ratios)))
    lines.append("")
    for results in models:
        lines += _notes(results)
    return "\n".join(lines) + "\n"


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
