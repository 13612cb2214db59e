"""Run the comparison with other servers. From the repository's root: python -m benchmarks.peers --help"""

from __future__ import annotations

import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.peers import installation, report
from benchmarks.peers.measurement import measure
from benchmarks.peers.results import Results
from handlers.bench.workloads import STANDARD_SIZES, WorkloadSizes
from utilities.system.machine import default_threads

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
TINY_SIZES = WorkloadSizes(requests=4, in_flight=4, divisor=8)


def main(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", show_default=", ".join(MODELS))] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of the concurrent workload, which is the slowest.")] = 3,
    short_rounds: Annotated[int, typer.Option(min=1, help="Rounds of the single and prefill workloads.")] = 5,
    redraw: Annotated[
        bool, typer.Option("--redraw", help="Use each model's last figures, and measure nothing.")
    ] = False,
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Only check the benchmark itself, and leave the checkout alone.")
    ] = False,
) -> None:
    """Measure MODELs on our engine and its peers in turn, print Markdown tables, and draw their plot."""
    if tiny:
        sizes = TINY_SIZES
        folder = installation.HOME / "tiny-results"
        plot = folder / "performance.svg"
    else:
        sizes = STANDARD_SIZES
        folder = installation.HOME / "results"
        plot = Path(__file__).with_name("performance.svg")
    files = {model: folder / f"{Path(model).name}.json" for model in models or MODELS}
    for model, file in files.items():
        if not redraw:
            rounds_by_workload = {"single": short_rounds, "concurrent": rounds, "prefill": short_rounds}
            measure(model, rounds_by_workload, sizes, default_threads(), file)
        elif not file.is_file():
            raise typer.BadParameter(f"{model} has not been measured yet", param_hint="--redraw")
    measured = [Results.load(file) for file in files.values()]
    table = report.table(measured)
    print(table)
    (folder / "table.md").write_text(table)
    installation.run(installation.python(), "-m", "benchmarks.peers.plot", plot, *files.values())
    print(f"The plot is {plot}. The table and the raw figures are in {folder}.", file=sys.stderr)
    if any(results.failures for results in measured):
        raise typer.Exit(1)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Exit cleanly, to stop the servers.
    typer.run(main)
