"""LMI: `inputs` with `parameters`, answered by an object or by one JSON line per token."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from utilities.errors import RequestError
from utilities.formats.order import Answer, Order, prompts_in
from utilities.formats.parameters import Integer, Parameters
from utilities.generation import Token
from utilities.validation import describe

# Answering without these would pass for having honoured them, so they are refused rather than reported.
REFUSED = ("adapters", "adapter_id", "grammar", "response_format", "watermark")


class Envelope(BaseModel):
    model_config = ConfigDict(extra="allow")

    parameters: dict[str, Any] = {}
    stream: bool = False


class LmiParameters(Parameters):
    details: bool = False
    top_n_tokens: Integer = Field(0, ge=0, le=20)
    best_of: Integer = Field(1, ge=1)
    stream: bool = False  # older LMI clients put it here


@dataclass(frozen=True, kw_only=True)
class LmiOrder(Order):
    details: bool
    listed: bool  # `inputs` was a list, so the reply is one

    def whole_reply(self, answers: Sequence[Sequence[Answer]]) -> Any:
        replies = [self._reply(first, others) for first, *others in answers]
        return replies if self.listed else replies[0]

    def stream_record(self, answer: Answer) -> Any:
        token = answer.tokens[-1]
        record: dict[str, Any] = {"token": _token(token)}
        if token.likeliest:
            record["top_tokens"] = [_token(other) for other in token.likeliest]
        if answer.finish_reason:
            record["generated_text"] = answer.text(self.parameters.return_full_text)
            if self.details:
                record["details"] = {**_summary(answer), "inputs": answer.prompt}
        return record

    def _reply(self, answer: Answer, others: Sequence[Answer]) -> dict[str, Any]:
        with_prompt = self.parameters.return_full_text
        reply: dict[str, Any] = {"generated_text": answer.text(with_prompt)}
        if self.details:
            reply["details"] = {**self._details(answer), "inputs": answer.prompt}
        if others:
            reply["details"]["best_of_sequences"] = [
                {"generated_text": other.text(with_prompt), **self._details(other)} for other in others
            ]
        return reply

    def _details(self, answer: Answer) -> dict[str, Any]:
        details = {**_summary(answer), "tokens": [_token(token) for token in answer.tokens]}
        if self.logprobs:
            details["top_tokens"] = [[_token(other) for other in token.likeliest] for token in answer.tokens]
        return details


def parse(body: Mapping[str, Any]) -> LmiOrder:
    prompts = prompts_in(body["inputs"], "inputs")
    try:
        envelope = Envelope.model_validate(
            {key: body[key] for key in body if key != "inputs" and body[key] is not None}
        )
    except ValidationError as error:
        raise RequestError(describe(error)) from None
    parameters = LmiParameters.parse(envelope.parameters, prefix="parameters.")
    unknown = {**(envelope.model_extra or {}), **parameters.unknown}
    for key in REFUSED:
        if unknown.get(key):
            raise RequestError(f"{key}: not supported, got {reprlib.repr(unknown[key])}")

    if parameters.best_of > parameters.num_return_sequences:
        raise RequestError("parameters.best_of: should not exceed num_return_sequences. Ranking is not supported")
    stream = envelope.stream or parameters.stream
    if stream and (sequences := len(prompts) * parameters.num_return_sequences) > 1:
        raise RequestError(f"stream: a stream carries 1 sequence, and this request makes {sequences}")

    details = parameters.details or parameters.top_n_tokens > 0 or parameters.num_return_sequences > 1
    return LmiOrder(
        prompts=prompts,
        prompt_field="inputs",
        parameters=parameters,
        keep_stop_string=bool(parameters.include_stop_str_in_output),
        ignored=[key for key, value in unknown.items() if value is not False] + parameters.beam_settings,
        logprobs=parameters.top_n_tokens if details or stream else None,
        stream=stream,
        details=details,
        listed=isinstance(body["inputs"], list),
    )


def _summary(answer: Answer) -> dict[str, Any]:
    return {"finish_reason": answer.finish_reason, "generated_tokens": len(answer.tokens)}


def _token(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "log_prob": token.logprob, "special_token": token.special}
