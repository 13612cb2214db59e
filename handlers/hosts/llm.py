"""`LLM`: a model in this process, with no server."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from handlers.families import service_for
from handlers.service import TextGenerationService
from utilities.errors import RequestError
from utilities.formats.base import MAX_PROMPTS, ParsedRequest
from utilities.formats.chat import ChatRequest
from utilities.formats.completions import CompletionRequest
from utilities.formats.openai import OpenAiParameters, OpenAiRequest
from utilities.types import Chunk, wait_for_chunks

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
        generation = cls(text_of(choice))
        generation.finish_reason, generation.logprobs = choice["finish_reason"], choice["logprobs"]
        generation.tool_calls = choice.get("message", {}).get("tool_calls", [])
        return generation


class LLM:
    """`options` are those of serving.properties, and `parameters` those of a request. Threads share its batches."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._service = load({**options, "model_id": os.fspath(model)})

    def generate(self, prompts: str | Sequence[str], **parameters: Any) -> Any:
        """A `Generation` for a prompt, or a list for a list. With several return sequences, each is a list of them."""
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        names, results = parameters.get("adapters"), []
        for first in range(0, len(listed), MAX_PROMPTS):
            part = slice(first, first + MAX_PROMPTS)
            own = {"adapters": names[part]} if isinstance(names, list) and len(names) == len(listed) else {}
            results += self._results({**parameters, **own, "prompt": listed[part]})
        return results[0] if isinstance(prompts, str) else results

    def chat(self, messages: Messages, **parameters: Any) -> Any:
        """The assistant's next turn as a `Generation`, or a list of them for several return sequences."""
        return self._results({**parameters, "messages": list(messages)})[0]

    def stream(self, prompt: str | Messages, **parameters: Any) -> Iterator[str]:
        """The text after a prompt or a conversation, piece by piece. Closing the iterator ends the generation."""
        asked = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
        records = self._streamed({**parameters, **asked, "stream": True})
        first = next(records)  # so that a refusal is raised here, and not at the caller's first read
        choices = (choice for record in chain([first], records) for choice in record["choices"])
        return (text for choice in choices if (text := text_of(choice)))

    def _results(self, body: Mapping[str, Any]) -> list[Any]:
        if body.get("stream"):
            raise ValueError("stream: call the stream method instead")
        with _as_built_in_errors():
            parsed = parse_openai(self._service, body)
            (reply,) = records(self._service, parsed)
        results, wanted = [Generation.of(choice) for choice in reply["choices"]], parsed.parameters.num_return_sequences
        return results if wanted == 1 else [results[first : first + wanted] for first in range(0, len(results), wanted)]

    def _streamed(self, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        with _as_built_in_errors():
            parsed = parse_openai(self._service, body)
            if parsed.parameters.sequences_per_prompt > 1 or parsed.logprobs is not None or body.get("tools"):
                raise ValueError("stream yields one sequence's text. For n, logprobs or tools, use generate or chat")
            yield from records(self._service, parsed)


@contextmanager
def _as_built_in_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise (ValueError if error.status == 400 else RuntimeError)(str(error)) from None


def load(properties: Mapping[str, Any]) -> TextGenerationService:
    service = service_for(properties)
    service.initialize({**UNLIMITED, **properties})
    return service


def parse_openai(service: TextGenerationService, body: Mapping[str, Any]) -> OpenAiRequest:
    """As in transformers, and unlike at OpenAI, decoding is greedy until a parameter asks for more."""
    body = {**body, "do_sample": OpenAiParameters.parse(body).samples}
    format_class: type[OpenAiRequest] = ChatRequest if "messages" in body else CompletionRequest
    parsed = format_class.parse(body, service.model_info, "openai")
    if parsed.ignored:
        raise RequestError(f"These parameters would have no effect: {', '.join(parsed.ignored)}")
    return replace(parsed, default_new_tokens=DEFAULT_NEW_TOKENS, framing="jsonlines" if body.get("stream") else "json")


def chunks(service: TextGenerationService, parsed: ParsedRequest) -> Iterator[Chunk]:
    for chunk in wait_for_chunks(partial(service.start, parsed)):
        if chunk.error:
            raise chunk.error
        yield chunk


def records(service: TextGenerationService, parsed: OpenAiRequest) -> Iterator[dict[str, Any]]:
    for chunk in chunks(service, parsed):
        record = json.loads(chunk.data)
        if error := record.get("error"):
            raise RequestError(error["message"], error["code"])
        yield record


def text_of(choice: Mapping[str, Any]) -> str:
    """Of a choice in either of OpenAI's formats, whole or streamed."""
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
