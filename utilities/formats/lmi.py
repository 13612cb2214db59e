"""LMI's format: `inputs` with `parameters`, answered by an object or by one JSON line per token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from utilities.errors import RequestError, validated
from utilities.formats.base import Format, Renderer
from utilities.formats.callers import without_caller_keys
from utilities.formats.outputs import Delta, OutputGroups, SequenceOutput
from utilities.formats.overflow import in_tgi_words
from utilities.formats.parameters import AdapterNames, Integer, keys_to_report, refuse_if_set
from utilities.formats.request import Framing, ModelInfo, ParsedRequest, Prompt, parse_prompts
from utilities.formats.structured_output import StructuredParameters, response_format_rule
from utilities.types import MAX_TOP_LOGPROBS, Route, Token

DEFAULT_NEW_TOKENS = 30
REFUSED_KEYS = ("adapter_id", "grammar", "response_format", "watermark")
ROUTE_STREAMS = {"generate": False, "generate_stream": True}  # on these routes the URL overrides the body


class LmiBody(BaseModel):
    """The top level of a body, which TGI's format and JumpStart's dialogs share."""

    model_config = ConfigDict(extra="allow")

    inputs: Any
    parameters: dict[str, Any] = {}
    stream: bool | None = None
    adapters: AdapterNames | None = None

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> LmiBody:
        return validated(cls, {key: value for key, value in body.items() if value is not None})


class LmiParameters(StructuredParameters):
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    grammar: dict[str, Any] | None = None
    stream: bool | None = None  # older LMI clients put it here
    # vLLM's counterparts of `top_n_tokens` and `decoder_input_details`. `true` counts as 1.
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @field_validator("logprobs", "prompt_logprobs", mode="before")
    @classmethod
    def _read_false_as_absent(cls, value: Any) -> Any:
        return None if value is False else value

    @property
    def scores_prompt(self) -> bool:
        return self.decoder_input_details or self.prompt_logprobs is not None

    @property
    def alternatives(self) -> int:
        """How many of each step's most likely tokens the reply lists."""
        return self.top_n_tokens or self.logprobs or 0

    @property
    def needs_details(self) -> bool:
        """Whether the reply has `details`, which is also the only place for sequences beyond the first."""
        wants_logprobs = self.scores_prompt or self.top_n_tokens > 0 or self.logprobs is not None
        return self.details or wants_logprobs or self.num_return_sequences > 1

    def _rules(self, prefix: str) -> Iterator[tuple[str | None, str]]:
        yield response_format_rule(self.grammar, f"{prefix}grammar"), f"{prefix}grammar"
        yield from super()._rules(prefix)


