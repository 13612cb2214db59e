"""The `djl-llm` command: one file per subcommand."""

from __future__ import annotations

import signal
import sys

import typer

from handlers.cli import bench, doctor, generate, merge, package, serve
from handlers.cli.common import configure_logging, console
from handlers.cli.map import map_texts
from utilities.errors import LoadError

EXIT_SECONDS = 20

app = typer.Typer(
    help="Serve, package and measure LLMs on DJL Serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(generate.generate)
app.command()(merge.merge)
app.command()(package.package)
app.command("map")(map_texts)
app.command()(bench.bench)
app.command()(doctor.doctor)


def main() -> None:
    configure_logging()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that drafts are removed
    try:
        app(prog_name="djl-llm")
    except LoadError as error:
        console.print(f"Error: {error}", style="red")
        signal.alarm(EXIT_SECONDS)  # a GPU that still waits for a dead rank must not keep us alive
        sys.exit(1)
