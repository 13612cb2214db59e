"""JumpStart's Llama-2 chat form: LMI's request, with a list of dialogs as its `inputs`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from utilities.formats.lmi import LmiOrder, LmiParameters
from utilities.formats.messages import Conversation, reply_in, with_turn_stops
from utilities.formats.order import Answers, Prompt, Served, listed_prompts
from utilities.validation import validated


class Dialogs(BaseModel):
    inputs: list[Conversation]


class Dialog(BaseModel):
    inputs: Conversation


def holds_dialogs(inputs: Any) -> bool:
    first = inputs[0] if isinstance(inputs, list) and inputs else None
    return isinstance(first[0] if isinstance(first, list) and first else first, dict)


@dataclass(frozen=True, kw_only=True)
class DialogOrder(LmiOrder):
    default_new_tokens: int | None = 256

    @classmethod
    def _parameters(cls, given: Mapping[str, Any], served: Served) -> LmiParameters:
        parameters = LmiParameters.parse(given, prefix="parameters.")
        return with_turn_stops(parameters.sampling_by_default(), served.chat)

    @classmethod
    def _prompts(cls, inputs: Any, served: Served) -> list[Prompt]:
        if isinstance(inputs[0], dict):
            dialogs = [validated(Dialog, {"inputs": inputs}).inputs]
        else:
            dialogs = validated(Dialogs, {"inputs": listed_prompts(inputs, "inputs")}).inputs
        texts = [served.chat.render([message.for_template() for message in dialog], "inputs") for dialog in dialogs]
        return [Prompt(text, served.chat.has_special_tokens) for text in texts]

    def whole_reply(self, answers: Answers) -> Any:
        with_prompt, replies = self.parameters.return_full_text, []
        for answer in (answer for group in answers for answer in group[: self.parameters.num_return_sequences]):
            content = answer.shown(with_prompt=True) if with_prompt else reply_in(answer)
            details = {"details": self._details(answer)} if self.details else {}
            replies.append({"generation": {"role": "assistant", "content": content}, **details})
        return replies
