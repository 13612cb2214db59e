"""`djl-llm generate`: its arguments."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from handlers.cli import generation_flags as flags
from handlers.cli.common import Model, Options, TensorParallel, console
from handlers.cli.options import gather_properties
from handlers.cli.prompt_files import PromptRow, describe_columns, read_prompts


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="One prompt.")] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Lines of text, JSON or a table.")] = None,
    column: Annotated[str | None, typer.Option(help="The column or key of FILE that holds the prompt.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message before each prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    max_new_tokens: flags.MaxNewTokens = None,
    stop: flags.Stop = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    seed: flags.Seed = None,
    temperature: flags.SamplingNumber = None,
    top_k: flags.SamplingInteger = None,
    top_p: flags.SamplingNumber = None,
    min_p: flags.SamplingNumber = None,
    adapter: flags.Adapter = None,
    compare: Annotated[bool, typer.Option("--compare", help="Show the base model beside the adapter.")] = False,
    random_init: Annotated[bool, typer.Option("--random-init", help="Random weights, to size a machine.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per prompt.")] = False,
    tensor_parallel: TensorParallel = None,
    options: Options = None,
) -> None:
    """Generate from MODEL in this process."""
    if (prompt is None) == (prompts is None):
        raise typer.BadParameter("give either --prompt or --prompts")
    if column and prompts is None:
        raise typer.BadParameter("--column needs --prompts")
    if compare and not adapter:
        raise typer.BadParameter("--compare needs --adapter")
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw skips")
    parameters = flags.checked_parameters(
        max_new_tokens=max_new_tokens,
        stop=stop,
        repetition_penalty=repetition_penalty,
        seed=seed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    )
    open_flags = [name for name, value in parameters.items() if value is None]
    if system is None and not raw:
        open_flags.append("system")
    rows = read_prompts(prompts, column, open_flags) if prompts else [PromptRow({"prompt": prompt})]
    if description := describe_columns(rows):
        console.print(description)
    if random_init:
        options = [*(options or ()), "load_format=dummy"]
        parameters["ignore_eos_token"] = True  # an EOS would come by chance, and cut the measurement short
    adapter_pairs = [f"{flags.ADAPTER_NAME}={adapter}"] if adapter else []
    properties = gather_properties(model, options, adapter_pairs, tensor_parallel)

    from handlers.cli.generation_run import GenerationRun  # imports torch, which is slow

    adapters = [flags.ADAPTER_NAME if adapter else ""]  # "" is the base model
    if compare:
        adapters.insert(0, "")
    failures = GenerationRun(properties, parameters, system, raw).run(rows, adapters, as_json)
    raise typer.Exit(1 if failures else 0)
