"""Define the arguments, the console and the logging that the subcommands share."""

from __future__ import annotations

import logging
from typing import Annotated

import typer
from rich.console import Console

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a checkpoint's folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
TensorParallel = Annotated[int | None, typer.Option("--tensor-parallel", min=1, help="Split the model over N ranks.")]
Force = Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")]
Adapters = Annotated[
    list[str] | None, typer.Option("--adapter", metavar="NAME=PATH", help="A LoRA adapter. Repeatable.")
]
Models = Annotated[
    list[str] | None, typer.Option("--model", metavar="NAME=ID", help="A further model, beside MODEL. Repeatable.")
]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="An option, such as dtype=bf16. Repeatable."),
]

REQUEST_LOGGER = "utilities.monitoring"

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def configure_logging() -> None:
    """Log our own packages from INFO, and other libraries from WARNING."""
    logging.basicConfig(format="%(levelname)s %(message)s")
    for package in ("handlers", "utilities"):
        logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger(REQUEST_LOGGER).setLevel(logging.WARNING)  # only `serve` logs a line for each request
