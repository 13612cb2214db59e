"""`djl-llm generate`: its arguments, and its files of prompts."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from handlers.cli.common import Model, Options, TensorParallel
from handlers.cli.options import gather_properties
from utilities.errors import LoadError, RequestError
from utilities.files import JSON_SUFFIXES, parse_json_line, read_text
from utilities.formats.parameters import Parameters

ADAPTER_NAME = "adapter"
SAMPLING = "Sampling (greedy unless one is given)"

Integer = Annotated[int | None, typer.Option(rich_help_panel=SAMPLING, show_default=False)]
Number = Annotated[float | None, typer.Option(rich_help_panel=SAMPLING, show_default=False)]


SETTING_KEYS = ("parameters", "adapters", "adapter_id")
PROMPT_KEYS = ("messages", "prompt", "inputs", "text_inputs", "text")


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

    from handlers.cli.generation_run import Run  # brings torch

    adapters = ["", ADAPTER_NAME] if compare else [ADAPTER_NAME if adapter else ""]
    failures = Run(properties, parameters, system, raw).over(items, adapters, as_json)
    raise typer.Exit(1 if failures else 0)


def read_prompts(file: Path) -> list[dict[str, Any]]:
    """Each has `prompt` or `messages`, and whatever other keys its line had."""
    lines = [(number, line) for number, line in enumerate(read_text(file).split("\n"), start=1) if line.strip()]
    if not lines:
        raise LoadError(f"{file} holds no prompts")
    suffix = file.suffix.lower()
    if suffix in JSON_SUFFIXES or (suffix != ".txt" and lines[0][1].lstrip().startswith("{")):
        return [_record(line, f"{file}, line {number}") for number, line in lines]
    return [{"prompt": line} for _, line in lines]


def _record(line: str, where: str) -> dict[str, Any]:
    record = parse_json_line(line, where)
    if isinstance(record, str):
        return {"prompt": record}
    key = next((key for key in PROMPT_KEYS if isinstance(record, dict) and record.get(key) is not None), None)
    if key is None or not isinstance(record[key], list if key == "messages" else str):
        raise LoadError(f"{where}: should be a string, or an object with a list of messages or a string as its prompt")
    if settings := [key for key in SETTING_KEYS if record.get(key)]:
        raise LoadError(f"{where}: {settings[0]} would have no effect. The flags apply to every prompt")
    record = {name: value for name, value in record.items() if name not in ("error", "base_error")}  # an earlier run's
    if key == "messages":
        return record
    return {name: value for name, value in record.items() if name != "messages"} | {"prompt": record[key]}
