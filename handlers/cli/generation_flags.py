"""Define the flags that `djl-llm generate` and `djl-llm chat` share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from utilities.errors import LoadError, RequestError
from utilities.formats.parameters import Parameters

ADAPTER_NAME = "--adapter"  # what that flag's adapter is registered as. A model may itself be called "adapter".
SAMPLING_PANEL = "Sampling (greedy unless one is given)"

Adapter = Annotated[Path | None, typer.Option(metavar="PATH", help="A LoRA adapter to use.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="Default: 256, or what fits.")]
Stop = Annotated[list[str] | None, typer.Option(help="A stop string. Repeatable.")]
RepetitionPenalty = Annotated[float | None, typer.Option(show_default=False)]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
SamplingInteger = Annotated[int | None, typer.Option(rich_help_panel=SAMPLING_PANEL, show_default=False)]
SamplingNumber = Annotated[float | None, typer.Option(rich_help_panel=SAMPLING_PANEL, show_default=False)]


def checked_parameters(**parameters: Any) -> dict[str, Any]:
    """Return the flags as a request's parameters. A bad one is refused here, so that it need not wait for the load."""
    try:
        Parameters.parse(parameters)
    except RequestError as error:
        raise LoadError(str(error)) from None
    return parameters
