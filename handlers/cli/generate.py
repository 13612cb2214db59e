"""`djl-llm generate`: its arguments, and its files of prompts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from handlers.cli import generation_flags as flags
from handlers.cli.common import Model, Options, TensorParallel
from handlers.cli.options import gather_properties
from utilities.data_files import Row, read_rows
from utilities.errors import LoadError

PROMPT_KEYS = ("messages", "prompt", "inputs", "text_inputs", "text")  # the first that a row has is its prompt
SETTING_KEYS = ("parameters", "adapters", "adapter_id")
ERROR_KEYS = ("error", "base_error")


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
    records = read_prompts(prompts, column) if prompts else [{"prompt": prompt}]
    if random_init:
        options = [*(options or ()), "load_format=dummy"]
        parameters["ignore_eos_token"] = True  # an EOS would come by chance, and cut the measurement short
    adapter_pairs = [f"{flags.ADAPTER_NAME}={adapter}"] if adapter else []
    properties = gather_properties(model, options, adapter_pairs, tensor_parallel)

    from handlers.cli.generation_run import GenerationRun  # imports torch, which is slow

    adapters = [flags.ADAPTER_NAME if adapter else ""]  # "" is the base model
    if compare:
        adapters.insert(0, "")
    failures = GenerationRun(properties, parameters, system, raw).run(records, adapters, as_json)
    raise typer.Exit(1 if failures else 0)


def read_prompts(file: Path, column: str | None = None) -> list[dict[str, Any]]:
    """Return a record for each row of a file, with its own keys, and with `prompt`, `messages` or else `error`.

    If no row has a prompt, the first error is raised, so that the model is not loaded for nothing.
    """
    prompt_keys = [column] if column else PROMPT_KEYS
    records = [
        _to_record(row, prompt_keys) for row in read_rows(file, prompt_keys, other_columns=True, detect_json=True)
    ]
    if not records:
        raise LoadError(f"{file} holds no prompts")
    if all("error" in record for record in records):
        raise LoadError(f"{file}, {records[0]['error']}")
    return records


def _to_record(row: Row, prompt_keys: Sequence[str]) -> dict[str, Any]:
    if isinstance(row.value, str):
        return {"prompt": row.value}
    # The file may be an earlier run's output, whose errors must not pass for this run's.
    fields = row.value if isinstance(row.value, dict) else {}
    record = {key: value for key, value in fields.items() if key not in ERROR_KEYS}
    prompt_key = next((key for key in prompt_keys if record.get(key) is not None), "")
    prompt = record.get(prompt_key)
    problem = row.problem
    if not isinstance(prompt, list if prompt_key == "messages" else str):
        problem = problem or f"should be a string, or have a prompt under one of {', '.join(prompt_keys)}"
    elif settings := [key for key in SETTING_KEYS if record.get(key)]:
        problem = f"{settings[0]} would have no effect. The flags apply to every prompt"
    if problem:
        return record | {"error": f"{row.location}: {problem}"}
    if prompt_key != "messages":
        record.pop("messages", None)
        record["prompt"] = prompt
    return record
