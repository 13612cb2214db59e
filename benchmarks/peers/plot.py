"""Draw the measured rates as bar charts.

This runs in the peers' environment, which has matplotlib, with the arguments OUT.svg RESULTS.json ...
"""

from __future__ import annotations

import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.report import ENGINE_ROWS, PEER_ROWS, WORKLOADS
from benchmarks.peers.results import ENGINE_INT8, ROOFLINE, ROOFLINE_INT8, Results

ROWS = (*ENGINE_ROWS, *PEER_ROWS)
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "peers",  # a fixed salt makes the same figures give the same file
}


def draw(axes: Axes, results: Results, workload: str) -> None:
    """Draw one bar for each contender on this workload, and mark the roofline on our own bars."""
    rates = [results.rate(workload, name) or 0 for name in ROWS]
    bars = axes.barh(ROWS, rates, color=["#1f6feb" if name in ENGINE_ROWS else "#afb8c1" for name in ROWS])
    labels = [f"{rate:.0f}" if rate else "no result" for rate in rates]
    axes.bar_label(bars, labels, padding=3, bbox={"color": "white", "pad": 0})
    for row, name in enumerate(ENGINE_ROWS):
        if roofline := results.rate(workload, ROOFLINE_INT8 if name == ENGINE_INT8 else ROOFLINE):
            axes.vlines(roofline, row - 0.5, row + 0.5, color="#cf222e", linewidth=1)
    axes.set(title=f"{results.name}: {workload}", xticks=[], ylim=(len(ROWS) - 0.5, -0.5))
    axes.margins(x=0.12)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(plot: str, *files: str) -> None:
    models = [Results.load(Path(file)) for file in files]
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(12, 0.4 + 2.5 * len(models)), layout="constrained")
        figure.suptitle("Tokens per second. The red line is the roofline.")
        grid = figure.subplots(len(models), len(WORKLOADS), sharey=True, squeeze=False)
        for results, row in zip(models, grid, strict=True):
            for workload, axes in zip(WORKLOADS, row, strict=True):
                draw(axes, results, workload)
        figure.savefig(plot, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
