"""What OpenAI's chat and completions formats share: parameters, the envelope around choices, usage and errors."""

from __future__ import annotations

import time
from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from utilities.errors import ContextOverflowError, RequestError
from utilities.formats.base import Renderer
from utilities.formats.outputs import Delta, OutputGroups, SequenceOutput
from utilities.formats.overflow import OPENAI_CODE, in_openai_words
from utilities.formats.parameters import Integer, ModelName, keys_to_report, refuse_if_set
from utilities.formats.request import Framing, ModelInfo, ParsedRequest
from utilities.formats.structured_output import StructuredParameters
from utilities.settings import Settings
from utilities.types import MAX_TOP_LOGPROBS, Token

FINISH_REASONS = {None: None, "length": "length", "eos_token": "stop", "stop_sequence": "stop"}
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "invalid_request_error",
    413: "invalid_request_error",
    429: "rate_limit_error",
}
REFUSED_KEYS = ("audio", "chat_template", "functions", "grammar", "structural_tag", "suffix")
END_OF_STREAM = "[DONE]"


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class OpenAiParameters(StructuredParameters):
    model: ModelName | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    def refuse_unsupported(self) -> None:
        refuse_if_set(self.unknown, REFUSED_KEYS)
        if self.stream and self.needs_ranking:
            raise RequestError("best_of: sequences cannot be streamed before they are ranked. Send n instead")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs: a stream has no place for them. Leave out stream")

    @property
    def ignored_keys(self) -> list[str]:
        keys = keys_to_report(self.unknown) + self.ineffective_keys
        if self.return_full_text:
            keys.append("return_full_text")
        return keys

    def framing(self, settings: Settings) -> Framing:
        if not self.stream:
            return "json"
        return "jsonlines" if settings.output_formatter == "jsonlines" else "sse"


class OpenAiRenderer(Renderer):
    """Wraps choices in OpenAI's envelope. A subclass renders the choices themselves."""

    ID_PREFIX: ClassVar[str]
    REPLY_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, parsed: ParsedRequest, model_info: ModelInfo, request_id: str) -> None:
        super().__init__(parsed, model_info, request_id)
        self._created = int(time.time())
        # With `lmi_compat`, an `inputs` body is rendered here too, for its output formatter.
        self._options = parsed.parameters if isinstance(parsed.parameters, OpenAiParameters) else OpenAiParameters()

    @staticmethod
    def render_error(error: RequestError) -> tuple[int, Any]:
        error_type = ERROR_TYPES.get(error.status, "server_error")
        code = OPENAI_CODE if isinstance(error, ContextOverflowError) else error.status
        details = {"message": in_openai_words(error), "type": error_type, "param": None, "code": code}
        return error.status, {"error": details}

    def render_reply(self, outputs: OutputGroups) -> Any:
        choices = [
            {"index": index, **self._render_choice(output)}
            for index, output in enumerate(self.requested_outputs(outputs))
        ]
        return {**self._envelope(self.REPLY_OBJECT, choices), "usage": _render_usage(outputs)}

    def render_delta(self, output: SequenceOutput, delta: Delta) -> list[Any]:
        usage = {"usage": None} if self._options.stream_options.include_usage else {}
        return [
            self._envelope(self.CHUNK_OBJECT, [{"index": output.index, **choice}]) | usage
            for choice in self._render_streamed_choices(output, delta)
        ]

    def render_stream_end(self, outputs: OutputGroups) -> list[Any]:
        records: list[Any] = []
        if self._options.stream_options.include_usage:
            records.append({**self._envelope(self.CHUNK_OBJECT, []), "usage": _render_usage(outputs)})
        if self.parsed.framing == "sse":
            records.append(END_OF_STREAM)
        return records

    @abstractmethod
    def render_logprobs(self, output: SequenceOutput) -> dict[str, Any] | None:
        """Return the `logprobs` of a whole choice, or None if the request did not ask for them."""

    @abstractmethod
    def _render_choice(self, output: SequenceOutput) -> dict[str, Any]:
        """Return a finished sequence's choice, without its index."""

    @abstractmethod
    def _render_streamed_choices(self, output: SequenceOutput, delta: Delta) -> list[dict[str, Any]]:
        """Return the choices for one delta, without their index. Each goes into a chunk of its own."""

    def _render_prompt_logprobs(self, output: SequenceOutput) -> dict[str, Any]:
        """Return vLLM's key `prompt_logprobs`, if the request asked for it. Nothing predicts the first token."""
        if self._options.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": [None, *map(self._render_candidates, output.prompt_tokens[1:])]}

    def _render_candidates(self, token: Token) -> dict[str, Any]:
        """Return a prompt's token and then its alternatives, by id. Its rank is known only if it is among them."""
        ranks = {candidate.id: rank for rank, candidate in enumerate(token.top_logprobs, start=1)}
        return {
            str(candidate.id): {
                "logprob": candidate.logprob,
                "rank": ranks.get(candidate.id),
                "decoded_token": self.model_info.vocabulary.token_text(candidate.id),
            }
            for candidate in (token, *token.top_logprobs)
        }

    def _envelope(self, object_type: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self.ID_PREFIX + self.request_id,
            "object": object_type,
            "created": self._created,
            "model": self._options.model or self.model_info.settings.model_name,
            "system_fingerprint": "djl-llm",  # TGI's client requires one
            "choices": choices,
        }


def render_finish_reason(output: SequenceOutput) -> str | None:
    """Return OpenAI's name for the reason that a sequence ended, or None if it has not."""
    if output.finish_reason == "eos_token" and output.tool_calls:
        return "tool_calls"
    return FINISH_REASONS[output.finish_reason]


def _render_usage(outputs: OutputGroups) -> dict[str, Any]:
    prompt_tokens = sum(group[0].prompt_length for group in outputs)
    # A prompt's other sequences reuse what its first one computed, so the smallest count is the true saving.
    cached_tokens = sum(min(output.cached_tokens for output in group) for group in outputs)
    completion_tokens = sum(output.token_count for group in outputs for output in group)
    reasoning_tokens = sum(output.reasoning_token_count for group in outputs for output in group)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }
