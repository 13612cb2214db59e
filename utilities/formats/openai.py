"""What OpenAI's chat and completions share: the envelope, usage, the end of a stream, and errors."""

from __future__ import annotations

import time
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel

from utilities.errors import RequestError
from utilities.formats.base import Framing, ModelInfo, OutputGroups, ParsedRequest, SequenceOutput
from utilities.formats.parameters import Parameters, refuse_if_set, unheeded

FINISH_REASONS = {None: None, "length": "length", "eos_token": "stop", "stop_sequence": "stop"}
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
REFUSED = ("audio", "functions", "grammar", "suffix")
DONE = "[DONE]"


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class OpenAiParameters(Parameters):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class OpenAiRequest(ParsedRequest):
    ID_PREFIX: ClassVar[str]
    REPLY_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    parameters: OpenAiParameters
    model_info: ModelInfo
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    def _common_fields(cls, parameters: OpenAiParameters, model_info: ModelInfo) -> dict[str, Any]:
        refuse_if_set(parameters.unknown, REFUSED)
        if parameters.stream and parameters.ranks:
            raise RequestError("best_of: sequences cannot be streamed before they are ranked. Send n instead")
        framing: Framing = "jsonlines" if model_info.settings.output_formatter == "jsonlines" else "sse"
        ignored = unheeded(parameters.unknown) + parameters.without_effect
        return {
            "parameters": parameters.sampling_by_default(),
            "model_info": model_info,
            "keep_stop_string": bool(parameters.include_stop_str_in_output),
            "ignored": ignored + ["return_full_text"] * parameters.return_full_text,
            "framing": framing if parameters.stream else "json",
        }

    @classmethod
    def refusal(cls, error: RequestError) -> tuple[int, Any]:
        kind = ERROR_TYPES.get(error.status, "invalid_request_error" if error.status in (400, 413) else "server_error")
        return error.status, {"error": {"message": str(error), "type": kind, "param": None, "code": error.status}}

    def whole_reply(self, outputs: OutputGroups) -> Any:
        wanted = [output for group in outputs for output in group[: self.parameters.num_return_sequences]]
        choices = [{"index": index, **self._choice(output)} for index, output in enumerate(wanted)]
        return {**self._envelope(self.REPLY_OBJECT, choices), "usage": _usage(outputs)}

    def stream_records(self, index: int, output: SequenceOutput) -> list[Any]:
        usage = {"usage": None} if self.parameters.stream_options.include_usage else {}
        choices = self._streamed_choices(index, output)
        return [self._envelope(self.CHUNK_OBJECT, [{"index": index, **choice}]) | usage for choice in choices]

    def closing_records(self, outputs: OutputGroups) -> list[Any]:
        usage = {**self._envelope(self.CHUNK_OBJECT, []), "usage": _usage(outputs)}
        records: list[Any] = [usage] if self.parameters.stream_options.include_usage else []
        return [*records, DONE] if self.framing == "sse" else records

    @abstractmethod
    def _choice(self, output: SequenceOutput) -> dict[str, Any]: ...

    @abstractmethod
    def _streamed_choices(self, index: int, output: SequenceOutput) -> list[dict[str, Any]]: ...

    def _envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        model = self.parameters.model or self.model_info.settings.model_name
        return {
            "id": self.ID_PREFIX + self.id,
            "object": kind,
            "created": self.created,
            "model": model,
            "system_fingerprint": "djl-llm",  # TGI's client insists on one
            "choices": choices,
        }


def _usage(outputs: OutputGroups) -> dict[str, Any]:
    prompt = sum(group[0].prompt_length for group in outputs)
    cached = sum(min(output.cached_tokens for output in group) for group in outputs)  # the others shared that one's
    completion = sum(len(output.tokens) for group in outputs for output in group)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
