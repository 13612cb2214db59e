"""Run the prompts of `djl-llm generate`, and print their results in order.

This is apart from generate.py because it imports torch, which `--help` and a mistyped flag should not wait for.
"""

from __future__ import annotations

import json
import re
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from handlers.cli.common import console
from handlers.cli.generation_output import Outcome, print_summary, write_outcomes, writing_output
from handlers.cli.prompt_files import PromptRow
from handlers.cli.results_file import ResultsFile
from handlers.hosts import llm
from utilities.errors import LoadError, RequestError, as_request_error
from utilities.formats.openai import render_finish_reason
from utilities.formats.outputs import Delta, SequenceOutput
from utilities.formats.request import ParsedRequest

Result: TypeAlias = SequenceOutput | RequestError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
PROMPT_STYLE = "bold"
REPLY_STYLE = "cyan"
MAX_BATCHES_AHEAD = 16  # how many may finish while an earlier prompt holds up the output


class GenerationRun:
    """A loaded model, and the flags that apply to every prompt."""

    def __init__(
        self, properties: Mapping[str, str], parameters: Mapping[str, Any], system: str | None, raw: bool
    ) -> None:
        self._service = llm.load(properties)
        llm.warn_if_formatters_are_skipped(self._service)
        self._parameters = parameters
        self._system = system
        self._skips_template = raw or self._service.model_info.chat_template.is_family_default
        if self._skips_template and not raw and system is None:
            console.print("The checkpoint has no chat template, so prompts are continued as they are.")
        self._stdout = Console(markup=False, highlight=False, emoji=False)

    def run(self, rows: Sequence[PromptRow], adapters: Sequence[str], as_json: bool, file: ResultsFile | None) -> int:
        """Generate from each prompt with each adapter, write the results, and return how many prompts failed.

        `adapters` holds one name, or two to compare. "" is the base model. The rows that `file` has kept are skipped.
        """
        if len(rows) == 1 and len(adapters) == 1 and not (as_json or file):
            started = time.perf_counter()
            with writing_output("The reply is cut short"):
                tokens = self._run_streamed(rows[0], adapters[0])
            print_summary(tokens, started)
            return 0
        outcomes = self._run_batched(rows[file.kept_results :] if file else rows, adapters, as_json)
        return write_outcomes(outcomes, len(rows), file, self._service.failure)

    def _run_streamed(self, row: PromptRow, adapter: str) -> int:
        """Print one reply as it comes, and return its number of tokens."""
        tokens = 0
        printer = ReplyPrinter(self._stdout)
        try:
            for update in self._service.stream_updates(self._parse(row, adapter, stream=True)):
                printer.print(update.delta)
                tokens += 1
        except RequestError as error:
            raise LoadError(str(error)) from None
        self._stdout.out()
        return tokens

    def _run_batched(
        self, rows: Sequence[PromptRow], adapters: Sequence[str], as_json: bool
    ) -> Generator[Outcome, None, None]:
        with closing(self._results_in_order(rows, adapters)) as in_order:
            for row, results in zip(rows, in_order, strict=True):
                status = max(result.status if isinstance(result, RequestError) else 200 for result in results)
                tokens = sum(result.token_count for result in results if isinstance(result, SequenceOutput))
                show = None if as_json else partial(self._print_text, row, results)
                yield Outcome(_json_line(row, results), status, tokens, show)

    def _results_in_order(
        self, rows: Sequence[PromptRow], adapters: Sequence[str]
    ) -> Generator[list[Result], None, None]:
        """Yield each prompt's results, one per adapter, while later prompts keep the engine's batch full."""
        batch_size = self._service.engine.capacity.sequences
        pool = ThreadPoolExecutor(2 * batch_size)
        pending: deque[list[Future[Result]]] = deque()
        try:
            for row in rows:
                pending.append([pool.submit(self._generate, row, adapter) for adapter in adapters])
                if len(pending) > MAX_BATCHES_AHEAD * batch_size:
                    yield [future.result() for future in pending.popleft()]
            while pending:
                yield [future.result() for future in pending.popleft()]
        finally:  # after Ctrl-C, no thread may be left waiting
            pool.shutdown(wait=False, cancel_futures=True)
            self._service.fail_all(RequestError("Interrupted"))

    def _generate(self, row: PromptRow, adapter: str) -> Result:
        if row.error:
            return RequestError(row.error)
        try:
            groups = self._service.wait_for_outputs(self._parse(row, adapter))
        except Exception as error:
            return as_request_error(error)
        return groups[0][0]

    def _parse(self, row: PromptRow, adapter: str, stream: bool = False) -> ParsedRequest:
        body = {**self._parameters, **row.flag_values, "adapters": adapter, "stream": stream}
        system = body.pop("system", self._system)
        system_messages = [] if system is None else [{"role": "system", "content": system}]
        if row.prompt_key == "messages":
            body["messages"] = system_messages + row.prompt
        elif self._skips_template and system is None:
            body["prompt"] = row.prompt
        else:
            body["messages"] = [*system_messages, {"role": "user", "content": row.prompt}]
        return llm.parse_in_process(self._service, body)

    def _print_text(self, row: PromptRow, results: Sequence[Result]) -> None:
        """Print a prompt, and below it the reply, or two replies side by side."""
        if not row.error:
            prompt = row.prompt
            text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str)
            self._stdout.print(Text(_escape_control_characters(text), PROMPT_STYLE), soft_wrap=True)
        replies = [_styled_reply(result) for result in results]
        if len(replies) == 1:
            self._stdout.print(replies[0], end="\n\n", soft_wrap=True)
        else:
            table = Table(*(Column(name, ratio=1, overflow="fold") for name in ("Base", "Adapter")), expand=True)
            table.add_row(*replies)
            self._stdout.print(table)


class ReplyPrinter:
    """Prints a reply as it streams. Its thought goes to stderr, so that a pipe gets only the answer."""

    def __init__(self, stdout: Console) -> None:
        self._stdout = stdout
        self._is_in_thought = False

    def print(self, delta: Delta) -> None:
        if delta.reasoning:
            console.out(_escape_control_characters(delta.reasoning), style="dim", end="", highlight=False)
            self._is_in_thought = True
        if self._is_in_thought and (delta.text or delta.finish_reason):
            console.out()
            self._is_in_thought = False
        self._stdout.out(_escape_control_characters(delta.text), style=REPLY_STYLE, end="")


def _json_line(row: PromptRow, results: Sequence[Result]) -> str:
    """Return a prompt's own keys with its result. In a comparison, the base model's keys are prefixed."""
    line = row.own_fields | _json_fields(results[-1])
    if len(results) > 1:
        line |= {f"base_{key}": value for key, value in _json_fields(results[0]).items()}
    return json.dumps(line, default=str)  # a Parquet cell may be a date


def _json_fields(result: Result) -> dict[str, Any]:
    if isinstance(result, RequestError):
        return {"generated_text": None, "error": str(result)}
    return {
        "generated_text": result.text,
        **({"reasoning_content": result.reasoning} if result.reasoning else {}),
        "finish_reason": render_finish_reason(result),
        "prompt_tokens": result.prompt_length,
        "generated_tokens": result.token_count,
    }


def _styled_reply(result: Result) -> Text:
    if isinstance(result, RequestError):
        return Text(_escape_control_characters(f"Error: {result}"), "red")
    thought = _escape_control_characters(f"{result.reasoning}\n") if result.reasoning else ""
    return Text.assemble((thought, "dim"), (_escape_control_characters(result.text), REPLY_STYLE))


def _escape_control_characters(text: str) -> str:
    """Write control characters as escapes, so that a model's text cannot drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
