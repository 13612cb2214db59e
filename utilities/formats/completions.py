"""OpenAI's completions format: `prompt`, as text or as token ids."""

from __future__ import annotations

import codecs
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from utilities.errors import RequestError
from utilities.formats.base import Format
from utilities.formats.openai import OpenAiParameters, OpenAiRenderer, render_finish_reason
from utilities.formats.outputs import Delta, SequenceOutput
from utilities.formats.parameters import Integer
from utilities.formats.request import ModelInfo, ParsedRequest, Prompt, check_prompt_count, parse_prompts
from utilities.text.tokenizer import Vocabulary
from utilities.types import MAX_TOP_LOGPROBS, Route, Token

DEFAULT_NEW_TOKENS = 16
MAX_DECODED_CHARACTERS = 1 << 25  # one token id can stand for hundreds


class CompletionParameters(OpenAiParameters):
    logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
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
    counts: Counter[int] = Counter()
    for ids in id_lists:
        are_integers = isinstance(ids, list) and set(map(type, ids)) <= {int}
        if not (are_integers and min(ids, default=0) >= 0 and max(ids, default=0) < vocabulary.size):
            raise RequestError(f"prompt: should be text, or lists of token ids from 0 to {vocabulary.size - 1}")
        counts.update(ids)
    length = sum(count * len(vocabulary.backend.id_to_token(token_id) or "") for token_id, count in counts.items())
    if length > MAX_DECODED_CHARACTERS:
        raise RequestError(f"prompt: the tokens have {length} characters, and the limit is {MAX_DECODED_CHARACTERS}")
    texts = vocabulary.backend.decode_batch(id_lists, skip_special_tokens=False)
    return [Prompt(text, token_ids=tuple(ids)) for text, ids in zip(texts, id_lists, strict=True)]


class TextOffsets:
    """Counts a text's characters as its tokens come. Tokens that share a character all start at that character."""

    def __init__(self) -> None:
        self.characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, token_bytes: bytes) -> int:
        """Return the offset of the next token."""
        offset = self.characters
        self.characters += len(self._decoder.decode(token_bytes))
        return offset


class CompletionRenderer(OpenAiRenderer):
    """Writes each sequence as `text`. A streamed choice has the same shape as a whole one."""

    ID_PREFIX = "cmpl-"
    REPLY_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, parsed: ParsedRequest, model_info: ModelInfo, request_id: str) -> None:
        super().__init__(parsed, model_info, request_id)
        self._offsets: defaultdict[int, TextOffsets] = defaultdict(TextOffsets)  # by the sequence's index

    def render_logprobs(self, output: SequenceOutput) -> dict[str, Any] | None:
        if self.parsed.logprobs is None:
            return None
        offsets = self._offsets[output.index] = TextOffsets()
        if not self.parsed.echo_prompt:
            return self._render_token_logprobs(output.tokens, self._generated_offsets(output.tokens, offsets))
        prompt_offsets = self._prompt_offsets(output)
        offsets.characters = len(output.prompt)
        return self._render_token_logprobs(
            [*output.prompt_tokens, *output.tokens], prompt_offsets + self._generated_offsets(output.tokens, offsets)
        )

    def _prompt_offsets(self, output: SequenceOutput) -> list[int]:
        """Return where each of the prompt's tokens starts. One that the tokenizer added, such as BOS, takes no room."""
        offsets = []
        position = 0
        for token in output.prompt_tokens:
            offsets.append(position)
            # After a special token, SentencePiece decodes a space that the prompt lacks.
            for text in (token.text, token.text.removeprefix(" ")):
                if output.prompt.startswith(text, position):
                    position += len(text)
                    break
        return offsets

    def _generated_offsets(self, tokens: Sequence[Token], offsets: TextOffsets) -> list[int]:
        """Count each token's own bytes, because `token.text` may be held back while a stop string could match."""
        vocabulary, skips_special = self.model_info.vocabulary, self.parameters.skip_special_tokens
        return [
            offsets.advance(b"" if token.special and skips_special else vocabulary.token_bytes(token.id))
            for token in tokens
        ]

    def _render_choice(self, output: SequenceOutput) -> dict[str, Any]:
        return {
            "text": output.raw_text(self.parsed.echo_prompt),
            "logprobs": self.render_logprobs(output),
            "finish_reason": render_finish_reason(output),
            **self._render_prompt_logprobs(output),
        }

    def _render_streamed_choices(self, output: SequenceOutput, delta: Delta) -> list[dict[str, Any]]:
        if output.token_count == 1:  # the first chunk also carries the echoed prompt
            return [self._render_choice(output)]
        text = delta.token.text
        logprobs = None
        if self.parsed.logprobs is not None:
            offsets = self._generated_offsets([delta.token], self._offsets[output.index])
            logprobs = self._render_token_logprobs([delta.token], offsets)
        if not (text or logprobs or delta.finish_reason):
            return []
        return [{"text": text, "logprobs": logprobs, "finish_reason": render_finish_reason(output)}]

    def _render_token_logprobs(self, tokens: Sequence[Token], text_offsets: list[int]) -> dict[str, Any]:
        return {
            "tokens": [self._render_token(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._render_top_logprobs(token) for token in tokens],
            "text_offset": text_offsets,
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
