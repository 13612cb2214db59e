"""SageMaker JumpStart's three formats: `text_inputs`, a bare prompt, and Llama 2's list of dialogs."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from utilities.errors import RequestError, validated
from utilities.formats.base import Format, Renderer
from utilities.formats.chat_turn import ChatTurn
from utilities.formats.lmi import LmiBody, LmiParameters, LmiRenderer, build_lmi_request
from utilities.formats.messages import Conversation, with_turn_stops
from utilities.formats.outputs import OutputGroups
from utilities.formats.parameters import Parameters
from utilities.formats.request import ModelInfo, ParsedRequest, Prompt, check_prompt_count, parse_prompts
from utilities.types import Route

DEFAULT_NEW_TOKENS = 30
DEFAULT_DIALOG_NEW_TOKENS = 256


def parse_text_inputs(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    """Parse a body whose parameters stand beside `text_inputs`, at the top level."""
    values = dict(body)
    prompts = parse_prompts(values.pop("text_inputs"), "text_inputs")
    if values.pop("stream", None):
        raise RequestError('stream: a text_inputs request cannot stream. Send {"inputs": ..., "stream": true}')
    model_key = ["model"] if values.pop("model", None) else []  # `Format.parse` drops it if it names this model
    parsed = _build_request(prompts, "text_inputs", values, model_info)
    return replace(parsed, ignored=[*parsed.ignored, *model_key])


def parse_bare_prompt(body: str, model_info: ModelInfo, route: Route) -> ParsedRequest:
    return _build_request(parse_prompts(body, "the body"), "the body", {}, model_info)


def parse_jumpstart_parameters(values: Mapping[str, Any], prefix: str = "", **defaults: Any) -> Parameters:
    """Parse parameters by the rules of JumpStart's own handlers.

    They refuse unknown keys. Asked for several greedy sequences, which would all be the same, they search with beams.
    """
    parameters = Parameters.parse(values, prefix, **defaults)
    if parameters.unknown:
        place = f"In {prefix.rstrip('.')}" if prefix else "Beside text_inputs"
        valid = ", ".join(sorted([*Parameters.model_fields, *Parameters.SYNONYMS]))
        raise RequestError(f"Unknown keys {reprlib.repr(list(parameters.unknown))}. {place}, use: {valid}")
    if parameters.do_sample is False and parameters.sequences_per_prompt > parameters.num_beams:
        return parameters.updated(num_beams=parameters.sequences_per_prompt)
    return parameters


def _build_request(
    prompts: Sequence[Prompt], prompt_field: str, values: Mapping[str, Any], model_info: ModelInfo
) -> ParsedRequest:
    parameters = parse_jumpstart_parameters(values, return_full_text=model_info.settings.return_full_text)
    return ParsedRequest(
        prompts=prompts,
        parameters=parameters,
        default_new_tokens=DEFAULT_NEW_TOKENS,
        keep_stop_string=parameters.include_stop_str_in_output is not False,
        echo_prompt=parameters.return_full_text,
        reply_as_list=model_info.settings.jumpstart_reply == "nested",
        prompt_field=prompt_field,
        ignored=parameters.ineffective_keys,
    )


class TextInputsRenderer(Renderer):
    """Writes one list of sequences per prompt, or all their texts under `generated_texts`."""

    def render_reply(self, outputs: OutputGroups) -> Any:
        with_prompt = self.parsed.echo_prompt
        if not self.parsed.reply_as_list:
            return {"generated_texts": [output.raw_text(with_prompt) for output in self.requested_outputs(outputs)]}
        count = self.parameters.num_return_sequences
        return [[{"generated_text": output.raw_text(with_prompt)} for output in group[:count]] for group in outputs]


class BarePromptRenderer(Renderer):
    def render_reply(self, outputs: OutputGroups) -> Any:
        reply = {"generated_text": outputs[0][0].raw_text(self.parsed.echo_prompt)}
        return [reply] if self.parsed.reply_as_list else reply


class OneDialog(BaseModel):
    inputs: Conversation


class SeveralDialogs(BaseModel):
    inputs: list[Conversation] = Field(fail_fast=True)


def holds_dialogs(inputs: Any) -> bool:
    """Return whether `inputs` is a list of messages or a list of such lists, judging by its first element."""
    if not (isinstance(inputs, list) and inputs):
        return False
    first = inputs[0]
    if isinstance(first, list) and first:
        first = first[0]
    return isinstance(first, dict)


def parse_dialogs(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    """Parse an LMI body whose `inputs` are conversations. Unlike LMI's prompts, they are sampled by default."""
    lmi_body = LmiBody.parse(body)
    parameters = LmiParameters.parse(lmi_body.parameters, prefix="parameters.").with_sampling_by_default()
    parameters = with_turn_stops(parameters, model_info.chat_template)
    prompts = _apply_chat_template(lmi_body.inputs, model_info)
    parsed = build_lmi_request(
        lmi_body, parameters, prompts, model_info, route, default_new_tokens=DEFAULT_DIALOG_NEW_TOKENS
    )
    return replace(parsed, is_chat_turn=True)


def _apply_chat_template(inputs: list[Any], model_info: ModelInfo) -> list[Prompt]:
    if isinstance(inputs[0], dict):
        dialogs = [validated(OneDialog, {"inputs": inputs}).inputs]
    else:
        check_prompt_count(inputs, "inputs")
        dialogs = validated(SeveralDialogs, {"inputs": inputs}).inputs
    return [ChatTurn(messages=dialog, messages_field="inputs").write_prompt(model_info) for dialog in dialogs]


class DialogRenderer(LmiRenderer):
    """Writes each sequence as the assistant's message. A stream is the same as LMI's."""

    def render_reply(self, outputs: OutputGroups) -> Any:
        replies = []
        for output in self.requested_outputs(outputs):
            content = output.raw_text(with_prompt=True) if self.parsed.echo_prompt else output.text
            reply: dict[str, Any] = {"generation": {"role": "assistant", "content": content}}
            if self.parameters.needs_details:
                reply["details"] = self._render_details(output)
            replies.append(reply)
        return replies


JUMPSTART = Format(parse_text_inputs, TextInputsRenderer)
BARE_PROMPT = Format(parse_bare_prompt, BarePromptRenderer)
DIALOGS = Format(parse_dialogs, DialogRenderer)
