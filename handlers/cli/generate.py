"""`djl-llm generate`: its arguments, and its files of prompts."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from handlers.cli import generation_flags as flags
from handlers.cli.common import Model, Options, TensorParallel
from handlers.cli.options import gather_properties
from utilities.errors import LoadError
from utilities.files import JSON_SUFFIXES, parse_json_line, read_text

PROMPT_KEYS = ("messages", "prompt", "inputs", "text_inputs", "text")  # the first that a line has is its prompt
SETTING_KEYS = ("parameters", "adapters", "adapter_id")
ERROR_KEYS = ("error", "base_error")


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="One prompt.")] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Text, one per line, or JSON Lines.")] = None,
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
    records = read_prompts(prompts) if prompts else [{"prompt": prompt}]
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


def read_prompts(file: Path) -> list[dict[str, Any]]:
    """Return a record for each line of a text or JSON Lines file.

    Each has `prompt` or `messages`, and whatever other keys its line had.
    """
    lines = [(number, line) for number, line in enumerate(read_text(file).split("\n"), start=1) if line.strip()]
    if not lines:
        raise LoadError(f"{file} holds no prompts")
    suffix = file.suffix.lower()
    _, first_line = lines[0]
    looks_like_json = suffix != ".txt" and first_line.lstrip().startswith("{")
    if suffix in JSON_SUFFIXES or looks_like_json:
        return [_parse_record(line, f"{file}, line {number}") for number, line in lines]
    return [{"prompt": line} for _, line in lines]


def _parse_record(line: str, location: str) -> dict[str, Any]:
    """Parse one line of a JSON Lines file. An error begins with `location`."""
    record = parse_json_line(line, location)
    if isinstance(record, str):
        return {"prompt": record}
    prompt_key = _find_prompt_key(record)
    if prompt_key is None:
        raise LoadError(
            f"{location}: should be a string, or an object with a list of messages or a string as its prompt"
        )
    for key in SETTING_KEYS:
        if record.get(key):
            raise LoadError(f"{location}: {key} would have no effect. The flags apply to every prompt")
    # The file may be an earlier run's output, whose errors must not pass for this run's.
    record = {key: value for key, value in record.items() if key not in ERROR_KEYS}
    if prompt_key != "messages":
        record.pop("messages", None)
        record["prompt"] = record[prompt_key]
    return record


def _find_prompt_key(record: Any) -> str | None:
    """Return the key that holds a record's prompt, or None if there is none or its value has the wrong type."""
    if not isinstance(record, dict):
        return None
    for key in PROMPT_KEYS:
        if record.get(key) is not None:
            expected_type = list if key == "messages" else str
            return key if isinstance(record[key], expected_type) else None
    return None
