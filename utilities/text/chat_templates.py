"""Turn a conversation into a prompt: with the checkpoint's template, or else with its family's."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from utilities.errors import RequestError


@dataclass(frozen=True)
class ChatFormat:
    template: str
    stops: tuple[str, ...] = ()  # what ends a turn, for a model that has no token for that
    has_special_tokens: bool = True  # if not, the tokenizer adds its usual ones


def transcript(user: str, assistant: str) -> ChatFormat:
    """One `Name: text` after another, below the system message."""
    names = {"system": "", "user": f"{user}: ", "assistant": f"{assistant}: "}
    turns = "{% for message in messages %}{{ NAMES[message.role] + message.content + '\\n' }}{% endfor %}"
    template = turns.replace("NAMES", repr(names)) + f"{assistant}:"
    return ChatFormat(template, stops=(f"\n{user}:", f"\n{assistant}:"), has_special_tokens=False)


PLAIN = transcript(user="User", assistant="Assistant")
CHATML = ChatFormat(
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}",
    stops=("<|im_end|>",),
)
LLAMA_2 = ChatFormat(
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ ' ' + message.content | trim + ' ' + eos_token }}"
    "{% else %}"
    "{% if loop.first or loop.previtem.role != 'system' %}{{ bos_token }}{{ '[INST] ' }}{% endif %}"
    "{% if message.role == 'system' %}<<SYS>>\n{{ message.content }}\n<</SYS>>\n\n"
    "{% else %}{{ message.content | trim }} [/INST]{% endif %}"
    "{% endif %}"
    "{% endfor %}"
)


class Chat:
    def __init__(self, tokenizer: Any, family_default: ChatFormat) -> None:
        self._tokenizer = tokenizer
        own = tokenizer.chat_template
        self._templates: Mapping[str, str] = (
            own if isinstance(own, dict) else {"default": own or family_default.template}
        )
        self.stops = () if own else family_default.stops
        self.is_the_checkpoints = bool(own)
        self.has_special_tokens = bool(own) or family_default.has_special_tokens
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}

    def template(self, with_tools: bool) -> str:
        named = self._templates.get("tool_use") if with_tools else None
        return named or self._templates.get("default") or next(iter(self._templates.values()))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        field: str,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt, up to where the assistant's next turn begins."""
        if reserved := self._reserved.intersection(variables or ()):
            raise RequestError(f"chat_template_kwargs: {min(reserved)} is not a variable that a request may set")
        try:
            prompt: str = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self.template(with_tools=bool(tools)),
                add_generation_prompt=True,
                tokenize=False,
                **(variables or {}),
            )
        except Exception as error:  # a template can raise anything
            raise RequestError(f"{field}: the model's chat template refuses them: {error}") from None
        return prompt
