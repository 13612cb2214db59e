"""Turn a conversation into a prompt: with the checkpoint's template, or else with its family's."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from utilities.errors import RequestError


@dataclass(frozen=True)
class ChatFormat:
    """A family's chat template, for its checkpoints that have none of their own."""

    template: str
    stops: tuple[str, ...] = ()  # what ends a turn, for a model that has no token for that
    has_special_tokens: bool = True  # if not, the tokenizer adds its usual ones


def transcript(user: str, assistant: str) -> ChatFormat:
    """Return a format that writes each turn as a line `Name: text`, below the system message."""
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


class ChatTemplate:
    """The chat template that a service uses: the checkpoint's if it has one, or else its family's."""

    def __init__(self, tokenizer: Any, family_default: ChatFormat) -> None:
        self._tokenizer = tokenizer
        self.is_from_checkpoint = bool(tokenizer.chat_template)
        self.stops = () if self.is_from_checkpoint else family_default.stops
        self.has_special_tokens = self.is_from_checkpoint or family_default.has_special_tokens
        template = tokenizer.chat_template or family_default.template
        self._sources: Mapping[str, str] = template if isinstance(template, dict) else {"default": template}
        # A request's variables must not reach the arguments of apply_chat_template, such as the template itself.
        self._reserved_names = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}

    def source(self, with_tools: bool) -> str:
        """Return the Jinja source. A checkpoint may have several named templates, with one for tool use."""
        if with_tools and self._sources.get("tool_use"):
            return self._sources["tool_use"]
        return self._sources.get("default") or next(iter(self._sources.values()))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        field: str,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt, up to where the assistant's next turn begins. An error names the request's `field`."""
        if reserved := self._reserved_names.intersection(variables or ()):
            raise RequestError(f"chat_template_kwargs: {min(reserved)} is not a variable that a request may set")
        try:
            prompt: str = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self.source(with_tools=bool(tools)),
                add_generation_prompt=True,
                tokenize=False,
                **(variables or {}),
            )
        except Exception as error:  # a template can raise anything
            raise RequestError(f"{field}: the model's chat template refuses them: {error}") from None
        return prompt
