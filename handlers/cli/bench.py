"""Define `djl-llm bench`, which measures a model against transformers, or a running endpoint."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from handlers.bench.comparison import ENGINE, PEER, Comparison, compare
from handlers.bench.endpoint import connect
from handlers.bench.serving import ConcurrencyReport, Latency, distinct_prompts, measure
from handlers.bench.workloads import NO_SHORTCUTS
from handlers.cli.common import AsJson, Options, configure_logging, console
from handlers.cli.options import gather_properties
from utilities.system.api_key import KEY_VARIABLE, split_keys

MAX_CONCURRENCY = 4096  # each request in flight takes a thread
MIN_REQUESTS = 8
REQUESTS_PER_CLIENT = 4


def _url_option(help_text: str, **details: Any) -> Any:
    """Declare a flag that applies only to a running endpoint."""
    return typer.Option(help=help_text, rich_help_panel="A running endpoint", **details)


def bench(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A Hub id or a checkpoint's folder. With --url, the body's model."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many times to run each workload.")] = 3,
    as_json: AsJson = False,
    options: Options = None,
    url: Annotated[str | None, _url_option("An OpenAI, LMI or TGI route, or just its host.")] = None,
    concurrency: Annotated[
        str, _url_option("Requests in flight. Each is measured in turn.", metavar="N,...")
    ] = "1,4,16",
    requests: Annotated[
        int | None,
        _url_option("At each concurrency.", min=1, show_default=f"{REQUESTS_PER_CLIENT} each, {MIN_REQUESTS} at least"),
    ] = None,
    prompt_tokens: Annotated[int, _url_option("The rough length of a prompt.", min=1)] = 128,
    new_tokens: Annotated[int, _url_option("The length of a reply.", min=1)] = 64,
    api_key: Annotated[str | None, _url_option("A bearer token, or the first of several.", envvar=KEY_VARIABLE)] = None,
) -> None:
    """Measure MODEL on three workloads, interleaved with transformers' generate. Or load the endpoint at --url."""
    if url is not None:
        _refuse_flags(context, ["rounds", "options"], "does not apply to --url")
        requests_by_concurrency = _requests_by_concurrency(concurrency, requests)
        first_key = next(iter(split_keys(api_key or "")), None)
        _bench_endpoint(url, model, first_key, requests_by_concurrency, prompt_tokens, new_tokens, as_json)
    elif model is not None:
        _refuse_flags(context, ["concurrency", "requests", "prompt_tokens", "new_tokens", "api_key"], "needs --url")
        _bench_model(model, options, rounds, as_json)
    else:
        raise typer.BadParameter("give a MODEL to load, or the --url of a running one")


def _refuse_flags(context: typer.Context, names: Sequence[str], reason: str) -> None:
    """Raise a usage error if any of these parameters was given on the command line."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and source and source.name == "COMMANDLINE":
            raise typer.BadParameter(reason, param_hint=parameter.opts[0])


def _requests_by_concurrency(concurrency: str, requests: int | None) -> dict[int, int]:
    """Parse --concurrency, and return the number of requests to send at each of its levels."""
    levels = [int(word) if word.strip().isdecimal() else 0 for word in concurrency.split(",")]
    if not all(1 <= level <= MAX_CONCURRENCY for level in levels):
        expected = f"expected numbers from 1 to {MAX_CONCURRENCY}, such as 1,4,16, got {concurrency!r}"
        raise typer.BadParameter(expected, param_hint="--concurrency")
    if requests and requests < max(levels):
        raise typer.BadParameter(f"{requests} cannot keep {max(levels)} in flight", param_hint="--requests")
    return {level: requests or max(REQUESTS_PER_CLIENT * level, MIN_REQUESTS) for level in levels}


def _bench_endpoint(
    url: str,
    model: str | None,
    api_key: str | None,
    requests_by_concurrency: dict[int, int],
    prompt_tokens: int,
    new_tokens: int,
    as_json: bool,
) -> None:
    """Measure the endpoint at each concurrency. Exit with 1 if every request of some level failed."""
    prompts = distinct_prompts(prompt_tokens)
    endpoint = connect(url, model, api_key, next(prompts), new_tokens)
    levels = []
    for concurrency, requests in requests_by_concurrency.items():
        console.print(f"Sending {requests} requests, {concurrency} at a time ...")
        level = measure(endpoint, list(islice(prompts, requests)), new_tokens, concurrency)
        levels.append(level)
        for error, count in level.errors.items():
            console.print(f"{count} failed: {error}", style="yellow")
    if as_json:
        arguments = {"url": endpoint.url, "model": model, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
        print(json.dumps({**arguments, "levels": [asdict(level) for level in levels]}, indent=2))
    else:
        _print_levels(f"{endpoint.url}: about {prompt_tokens} tokens in, {new_tokens} out", levels)
    if any(level.failed == level.requests for level in levels):
        raise typer.Exit(1)


def _print_levels(title: str, levels: Iterable[ConcurrencyReport]) -> None:
    def format_latency(latency: Latency | None) -> str:
        return f"{latency.median:.1f} / {latency.p99:.1f}" if latency else "-"

    latencies = ("first token, ms\nmedian / p99", "inter-token, ms\nmedian / p99")
    table = Table("concurrency", "output\ntokens/s", *latencies, "failed", title=title)
    for level in levels:
        table.add_row(
            str(level.concurrency),
            f"{level.output_tokens_per_second:.1f}",
            format_latency(level.time_to_first_token_ms),
            format_latency(level.inter_token_latency_ms),
            f"{level.failed} of {level.requests}",
        )
    Console(markup=False, highlight=False).print(table)


def _bench_model(model: str, options: Sequence[str] | None, rounds: int, as_json: bool) -> None:
    """Compare our engine with transformers on the model, and print the report."""
    # These defaults override a stored serving.properties, and the user's own -o overrides them.
    defaults = [f"{key}={value}" for key, value in NO_SHORTCUTS.items()]
    properties = gather_properties(model, [*defaults, *(options or ())])
    report = compare(properties, rounds, console.print, configure_logging)
    if as_json:
        print(json.dumps({"model": model, **asdict(report)}, indent=2))
    else:
        _print_comparison(model, report)


def _print_comparison(model: str, report: Comparison) -> None:
    speed = Table("workload", ENGINE, PEER, "ratio", title=f"Tokens per second, median of {report.rounds}")
    for name, result in report.workloads.items():
        rates = [_format_optional(result.tokens_per_second.get(contender), "{:.1f}") for contender in (ENGINE, PEER)]
        speed.add_row(name, *rates, _format_optional(result.ratio, "{:.2f}x"))
    memory = Table("", "imports", "peak, loading", "loading / weights", "peak, overall", title="Memory, MB")
    output = Console(markup=False, highlight=False)
    output.print(model)
    for name, contender in report.contenders.items():
        output.print(f"{name}: {contender.description}")
        memory.add_row(
            name,
            f"{contender.imports_bytes / 1e6:.0f}",
            f"{contender.loading_peak_bytes / 1e6:.0f}",
            f"{contender.loading_over_weights:.2f}x",
            f"{contender.peak_bytes / 1e6:.0f}",
        )
    output.print(speed, memory)


def _format_optional(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)
