"""`djl-llm generate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from handlers.cli.common import Model, Options, TensorParallel
from handlers.cli.options import gather_properties
from handlers.cli.prompts_file import read_prompts
from utilities.errors import LoadError, RequestError
from utilities.formats.parameters import Parameters

ADAPTER_NAME = "adapter"
SAMPLING = "Sampling (greedy unless one is given)"

Integer = Annotated[int | None, typer.Option(rich_help_panel=SAMPLING, show_default=False)]
Number = Annotated[float | None, typer.Option(rich_help_panel=SAMPLING, show_default=False)]


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="One prompt.")] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Text, one per line, or JSON Lines.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message before each prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="Default: 256, or what fits.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string. Repeatable.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(show_default=False)] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    temperature: Number = None,
    top_k: Integer = None,
    top_p: Number = None,
    min_p: Number = None,
    adapter: Annotated[Path | None, typer.Option(metavar="PATH", help="A LoRA adapter to use.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Show the base model beside the adapter.")] = False,
    random_init: Annotated[bool, typer.Option("--random-init", help="Random weights, to size a machine.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per prompt.")] = False,
    tensor_parallel: TensorParallel = None,
    options: Options = None,
) -> None:
    """Generate from MODEL in this process."""
    if (prompt is None) == (prompts is None):
        raise typer.BadParameter("give either --prompt or --prompts")
    if compare and not adapter:
        raise typer.BadParameter("--compare needs --adapter")
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw skips")
    parameters = {"max_new_tokens": max_new_tokens, "stop": stop, "repetition_penalty": repetition_penalty}
    parameters |= {"seed": seed, "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    try:
        Parameters.parse(parameters)  # before the model loads
    except RequestError as error:
        raise LoadError(str(error)) from None
    items = read_prompts(prompts) if prompts else [{"prompt": prompt}]
    if random_init:  # an EOS would come by chance, and cut the measurement short
        options, parameters["ignore_eos_token"] = [*(options or ()), "load_format=dummy"], True
    properties = gather_properties(model, options, [f"{ADAPTER_NAME}={adapter}"] if adapter else [], tensor_parallel)

    from handlers.cli.generating import Run  # brings torch

    adapters = ["", ADAPTER_NAME] if compare else [ADAPTER_NAME if adapter else ""]
    failures = Run(properties, parameters, system, raw).over(items, adapters, as_json)
    raise typer.Exit(1 if failures else 0)