def parse_lmi(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    lmi_body = LmiBody.parse(body)
    parameters = LmiParameters.parse(
        lmi_body.parameters, prefix="parameters.", return_full_text=model_info.settings.return_full_text
    )
    parsed = build_lmi_request(lmi_body, parameters, parse_prompts(lmi_body.inputs, "inputs"), model_info, route)
    return replace(parsed, quotes_prompt=parameters.needs_details)


def build_lmi_request(
    body: LmiBody,
    parameters: LmiParameters,
    prompts: Sequence[Prompt],
    model_info: ModelInfo,
    route: Route,
    *,
    default_new_tokens: int = DEFAULT_NEW_TOKENS,
    default_stream_framing: Framing = "jsonlines",
    default_reply_shape: str = "object",
    keeps_stop_string_by_default: bool = False,
) -> ParsedRequest:
    """Finish parsing an `inputs` body. The keyword arguments are the defaults in which LMI's relatives differ."""
    settings = model_info.settings
    unknown = without_caller_keys(body.model_extra or {}) | parameters.unknown
    refuse_if_set(unknown, REFUSED_KEYS)
    ignored = keys_to_report(unknown) + parameters.ineffective_keys

    wants_stream = ROUTE_STREAMS.get(route, body.stream or parameters.stream)
    sequence_count = len(prompts) * parameters.sequences_per_prompt
    framing: Framing = "json"
    if wants_stream:
        if sequence_count > 1:
            raise RequestError(f"stream: a stream carries 1 sequence, and this request makes {sequence_count}")
        framing = settings.output_formatter or default_stream_framing
        if framing == "json":
            ignored.append("stream")
    elif wants_stream is None and body.stream is None and sequence_count == 1:
        # As in LMI's rolling batch, the option also decides for a body that does not say. LangChain streams this way.
        framing = settings.output_formatter or "json"

    keep_stop_string = parameters.include_stop_str_in_output
    if keep_stop_string is None:
        keep_stop_string = keeps_stop_string_by_default
    always_a_list = (settings.reply_shape or default_reply_shape) == "list" and route != "generate"
    reports_tokens = parameters.needs_details or framing != "json"
    return ParsedRequest(
        prompts=prompts,
        parameters=parameters,
        default_new_tokens=default_new_tokens,
        keep_stop_string=keep_stop_string,
        logprobs=parameters.alternatives if reports_tokens else None,
        prompt_logprobs=0 if parameters.scores_prompt else None,  # `prefill` has no place for alternatives
        grammar=parameters.compile_grammar(model_info.vocabulary, prefix="parameters."),
        adapters=body.adapters or (),
        framing=framing,
        echo_prompt=parameters.return_full_text,
        reply_as_list=always_a_list or isinstance(body.inputs, list),
        prompt_field="inputs",
        ignored=ignored,
    )


class LmiRenderer(Renderer):
    """Writes `generated_text` with optional `details`, or a stream of one record per token."""

    parameters: LmiParameters

    @staticmethod
    def render_error(error: RequestError) -> tuple[int, Any]:
        return Renderer.render_error(RequestError(in_tgi_words(error), error.status))

    def render_reply(self, outputs: OutputGroups) -> Any:
        replies = [self._render_group(best, others) for best, *others in outputs]
        return replies if self.parsed.reply_as_list else replies[0]

    def render_delta(self, output: SequenceOutput, delta: Delta) -> list[Any]:
        record: dict[str, Any] = {"token": self._render_token(delta.token)}
        if delta.token.top_logprobs:
            record["top_tokens"] = self._render_tokens(delta.token.top_logprobs)
        if delta.finish_reason:
            record["generated_text"] = output.raw_text(self.parsed.echo_prompt)
            if self.parameters.needs_details:
                record["details"] = self._render_summary(output) | self._render_prompt_details(output)
        return [record]

    def _render_group(self, best: SequenceOutput, others: Sequence[SequenceOutput]) -> dict[str, Any]:
        """Return the reply to one prompt."""
        with_prompt = self.parsed.echo_prompt
        reply: dict[str, Any] = {"generated_text": best.raw_text(with_prompt)}
        if self.parameters.needs_details:
            reply["details"] = self._render_details(best) | self._render_prompt_details(best)
            if others:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": other.raw_text(with_prompt), **self._render_details(other)} for other in others
                ]
        return reply

    def _render_details(self, output: SequenceOutput) -> dict[str, Any]:
        details = {**self._render_summary(output), "tokens": self._render_tokens(output.tokens)}
        if self.parsed.logprobs:
            details["top_tokens"] = [self._render_tokens(token.top_logprobs) for token in output.tokens]
        return details

    def _render_summary(self, output: SequenceOutput) -> dict[str, Any]:
        """Return the part of `details` that a stream's last record has too."""
        summary: dict[str, Any] = {"finish_reason": output.finish_reason, "generated_tokens": output.token_count}
        if self.parsed.scores_prompts:
            summary["prefill"] = self._render_tokens(output.prompt_tokens)
        return summary

    def _render_prompt_details(self, output: SequenceOutput) -> dict[str, Any]:
        return {"inputs": output.prompt}

    def _render_tokens(self, tokens: Sequence[Token]) -> list[dict[str, Any]]:
        return [self._render_token(token) for token in tokens]

    def _render_token(self, token: Token) -> dict[str, Any]:
        return {"id": token.id, "text": token.text, "log_prob": token.logprob, "special_token": token.special}


LMI = Format(parse_lmi, LmiRenderer)
