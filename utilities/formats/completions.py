"""OpenAI's completions format: `prompt`, as text or as token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from pydantic import Field

from utilities.errors import RequestError
from utilities.formats.base import Format
from utilities.formats.openai import OpenAiParameters, OpenAiRenderer, render_finish_reason
from utilities.formats.outputs import Delta, SequenceOutput
from utilities.formats.parameters import Integer
from utilities.formats.request import ModelInfo, ParsedRequest, Prompt, check_prompt_count, parse_prompts
from utilities.text.tokenizer import Vocabulary
from utilities.types import Route, Token

DEFAULT_NEW_TOKENS = 16


class CompletionParameters(OpenAiParameters):
    logprobs: Integer | None = Field(None, ge=0, le=20)
    echo: bool = False


def parse_completion(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    parameters = CompletionParameters.parse({key: value for key, value in body.items() if key != "prompt"})
    parameters.refuse_unsupported()
    prompt_logprobs = parameters.prompt_logprobs
    if prompt_logprobs is None and parameters.echo:
        prompt_logprobs = parameters.logprobs
    return ParsedRequest(
        prompts=_parse_text_or_token_ids(body.get("prompt"), model_info.vocabulary),
        parameters=parameters.with_sampling_by_default(),
        default_new_tokens=DEFAULT_NEW_TOKENS,
        keep_stop_string=bool(parameters.include_stop_str_in_output),
        logprobs=parameters.logprobs,
        prompt_logprobs=prompt_logprobs,
        grammar=parameters.compile_grammar(model_info.vocabulary),
        framing=parameters.framing(model_info.settings),
        echo_prompt=parameters.echo,
        prompt_field="prompt",
        ignored=parameters.ignored_keys,
    )


def _parse_text_or_token_ids(value: Any, vocabulary: Vocabulary) -> list[Prompt]:
    """Parse `prompt`, which is a string, a list of token ids, or a list of either.

    There may be millions of ids, so they are checked without a loop in Python, and decoded without the GIL.
    """
    holds_token_ids = isinstance(value, list) and value and isinstance(value[0], int | list)
    if not holds_token_ids:
        return parse_prompts(value, "prompt")
    id_lists = value if isinstance(value[0], list) else [value]
    check_prompt_count(id_lists, "prompt")
    for ids in id_lists:
        are_integers = isinstance(ids, list) and set(map(type, ids)) <= {int}
        if not (are_integers and min(ids, default=0) >= 0 and max(ids, default=0) < vocabulary.size):
            raise RequestError(f"prompt: should be text, or lists of token ids from 0 to {vocabulary.size - 1}")
    texts = vocabulary.backend.decode_batch(id_lists, skip_special_tokens=False)
    return [Prompt(text, token_ids=tuple(ids)) for text, ids in zip(texts, id_lists, strict=True)]


class CompletionRenderer(OpenAiRenderer):
    """Writes each sequence as `text`. A streamed choice has the same shape as a whole one."""

    ID_PREFIX = "cmpl-"
    REPLY_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, parsed: ParsedRequest, model_info: ModelInfo, request_id: str) -> None:
        super().__init__(parsed, model_info, request_id)
        self._streamed_lengths: dict[int, int] = {}  # the characters sent so far, by the sequence's index

    def render_logprobs(self, output: SequenceOutput) -> dict[str, Any] | None:
        echoed_tokens = output.prompt_tokens if self.parsed.echo_prompt else ()
        return self._render_token_logprobs([*echoed_tokens, *output.tokens], text_offset=0)

    def _render_choice(self, output: SequenceOutput) -> dict[str, Any]:
        return {
            "text": output.raw_text(self.parsed.echo_prompt),
            "logprobs": self.render_logprobs(output),
            "finish_reason": render_finish_reason(output),
            **self._render_prompt_logprobs(output),
        }

    def _render_streamed_choices(self, output: SequenceOutput, delta: Delta) -> list[dict[str, Any]]:
        if output.token_count == 1:  # the first chunk also carries the echoed prompt
            choice = self._render_choice(output)
            self._streamed_lengths[output.index] = len(choice["text"])
            return [choice]
        text = delta.token.text
        logprobs = self._render_token_logprobs([delta.token], text_offset=self._streamed_lengths[output.index])
        self._streamed_lengths[output.index] += len(text)
        if not (text or logprobs or delta.finish_reason):
            return []
        return [{"text": text, "logprobs": logprobs, "finish_reason": render_finish_reason(output)}]

    def _render_token_logprobs(self, tokens: Sequence[Token], text_offset: int) -> dict[str, Any] | None:
        if self.parsed.logprobs is None:
            return None
        # Offsets count each token's own text, because `token.text` may be held back while a stop string could match.
        lengths = [len(self.model_info.vocabulary.token_text(token.id)) for token in tokens]
        return {
            "tokens": [self._render_token(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._render_top_logprobs(token) for token in tokens],
            "text_offset": list(accumulate(lengths[:-1], initial=text_offset)),
        }

    def _render_top_logprobs(self, token: Token) -> dict[str, float | None] | None:
        """Return the alternatives to a token. As at OpenAI, the chosen token is always among them."""
        if token.logprob is None:  # a prompt's first token
            return None
        return {self._render_token(candidate): candidate.logprob for candidate in (*token.top_logprobs, token)}

    def _render_token(self, token: Token) -> str:
        """Return a token's text, or OpenAI's `bytes:` notation if it holds only part of a character."""
        token_bytes = self.model_info.vocabulary.token_bytes(token.id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


COMPLETIONS = Format(parse_completion, CompletionRenderer)
