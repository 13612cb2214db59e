"""`LLM`: a model in this process, with no server."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from handlers.services.families import generation_service_for
from handlers.services.generation import TextGenerationService
from utilities.errors import RequestError
from utilities.formats.chat import CHAT, ChatRenderer, render_tool_call
from utilities.formats.completions import COMPLETIONS, CompletionRenderer
from utilities.formats.openai import OpenAiParameters, OpenAiRenderer, render_finish_reason
from utilities.formats.outputs import SequenceOutput
from utilities.formats.request import MAX_PROMPTS, ParsedRequest
from utilities.system.json_values import find_broken_character

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]

DEFAULT_NEW_TOKENS = 256
# The caller is the only client, so it needs no queue limit and no request timeout.
UNLIMITED = {"max_queued_requests": 10**9, "request_timeout": 10**9}


class Generation(str):
    """The generated text. Its attributes are as in a choice of OpenAI's API."""

    finish_reason: str | None
    logprobs: Mapping[str, Any] | None
    tool_calls: Sequence[Mapping[str, Any]]
    reasoning_content: str | None


class LLM:
    """Generates text in this process. Calls from several threads share the engine's batches.

    `options` are those of serving.properties, and each method's `parameters` are those of an OpenAI request.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._service = load({**options, "model_id": os.fspath(model)})
        warn_if_formatters_are_skipped(self._service)

    def generate(self, prompts: str | Sequence[str], **parameters: Any) -> Any:
        """Return a `Generation` for a prompt, or a list for a list. With `n` above 1, each is a list of `n`."""
        prompt_list = [prompts] if isinstance(prompts, str) else list(prompts)
        adapters = parameters.get("adapters")
        results = []
        for start in range(0, len(prompt_list), MAX_PROMPTS):
            batch = slice(start, start + MAX_PROMPTS)
            body = {**parameters, "prompt": prompt_list[batch]}
            if isinstance(adapters, list) and len(adapters) == len(prompt_list):
                body["adapters"] = adapters[batch]
            results += self._generate(body)
        return results[0] if isinstance(prompts, str) else results

    def chat(self, messages: Messages, **parameters: Any) -> Any:
        """Return the assistant's next turn as a `Generation`, or a list of them with `n` above 1.

        An image is a part of a message's content, such as `{"type": "image", "image": Path("photo.jpg")}`.
        """
        return self._generate({**parameters, "messages": list(messages)})[0]

    def stream(self, prompt: str | Messages, **parameters: Any) -> Iterator[str]:
        """Yield the text after a prompt or a conversation as it comes. Closing the iterator ends the generation."""
        prompt_field = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
        texts = self._stream({**parameters, **prompt_field, "stream": True})
        first = next(texts)  # so that a refusal is raised here, and not at the caller's first read
        return (text for text in chain([first], texts) if text)

    def _generate(self, body: Mapping[str, Any]) -> list[Any]:
        """Return one result per prompt: a `Generation`, or a list of them."""
        if body.get("stream"):
            raise ValueError("stream: call the stream method instead")
        with _as_built_in_errors():
            parsed = parse_in_process(self._service, body)
            groups = self._service.wait_for_outputs(parsed)
            renderer_class = ChatRenderer if parsed.is_chat_turn else CompletionRenderer
            renderer = renderer_class(parsed, self._service.model_info, request_id="")
            count = parsed.parameters.num_return_sequences
            results = [[_to_generation(output, renderer) for output in group[:count]] for group in groups]
        return [group[0] for group in results] if count == 1 else results

    def _stream(self, body: Mapping[str, Any]) -> Iterator[str]:
        """Yield each token's text, which may be empty."""
        with _as_built_in_errors():
            parsed = parse_in_process(self._service, body)
            if parsed.parameters.sequences_per_prompt > 1 or parsed.logprobs is not None or body.get("tools"):
                raise ValueError("stream yields one sequence's text. For n, logprobs or tools, use generate or chat")
            prefix = parsed.prompts[0].text if parsed.echo_prompt else ""
            for update in self._service.stream_updates(parsed):
                yield prefix + update.delta.text
                prefix = ""


def load(properties: Mapping[str, Any]) -> TextGenerationService:
    """Load the checkpoint's service for a single caller, with no queue limit or deadline unless it sets them."""
    service = generation_service_for(properties)
    service.initialize({**UNLIMITED, **properties})
    return service


def warn_if_formatters_are_skipped(service: TextGenerationService) -> None:
    if service.formatters.for_input or service.formatters.for_output:
        logger.warning(
            "The formatters are skipped: they rewrite a server's JSON bodies, and LLM, djl-llm generate and chat "
            "have none. Run djl-llm serve to use them."
        )


def parse_in_process(service: TextGenerationService, body: Mapping[str, Any]) -> ParsedRequest:
    """Parse an OpenAI body with the defaults that suit a caller in this process.

    As in transformers, and unlike at OpenAI, decoding is greedy until a parameter asks for sampling. A parameter with
    no effect is an error, since there is no header to report it in.
    """
    if problem := find_broken_character(body):
        raise RequestError(problem.capitalize())
    wire_format = CHAT if "messages" in body else COMPLETIONS
    do_sample = OpenAiParameters.parse(body).is_sampling
    parsed = wire_format.parse({**body, "do_sample": do_sample}, service.model_info, "openai")
    ignored = [*parsed.ignored, "prompt_logprobs"] if body.get("prompt_logprobs") is not None else parsed.ignored
    if ignored:
        raise RequestError(f"These parameters would have no effect: {', '.join(ignored)}")
    return replace(parsed, default_new_tokens=DEFAULT_NEW_TOKENS)


def _to_generation(output: SequenceOutput, renderer: OpenAiRenderer) -> Generation:
    generation = Generation(output.prompt + output.text if renderer.parsed.echo_prompt else output.text)
    generation.finish_reason = render_finish_reason(output)
    generation.logprobs = renderer.render_logprobs(output)
    generation.tool_calls = [render_tool_call(call) for call in output.tool_calls]
    generation.reasoning_content = output.reasoning or None
    return generation


@contextmanager
def _as_built_in_errors() -> Iterator[None]:
    """Raise a bad request as a `ValueError`, and any other failure as a `RuntimeError`."""
    try:
        yield
    except RequestError as error:
        error_class = ValueError if error.status in (400, 404) else RuntimeError
        raise error_class(str(error)) from None
