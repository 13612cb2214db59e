"""Hold the conversation of `djl-llm chat`.

This is apart from chat.py because it imports torch, which `--help` and a mistyped flag should not wait for.
"""

from __future__ import annotations

import importlib
import io
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from handlers.cli.common import console
from handlers.cli.generation_run import ReplyPrinter
from handlers.hosts import llm
from utilities.errors import LoadError, RequestError
from utilities.formats.outputs import Delta

PROMPT = "> "
CLEAR = "/clear"
IMAGE = "/image"
KEYS_HELP = f"Ctrl-C stops a reply, {IMAGE} FILE adds an image, {CLEAR} starts a new conversation, and Ctrl-D leaves."


class ChatSession:
    """A loaded model, and the conversation so far."""

    def __init__(self, properties: Mapping[str, str], parameters: Mapping[str, Any], system: str | None) -> None:
        self._service = llm.load(properties)
        llm.warn_if_formatters_are_skipped(self._service)
        self._parameters = parameters
        self._system_messages = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []  # the parts that the next message begins with
        self._stdout = Console(highlight=False)

    def run(self) -> None:
        """Answer each line of stdin, until it ends."""
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")  # a stray byte should not end the conversation
        if sys.stdin.isatty():
            self._run_in_terminal()
            return
        try:
            for line in sys.stdin:
                self._handle(line.rstrip("\r\n"))
        except RequestError as error:  # nobody is there to put it right, and later lines depend on this one
            raise LoadError(str(error)) from None

    def _run_in_terminal(self) -> None:
        with suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing, and earlier lines on the arrow keys
        console.print(KEYS_HELP, style="dim")
        while True:
            try:
                self._handle(input(PROMPT))
                self._stdout.out()
            except KeyboardInterrupt:
                self._stdout.out()
            except EOFError:
                self._stdout.out()
                return
            except RequestError as error:
                if self._service.failure.done():
                    raise LoadError(str(error)) from None
                console.print(f"Error: {error}", style="red")
                if self._history:
                    console.print(f"If the conversation has grown too long, {CLEAR} starts a new one.", style="dim")

    def _handle(self, line: str) -> None:
        command, _, argument = line.strip().partition(" ")
        if line.strip() == CLEAR:
            self._history.clear()
            self._images.clear()
        elif command == IMAGE:
            self._add_image(argument.strip().strip("'\""))  # a terminal quotes a file that is dropped on it
        elif line.strip():
            content, self._images = [*self._images, {"type": "text", "text": line}], []
            self._answer({"role": "user", "content": content})

    def _add_image(self, file: str) -> None:
        """Read the file now, so that the conversation keeps the image whatever becomes of the file."""
        self._service.model_info.image_reader(IMAGE)
        try:
            self._images.append({"type": "image", "image": Path(file).expanduser().read_bytes()})
        except OSError as error:
            raise RequestError(f"{IMAGE}: should name a file, got {file!r}: {error.strerror}") from None

    def _answer(self, question: dict[str, Any]) -> None:
        """Print the reply as it comes. The history gains as much of it as was shown, even if it is interrupted."""
        messages = [*self._system_messages, *self._history, question]
        parsed = llm.parse_in_process(self._service, {**self._parameters, "messages": messages, "stream": True})
        deltas: list[Delta] = []
        printer = ReplyPrinter(self._stdout)
        try:
            with closing(self._service.stream_updates(parsed)) as updates:  # closing it stops the generation
                for update in updates:
                    deltas.append(update.delta)
                    printer.print(update.delta)
        finally:
            if deltas:
                reply = {"role": "assistant", "content": "".join(delta.text for delta in deltas)}
                self._history += [question, reply]
                self._stdout.out()
        if deltas[-1].finish_reason == "length":
            console.print(f"Cut off at {len(deltas)} tokens, by --max-new-tokens or a full context.", style="dim")
