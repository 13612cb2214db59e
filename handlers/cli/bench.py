"""`djl-llm bench`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from handlers.bench.comparison import OURS, PEER, Report, compare
from handlers.cli.common import AsJson, Model, Options, configure_logging, console
from handlers.cli.options import gather_properties


def bench(
    model: Model,
    rounds: Annotated[int, typer.Option(min=1, help="How many times to run each workload.")] = 3,
    as_json: AsJson = False,
    options: Options = None,
) -> None:
    """Measure MODEL on three workloads, interleaved with transformers' generate."""
    report = compare(gather_properties(model, options), rounds, console.print, configure_logging)
    if as_json:
        print(json.dumps({"model": model, **asdict(report)}, indent=2))
    else:
        _print_tables(model, report)


def _print_tables(model: str, report: Report) -> None:
    speed = Table("workload", OURS, PEER, "ratio", title=f"Tokens per second, median of {report.rounds}")
    for name, result in report.workloads.items():
        rates = [_figure(result.tokens_per_second.get(contender), "{:.1f}") for contender in (OURS, PEER)]
        speed.add_row(name, *rates, _figure(result.ratio, "{:.2f}x"))
    memory = Table("", "imports", "peak, loading", "loading / weights", "peak, overall", title="Memory, MB")
    output = Console(markup=False, highlight=False)
    output.print(model)
    for name, contender in report.contenders.items():
        output.print(f"{name}: {contender.description}")
        memory.add_row(
            name,
            f"{contender.imports_bytes / 1e6:.0f}",
            f"{contender.loading_peak_bytes / 1e6:.0f}",
            f"{contender.loading_over_weights:.2f}x",
            f"{contender.peak_bytes / 1e6:.0f}",
        )
    output.print(speed, memory)


def _figure(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)
