"""SageMaker JumpStart's formats: `text_inputs`, a bare prompt, and Llama 2's list of dialogs."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from utilities.errors import RequestError, validated
from utilities.formats.base import ModelInfo, OutputGroups, ParsedRequest, Prompt, listed_prompts, prompts_in
from utilities.formats.lmi import LmiParameters, LmiRequest
from utilities.formats.messages import Conversation, reply_in, with_turn_stops
from utilities.formats.parameters import Parameters
from utilities.types import Route


@dataclass(frozen=True, kw_only=True)
class JumpStartRequest(ParsedRequest):
    bare_prompt: bool
    nested: bool

    @classmethod
    def _parse(cls, body: str | Mapping[str, Any], model_info: ModelInfo, route: Route) -> JumpStartRequest:
        bare_prompt = isinstance(body, str)
        fields = {"text_inputs": body} if isinstance(body, str) else dict(body)
        prompt_field = "the body" if bare_prompt else "text_inputs"
        prompts = prompts_in(fields.pop("text_inputs"), prompt_field)
        if fields.pop("stream", None):
            raise RequestError('stream: a text_inputs request cannot stream. Send {"inputs": ..., "stream": true}')
        parameters = Parameters.parse(fields, return_full_text=model_info.settings.return_full_text)
        if parameters.unknown:  # as JumpStart's own handlers do
            valid = ", ".join(sorted([*Parameters.model_fields, *Parameters.SYNONYMS]))
            raise RequestError(
                f"Unknown keys {reprlib.repr(list(parameters.unknown))}. Beside text_inputs, use: {valid}"
            )
        if parameters.do_sample is False:  # as they also do, since greedy sequences would all be the same
            parameters = parameters.but(num_beams=max(parameters.num_beams, parameters.sequences_per_prompt))
        return cls(
            prompts=prompts,
            prompt_field=prompt_field,
            parameters=parameters,
            keep_stop_string=parameters.include_stop_str_in_output is not False,
            ignored=parameters.without_effect,
            bare_prompt=bare_prompt,
            nested=model_info.settings.jumpstart_reply == "nested",
        )

    def whole_reply(self, outputs: OutputGroups) -> Any:
        wanted, with_prompt = self.parameters.num_return_sequences, self.parameters.return_full_text
        texts = [[output.shown(with_prompt) for output in group[:wanted]] for group in outputs]
        if self.bare_prompt:
            reply = {"generated_text": texts[0][0]}
            return [reply] if self.nested else reply
        if self.nested:
            return [[{"generated_text": text} for text in group] for group in texts]
        return {"generated_texts": [text for group in texts for text in group]}


class Dialogs(BaseModel):
    inputs: list[Conversation]


class Dialog(BaseModel):
    inputs: Conversation


def holds_dialogs(inputs: Any) -> bool:
    first = inputs[0] if isinstance(inputs, list) and inputs else None
    return isinstance(first[0] if isinstance(first, list) and first else first, dict)


@dataclass(frozen=True, kw_only=True)
class DialogRequest(LmiRequest):
    default_new_tokens: int | None = 256

    @classmethod
    def _parameters(cls, given: Mapping[str, Any], model_info: ModelInfo) -> LmiParameters:
        parameters = LmiParameters.parse(given, prefix="parameters.")
        return with_turn_stops(parameters.sampling_by_default(), model_info.chat)

    @classmethod
    def _prompts(cls, inputs: Any, model_info: ModelInfo) -> list[Prompt]:
        if isinstance(inputs[0], dict):
            dialogs = [validated(Dialog, {"inputs": inputs}).inputs]
        else:
            dialogs = validated(Dialogs, {"inputs": listed_prompts(inputs, "inputs")}).inputs
        texts = [model_info.chat.render([message.for_template() for message in dialog], "inputs") for dialog in dialogs]
        return [Prompt(text, model_info.chat.has_special_tokens) for text in texts]

    def whole_reply(self, outputs: OutputGroups) -> Any:
        with_prompt, replies = self.parameters.return_full_text, []
        for output in (output for group in outputs for output in group[: self.parameters.num_return_sequences]):
            content = output.shown(with_prompt=True) if with_prompt else reply_in(output)
            details = {"details": self._details(output)} if self.details else {}
            replies.append({"generation": {"role": "assistant", "content": content}, **details})
        return replies
