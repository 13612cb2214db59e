"""`djl-llm generate`: its arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from handlers.cli import generation_flags as flags
from handlers.cli.common import Model, Models, Options, TensorParallel, console
from handlers.cli.options import gather_properties
from handlers.cli.prompt_files import BatchFile, PromptRow, describe_columns, read_prompts
from handlers.cli.results_file import ResultsFile, open_results
from utilities.distributed.launcher import rank_to_join
from utilities.formats.batch_lines import status_of
from utilities.settings import Settings
from utilities.system.files import refuse_to_replace


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="One prompt.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Lines of text, JSON, a table or an OpenAI batch file.")
    ] = None,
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
    output: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write the JSON here. Repeat the command to resume.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Start OUT again, and do not resume it.")] = False,
    models: Models = None,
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
    if force and not output:
        raise typer.BadParameter("--force needs --output")
    if output and prompts:
        refuse_to_replace(output, [prompts])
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
    prompt_flags = {**parameters, "system": system, "raw": raw or None, "compare": compare or None, "column": column}
    given = {f"--{name.replace('_', '-')}": value for name, value in prompt_flags.items() if value is not None}
    if isinstance(rows, BatchFile):
        _check_batch_file(rows, [*given, "--adapter"] if adapter else list(given))
    elif models:
        raise typer.BadParameter("--model needs a batch file, whose lines can name a model")
    elif description := describe_columns(rows):
        console.print(description)
    if random_init:
        options = [*(options or ()), "load_format=dummy"]
        parameters["ignore_eos_token"] = True  # an EOS would come by chance, and cut the measurement short
    adapter_pairs = [f"{flags.ADAPTER_NAME}={adapter}"] if adapter else []
    properties = gather_properties(model, options, adapter_pairs, tensor_parallel, models)
    adapters = [flags.ADAPTER_NAME if adapter else ""]  # "" is the base model
    if compare:
        adapters.insert(0, "")

    with _open_output(output, force, rows, given, properties) as file:
        # These import torch, which is slow.
        from handlers.cli.batch_run import run_batch_lines
        from handlers.cli.generation_run import GenerationRun

        if isinstance(rows, BatchFile):
            failures = run_batch_lines(properties, rows.lines, file)
        else:
            failures = GenerationRun(properties, parameters, system, raw).run(rows, adapters, as_json, file)
    raise typer.Exit(1 if failures else 0)


def _check_batch_file(batch: BatchFile, given_flags: Sequence[str]) -> None:
    """Refuse the flags that a batch line has no use for, and warn of ids that do not tell the results apart."""
    if given_flags:
        raise typer.BadParameter(f"{given_flags[0]} has no effect on a batch file. Each line's body is a whole request")
    counts = Counter(line.custom_id for line in batch.lines if line.custom_id is not None)
    if repeated := [custom_id for custom_id, count in counts.items() if count > 1]:
        console.print(f"Several lines have the custom_id {repeated[0]!r:.80}. The results are in the file's order.")


@contextmanager
def _open_output(
    output: Path | None,
    force: bool,
    rows: list[PromptRow] | BatchFile,
    given_flags: Mapping[str, Any],
    properties: Mapping[str, str],
) -> Iterator[ResultsFile | None]:
    """Yield the file to write, with what it keeps of an earlier run. If that is every result, end the command."""
    launched = rank_to_join(Settings.from_properties(properties))
    if output is None or (launched and launched.rank > 0):  # only rank 0 has results
        yield None
        return

    from handlers.cli.generation_job import describe_job  # imports torch

    contents: list[Any]
    if isinstance(rows, BatchFile):
        contents = [(line.custom_id, line.url, line.body) for line in rows.lines]
        identities, has_failed = [{"custom_id": line.custom_id} for line in rows.lines], _batch_line_has_failed
    else:
        contents = [row.columns for row in rows]
        identities, has_failed = [row.own_fields for row in rows], _prompt_has_failed
    with open_results(output, describe_job(contents, given_flags, properties)) as file:
        if not force:
            file.resume(identities, has_failed)
        if file.kept_results:
            failed = f", of which {file.kept_failures} failed" if file.kept_failures else ""
            console.print(f"{output} already has {file.kept_results} of the {len(identities)} results{failed}.")
        if file.kept_results == len(identities) and not launched:  # other ranks would wait for this one to load
            raise typer.Exit(1 if file.kept_failures else 0)
        yield file


def _batch_line_has_failed(result: dict[str, Any]) -> bool:
    return status_of(result) != 200


def _prompt_has_failed(result: dict[str, Any]) -> bool:
    return "error" in result or "base_error" in result
