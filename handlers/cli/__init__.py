"""Define the `djl-llm` command, with one module for each subcommand.

The subcommands import torch only once they run, so that `--help` and the DJL launcher start quickly.
"""

from __future__ import annotations

import gc
import signal
import sys
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from handlers.cli import bench, chat, doctor, generate, merge, package, serve
from handlers.cli.common import configure_logging, console
from handlers.cli.map import map_texts
from handlers.hosts.garbage import YOUNG_OBJECTS
from utilities.errors import LoadError, one_line
from utilities.system.machine import check_ulimits, is_out_of_memory

EXIT_TIMEOUT_SECONDS = 20

app = typer.Typer(
    help="Serve, package and measure LLMs on DJL Serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(merge.merge)
app.command()(package.package)
app.command("map")(map_texts)
app.command()(bench.bench)
app.command()(doctor.doctor)


def _print_version(is_requested: bool) -> None:
    if not is_requested:
        return
    try:
        print(f"djl-llm {metadata.version('djl-llm-handlers')}")
    except metadata.PackageNotFoundError:
        raise LoadError("This copy of djl-llm-handlers was not installed with pip, so it has no version") from None
    raise typer.Exit


@app.callback()
def _top_level_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    check_ulimits()


def main() -> None:
    """Run the command, and print a `LoadError` or a lack of memory as one line with no traceback."""
    gc.set_threshold(YOUNG_OBJECTS)  # the default spends a fifth of the imports' time on finding no garbage
    configure_logging()
    # Exiting by an exception lets half-written outputs be removed.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(prog_name="djl-llm")
    except LoadError as error:
        _exit_with(str(error))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _exit_with(f"Out of memory ({one_line(error) or type(error).__name__}). Allow more, or set option.quantize")


def _exit_with(message: str) -> NoReturn:
    console.print(f"Error: {message}", style="red")
    signal.alarm(EXIT_TIMEOUT_SECONDS)  # a GPU that still waits for a dead rank must not keep us alive
    sys.exit(1)
