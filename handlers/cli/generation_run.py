"""What `djl-llm generate` does once its arguments are read: run the prompts, and show the results in order."""

from __future__ import annotations

import json
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from handlers.cli.common import console
from handlers.hosts import llm
from utilities.errors import LoadError, RequestError

Item = Mapping[str, Any]

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
PROMPT_STYLE, REPLY_STYLE = "bold", "cyan"
AHEAD = 16  # batches that may finish while an earlier prompt holds up the output


class Run:
    def __init__(self, properties: Mapping[str, str], parameters: Item, system: str | None, raw: bool) -> None:
        self._service, self._parameters, self._system = llm.load(properties), parameters, system
        self._raw = raw or (system is None and not self._service.model_info.chat.is_the_checkpoints)
        if self._raw and not raw:
            console.print("The checkpoint has no chat template, so prompts are continued as they are.")
        self._output = Console(markup=False, highlight=False, emoji=False)

    def over(self, items: Sequence[Item], adapters: Sequence[str], as_json: bool) -> int:
        """Returns the number of failures. `adapters` is one name or two, where "" is the base model."""
        started, tokens, failures = time.perf_counter(), 0, 0
        if len(items) == len(adapters) == 1 and not as_json:
            tokens = self._stream(items[0], adapters[0])
        else:
            show = self._print_json if as_json else self._print_text
            for results in self._batched(items, adapters, show):
                tokens += sum(result.get("generated_tokens", 0) for result in results)
                failures += any("error" in result for result in results)
        seconds = time.perf_counter() - started
        failed = f". {failures} of {len(items)} prompts failed" if failures else ""
        console.print(f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s{failed}", style="dim")
        return failures

    def _records(self, item: Item, adapter: str, **more: Any) -> Iterator[dict[str, Any]]:
        if self._raw and "messages" not in item:
            body = {"prompt": item["prompt"]}
        else:
            messages = item.get("messages") or [{"role": "user", "content": item.get("prompt")}]
            body = {"messages": [{"role": "system", "content": self._system}] * (self._system is not None) + messages}
        parsed = llm.parse_openai(self._service, {**self._parameters, **body, "adapters": adapter, **more})
        return llm.records(self._service, parsed)

    def _stream(self, item: Item, adapter: str) -> int:
        try:
            for record in self._records(item, adapter, stream=True, stream_options={"include_usage": True}):
                for choice in record["choices"]:
                    self._output.out(_printable(llm.text_of(choice)), style=REPLY_STYLE, end="")
        except RequestError as error:
            raise LoadError(str(error)) from None
        self._output.out()
        return int(record["usage"]["completion_tokens"])

    def _result(self, item: Item, adapter: str) -> dict[str, Any]:
        try:
            (reply,) = self._records(item, adapter)
        except RequestError as error:
            return {"generated_text": None, "error": str(error)}
        (choice,), usage = reply["choices"], reply["usage"]
        counts = {"prompt_tokens": usage["prompt_tokens"], "generated_tokens": usage["completion_tokens"]}
        return {"generated_text": llm.text_of(choice), "finish_reason": choice["finish_reason"], **counts}

    def _in_order(self, items: Sequence[Item], adapters: Sequence[str]) -> Iterator[list[dict[str, Any]]]:
        batch = self._service.settings.max_rolling_batch_size
        pool, pending = ThreadPoolExecutor(2 * batch), deque[list[Future[dict[str, Any]]]]()
        try:
            for number, item in enumerate(items, start=1):
                pending.append([pool.submit(self._result, item, adapter) for adapter in adapters])
                while len(pending) > (AHEAD * batch if number < len(items) else 0):
                    yield [future.result() for future in pending.popleft()]
        finally:  # on Ctrl-C, no thread may be left waiting
            pool.shutdown(wait=False, cancel_futures=True)
            self._service.engine_thread.fail_all(RequestError("Interrupted"))

    def _batched(
        self, items: Sequence[Item], adapters: Sequence[str], show: Callable[..., None]
    ) -> Iterator[Sequence[Item]]:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # Redirected through the bar, output that goes to the terminal appears above it.
        bar = Progress(
            *columns,
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not console.is_terminal,
        )
        with bar:
            for item, results in zip(
                items, bar.track(self._in_order(items, adapters), len(items), description="Generating"), strict=True
            ):
                show(item, results)
                yield results

    def _print_json(self, item: Item, results: Sequence[Item]) -> None:
        base = {f"base_{key}": value for key, value in results[0].items()} if len(results) > 1 else {}
        print(json.dumps({**item, **results[-1], **base}), flush=True)

    def _print_text(self, item: Item, results: Sequence[Item]) -> None:
        asked = json.dumps(item["messages"], ensure_ascii=False) if "messages" in item else item["prompt"]
        texts = [
            Text(_printable(f"Error: {each['error']}"), "red")
            if "error" in each
            else Text(_printable(each["generated_text"]), REPLY_STYLE)
            for each in results
        ]
        self._output.print(Text(_printable(asked), PROMPT_STYLE), soft_wrap=True)
        if len(texts) == 1:
            self._output.print(texts[0], end="\n\n", soft_wrap=True)
        else:
            table = Table(*(Column(name, ratio=1, overflow="fold") for name in ("Base", "Adapter")), expand=True)
            table.add_row(*texts)
            self._output.print(table)


def _printable(text: str) -> str:
    """A model's text must not be able to drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
