"""OpenAI's completions: `prompt`, as text or as token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from pydantic import Field

from utilities.errors import RequestError
from utilities.formats.base import ModelInfo, Prompt, SequenceOutput, listed_prompts, prompts_in
from utilities.formats.openai import FINISH_REASONS, OpenAiParameters, OpenAiRequest
from utilities.formats.parameters import Integer
from utilities.formats.structured_output import grammar_of
from utilities.text.tokenizer import Vocabulary
from utilities.types import Route, Token


class CompletionParameters(OpenAiParameters):
    logprobs: Integer | None = Field(None, ge=0, le=20)
    echo: bool = False


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(OpenAiRequest):
    ID_PREFIX = "cmpl-"
    REPLY_OBJECT = CHUNK_OBJECT = "text_completion"

    default_new_tokens: int | None = 16
    echo: bool

    @classmethod
    def _parse(cls, body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> CompletionRequest:
        parameters = CompletionParameters.parse({key: body[key] for key in body if key != "prompt"})
        return cls(
            **cls._common_fields(parameters, model_info),
            prompts=_prompts(body.get("prompt"), model_info.vocabulary),
            prompt_field="prompt",
            logprobs=parameters.logprobs,
            scores_prompts=parameters.echo and parameters.logprobs is not None,
            grammar=grammar_of(parameters.response_format, "response_format", model_info.vocabulary),
            echo=parameters.echo,
        )

    def _choice(self, output: SequenceOutput) -> dict[str, Any]:
        return self._part(output, output.shown(self.echo), [*output.prompt_tokens, *output.tokens])

    def _streamed_choices(self, index: int, output: SequenceOutput) -> list[dict[str, Any]]:
        if len(output.tokens) == 1:
            return [self._choice(output)]
        token = output.tokens[-1]
        offset = len(output.shown(self.echo)) - len(token.text)
        has_news = token.text or output.finish_reason or self.logprobs is not None
        return [self._part(output, token.text, [token], offset)] if has_news else []

    def _part(self, output: SequenceOutput, text: str, tokens: Sequence[Token], offset: int = 0) -> dict[str, Any]:
        part = {"text": text, "logprobs": None, "finish_reason": FINISH_REASONS[output.finish_reason]}
        if self.logprobs is None:
            return part
        spellings = [self._spelling(token) for token in tokens]
        # Counted in the tokens' own texts, which unlike the released text are never held back.
        lengths = [len(self.model_info.vocabulary.spell(token.id)) for token in tokens]
        logprobs = {
            "tokens": spellings,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._ranked(token) for token in tokens],
            "text_offset": list(accumulate(lengths[:-1], initial=offset)),
        }
        return {**part, "logprobs": logprobs}

    def _ranked(self, token: Token) -> dict[str, float | None] | None:
        """As at OpenAI, the chosen token is always among them. A prompt's first token has no probability."""
        return (
            None
            if token.logprob is None
            else {self._spelling(each): each.logprob for each in (*token.top_logprobs, token)}
        )

    def _spelling(self, token: Token) -> str:
        exact = self.model_info.vocabulary.token_bytes(token.id)
        try:
            return exact.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in exact)


def _prompts(value: Any, vocabulary: Vocabulary) -> list[Prompt]:
    if not (isinstance(value, list) and value and isinstance(value[0], int | list)):
        return prompts_in(value, "prompt")
    prompts = listed_prompts(value if isinstance(value[0], list) else [value], "prompt")
    for ids in prompts:  # no loop in Python, and no decoding under the GIL, since these may be millions
        are_integers = isinstance(ids, list) and set(map(type, ids)) <= {int}
        if not (are_integers and min(ids, default=0) >= 0 and max(ids, default=0) < vocabulary.size):
            raise RequestError(f"prompt: should be text, or lists of token ids from 0 to {vocabulary.size - 1}")
    texts = vocabulary.backend.decode_batch(prompts, skip_special_tokens=False)
    return [Prompt(text, token_ids=tuple(ids)) for text, ids in zip(texts, prompts, strict=True)]
