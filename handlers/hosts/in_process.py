"""A model in this process, with no server."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from queue import SimpleQueue
from typing import Any

from handlers.families import service_for
from utilities.errors import RequestError
from utilities.exchange import Chunk
from utilities.formats.chat import ChatOrder
from utilities.formats.completions import CompletionOrder
from utilities.formats.openai import OpenAiOrder, OpenAiParameters
from utilities.formats.order import MOST_PROMPTS

Messages = Sequence[Mapping[str, Any]]

DEFAULT_NEW_TOKENS = 256
# The caller is the only client, so there is nobody to turn away and nobody who can leave unnoticed.
UNLIMITED = {"max_queued_requests": 10**9, "request_timeout": 10**9}


class Generation(str):
    """The generated text, which also knows the rest of its OpenAI choice."""

    finish_reason: str
    logprobs: Mapping[str, Any] | None
    tool_calls: Sequence[Mapping[str, Any]]

    @classmethod
    def of(cls, choice: Mapping[str, Any]) -> Generation:
        message = choice.get("message", {})
        generation = cls(choice.get("text") or message.get("content") or "")
        generation.finish_reason, generation.logprobs = choice["finish_reason"], choice["logprobs"]
        generation.tool_calls = message.get("tool_calls", [])
        return generation


class LLM:
    """`options` are those of serving.properties, and `parameters` those of a request. Threads share its batches."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        properties = {**UNLIMITED, **options, "model_id": os.fspath(model)}
        self._service = service_for(properties)
        self._service.initialize(properties)

    def generate(self, prompts: str | Sequence[str], **parameters: Any) -> Any:
        """A `Generation` for a prompt, or a list for a list. With several return sequences, each is a list of them."""
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        results = [
            result
            for first in range(0, len(listed), MOST_PROMPTS)
            for result in self._results(CompletionOrder, {"prompt": listed[first : first + MOST_PROMPTS], **parameters})
        ]
        return results[0] if isinstance(prompts, str) else results

    def chat(self, messages: Messages, **parameters: Any) -> Any:
        """The assistant's next turn as a `Generation`, or a list of them for several return sequences."""
        return self._results(ChatOrder, {"messages": list(messages), **parameters})[0]

    def stream(self, prompt: str | Messages, **parameters: Any) -> Iterator[str]:
        """The text after a prompt or a conversation, piece by piece. Closing the iterator ends the generation."""
        if isinstance(prompt, str):
            order = self._order(CompletionOrder, {**parameters, "prompt": prompt, "stream": True})
        else:
            order = self._order(ChatOrder, {**parameters, "messages": list(prompt), "stream": True})
        if order.parameters.sequences_per_prompt > 1 or order.logprobs is not None or parameters.get("tools"):
            raise ValueError("stream yields only one sequence's text. For n, logprobs or tools, use generate or chat")
        records = self._records(order)
        first = next(records)  # so that a refusal is raised here, and not at the caller's first read
        choices = (choice for record in chain([first], records) for choice in record["choices"])
        return (text for choice in choices if (text := choice.get("text") or choice.get("delta", {}).get("content")))

    def _results(self, format_class: type[OpenAiOrder], body: Mapping[str, Any]) -> list[Any]:
        if body.get("stream"):
            raise ValueError("stream: call the stream method instead")
        order = self._order(format_class, body)
        (reply,) = self._records(order)
        results, wanted = [Generation.of(choice) for choice in reply["choices"]], order.parameters.num_return_sequences
        return results if wanted == 1 else [results[first : first + wanted] for first in range(0, len(results), wanted)]

    def _order(self, format_class: type[OpenAiOrder], body: Mapping[str, Any]) -> OpenAiOrder:
        """As in transformers, and unlike at OpenAI, decoding is greedy until a parameter asks for more."""
        try:
            body = {**body, "do_sample": OpenAiParameters.parse(body).samples}
            order = format_class.parse(body, self._service.served, "openai")
        except RequestError as error:
            raise _for_a_caller(error) from None
        if order.ignored:
            raise ValueError(f"These parameters would have no effect: {', '.join(order.ignored)}")
        return replace(
            order, default_new_tokens=DEFAULT_NEW_TOKENS, framing="jsonlines" if body.get("stream") else "json"
        )

    def _records(self, order: OpenAiOrder) -> Iterator[dict[str, Any]]:
        chunks: SimpleQueue[Chunk] = SimpleQueue()
        try:
            cancel = self._service.start(order, chunks.put)
        except RequestError as error:
            raise _for_a_caller(error) from None
        try:
            last = False
            while not last:
                chunk = chunks.get()
                record, last = json.loads(chunk.data), chunk.last
                if error_body := record.get("error"):
                    raise _for_a_caller(RequestError(error_body["message"], error_body["code"]))
                yield record
        finally:
            cancel()


def _for_a_caller(error: RequestError) -> Exception:
    return ValueError(error) if error.status == 400 else RuntimeError(error)
