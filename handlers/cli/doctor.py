"""Define `djl-llm doctor`, which prints the report of `diagnosis`."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from handlers.cli.common import AsJson, Models, Options
from handlers.cli.options import options_for_model, user_options

OptionalModel = Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A Hub id or a checkpoint's folder.")]


def doctor(
    model: OptionalModel = None, models: Models = None, as_json: AsJson = False, options: Options = None
) -> None:
    """Show the hardware, the back end that would be picked and why, and whether MODEL fits."""
    if models and not model:
        raise typer.BadParameter("adds to MODEL, which is missing", param_hint="--model")
    from handlers.cli.diagnosis import diagnose  # imports torch

    report = diagnose(options_for_model(model, options, models) if model else user_options(options))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    raise typer.Exit(1 if report["problems"] else 0)


def _print_report(report: dict[str, Any]) -> None:
    """Print each section as a table, and then the problems."""
    output = Console(markup=False, highlight=False)
    for section, facts in report.items():
        if isinstance(facts, dict):
            table = Table(Column(min_width=20), Column(overflow="fold"), box=None, show_header=False)
            for name, value in facts.items():
                table.add_row(name.removesuffix("_bytes").replace("_", " "), _format_value(name, value))
            output.print(section.replace("_", " "), style="bold")
            output.print(table)
    for problem in report["problems"]:
        output.print(f"Problem: {problem}", style="red", soft_wrap=True)


def _format_value(name: str, value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {reason}" for key, reason in value.items()]
    if isinstance(value, list):
        return "\n".join(value) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name.endswith("_bytes"):
        return "unknown" if value is None else f"{value / 1e9:.2f} GB"
    return "none" if value is None else str(value)
