"""LMI: `inputs` with `parameters`, answered by an object or by one JSON line per token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from utilities.errors import RequestError, validated
from utilities.formats.base import Framing, ModelInfo, OutputGroups, ParsedRequest, Prompt, SequenceOutput, prompts_in
from utilities.formats.parameters import Integer, Parameters, refuse_if_set, unheeded
from utilities.formats.structured_output import grammar_of
from utilities.types import Route, Token

Self = TypeVar("Self", bound="LmiRequest")

REFUSED = ("adapter_id", "grammar", "response_format", "watermark")


class Envelope(BaseModel):
    model_config = ConfigDict(extra="allow")

    parameters: dict[str, Any] = {}
    stream: bool | None = None
    adapters: str | list[str] | None = None


class LmiParameters(Parameters):
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Integer = Field(0, ge=0, le=20)
    grammar: dict[str, Any] | None = None
    stream: bool | None = None  # older LMI clients put it here


@dataclass(frozen=True, kw_only=True)
class LmiRequest(ParsedRequest):
    STREAM_FRAMING: ClassVar[Framing] = "jsonlines"
    LISTED: ClassVar[bool] = False
    KEEPS_STOP_STRING: ClassVar[bool] = False

    details: bool
    listed: bool

    @classmethod
    def _parse(cls: type[Self], body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> Self:
        settings = model_info.settings
        envelope = validated(Envelope, {key: body[key] for key in body if key != "inputs" and body[key] is not None})
        parameters = cls._parameters(envelope.parameters, model_info)
        prompts = cls._prompts(body["inputs"], model_info)
        unknown = {**(envelope.model_extra or {}), **parameters.unknown}
        refuse_if_set(unknown, REFUSED)

        asked = {"generate": False, "generate_stream": True}.get(route, envelope.stream or parameters.stream)
        sequences = len(prompts) * parameters.sequences_per_prompt
        if asked and sequences > 1:
            raise RequestError(f"stream: a stream carries 1 sequence, and this request makes {sequences}")
        # As in LMI, the option also decides for a body that does not say, which is what LangChain streams with.
        unsaid = asked is None and envelope.stream is None and sequences == 1
        framing = settings.output_formatter or (cls.STREAM_FRAMING if asked else "json")
        if not (asked or unsaid):
            framing = "json"

        details = parameters.details or parameters.decoder_input_details or parameters.top_n_tokens > 0
        details |= parameters.num_return_sequences > 1  # the others have nowhere else to go
        keep = parameters.include_stop_str_in_output
        listed = cls.LISTED if settings.reply_shape is None else settings.reply_shape == "list"
        parsed = cls(
            prompts=prompts,
            prompt_field="inputs",
            parameters=parameters,
            keep_stop_string=cls.KEEPS_STOP_STRING if keep is None else keep,
            ignored=unheeded(unknown) + parameters.without_effect,
            framing=framing,
            logprobs=parameters.top_n_tokens if details or framing != "json" else None,
            scores_prompts=parameters.decoder_input_details,
            grammar=grammar_of(parameters.grammar, "parameters.grammar", model_info.vocabulary),
            details=details,
            listed=isinstance(body["inputs"], list) or (listed and route != "generate"),
        ).with_adapter(envelope.adapters)
        return replace(parsed, ignored=[*parsed.ignored, "stream"]) if asked and framing == "json" else parsed

    @classmethod
    def _parameters(cls, given: Mapping[str, Any], model_info: ModelInfo) -> LmiParameters:
        return LmiParameters.parse(given, prefix="parameters.", return_full_text=model_info.settings.return_full_text)

    @classmethod
    def _prompts(cls, inputs: Any, model_info: ModelInfo) -> list[Prompt]:
        return prompts_in(inputs, "inputs")

    def whole_reply(self, outputs: OutputGroups) -> Any:
        replies = [self._reply(first, others) for first, *others in outputs]
        return replies if self.listed else replies[0]

    def stream_records(self, index: int, output: SequenceOutput) -> list[Any]:
        token = output.tokens[-1]
        record: dict[str, Any] = {"token": self._token(token)}
        if token.top_logprobs:
            record["top_tokens"] = self._tokens(token.top_logprobs)
        if output.finish_reason:
            record["generated_text"] = output.shown(self.parameters.return_full_text)
            if self.details:
                record["details"] = self._summary(output) | self._about_the_prompt(output)
        return [record]

    def _reply(self, output: SequenceOutput, others: Sequence[SequenceOutput]) -> dict[str, Any]:
        with_prompt = self.parameters.return_full_text
        reply: dict[str, Any] = {"generated_text": output.shown(with_prompt)}
        if self.details:
            reply["details"] = self._details(output) | self._about_the_prompt(output)
        if self.details and others:
            reply["details"]["best_of_sequences"] = [
                {"generated_text": other.shown(with_prompt), **self._details(other)} for other in others
            ]
        return reply

    def _details(self, output: SequenceOutput) -> dict[str, Any]:
        details = {**self._summary(output), "tokens": self._tokens(output.tokens)}
        if self.logprobs:
            details["top_tokens"] = [self._tokens(token.top_logprobs) for token in output.tokens]
        return details

    def _summary(self, output: SequenceOutput) -> dict[str, Any]:
        summary: dict[str, Any] = {"finish_reason": output.finish_reason, "generated_tokens": len(output.tokens)}
        return summary | {"prefill": self._tokens(output.prompt_tokens)} if self.scores_prompts else summary

    def _about_the_prompt(self, output: SequenceOutput) -> dict[str, Any]:
        return {"inputs": output.prompt}

    def _tokens(self, tokens: Sequence[Token]) -> list[dict[str, Any]]:
        return [self._token(token) for token in tokens]

    def _token(self, token: Token) -> dict[str, Any]:
        return {"id": token.id, "text": token.text, "log_prob": token.logprob, "special_token": token.special}
