"""Turn a conversation into a prompt: with the checkpoint's template, or else with its family's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jinja2

from utilities.errors import LoadError, RequestError
from utilities.settings import Settings
from utilities.system.files import read_text
from utilities.system.preparation import check_interrupted
from utilities.text.chat.conversation import Conversation

SANDBOX_HOOKS = ("getattr", "getitem", "call")
LIST_METHODS = ("append", "pop")  # which templates that were written for llama.cpp use, as Kimi's do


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
    template = turns.replace("NAMES", repr(names)) + "{% if add_generation_prompt %}" + assistant + ":{% endif %}"
    return ChatFormat(template, stops=(f"\n{user}:", f"\n{assistant}:"), has_special_tokens=False)


PLAIN = transcript(user="User", assistant="Assistant")
CHATML = ChatFormat(
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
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


def configured_template(settings: Settings, tokenizer: Any) -> str | None:
    """Return the Jinja source that `option.chat_template` holds or names, once it is known to compile."""
    file = settings.chat_template_file
    source = read_text(file) if file else settings.chat_template
    if source is None:
        return None
    if "{" not in source:
        raise LoadError(f"option.chat_template: {file} holds no Jinja template")
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], chat_template=source, tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise LoadError(f"option.chat_template: line {error.lineno}: {error.message}") from None
    except Exception:  # it compiled, and a template may refuse any conversation
        pass
    return source


class ChatTemplate:
    """The chat template that a service uses: the one in its options, or the checkpoint's, or else its family's."""

    def __init__(self, tokenizer: Any, family_default: ChatFormat, configured: str | None = None) -> None:
        self._tokenizer = tokenizer
        own_template = configured or tokenizer.chat_template
        self.is_family_default = not own_template
        self.stops = () if own_template else family_default.stops
        self.has_special_tokens = bool(own_template) or family_default.has_special_tokens
        template = own_template or family_default.template
        self._sources: Mapping[str, str] = template if isinstance(template, dict) else {"default": template}
        # A request's variables must not reach the arguments of apply_chat_template, such as the template itself.
        self._reserved_names = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}

    def with_source(self, source: str) -> ChatTemplate:
        """Return another template for the same tokenizer."""
        return ChatTemplate(self._tokenizer, PLAIN, source)

    def source(self, with_tools: bool) -> str:
        """Return the Jinja source. A checkpoint may have several named templates, with one for tool use."""
        if with_tools and self._sources.get("tool_use"):
            return self._sources["tool_use"]
        return self._sources.get("default") or next(iter(self._sources.values()))

    def render(self, conversation: Conversation) -> str:
        """Return what the template makes of a conversation as it is. `ChatPrompts` sees to it that nothing is lost."""
        if reserved := self._reserved_names.intersection(conversation.variables):
            raise RequestError(f"chat_template_kwargs: {min(reserved)} is not a variable that a request may set")
        source = self.source(with_tools=bool(conversation.tools))
        try:
            _prepare_sandbox(source)
            prompt: str = self._tokenizer.apply_chat_template(
                list(conversation.messages),
                tools=conversation.tools,
                documents=conversation.documents,
                chat_template=source,
                add_generation_prompt=conversation.end == "new_turn",
                continue_final_message=conversation.end == "inside_message",
                tokenize=False,
                **conversation.variables,
            )
        except Exception as error:  # a template can raise anything
            check_interrupted()
            raise RequestError(
                f"{conversation.messages_field}: the model's chat template refuses them: {error}"
            ) from None
        return prompt


def _prepare_sandbox(source: str) -> None:
    """Let a template keep lists, and have it check the deadline whenever it reads a field, calls or writes.

    Some templates take quadratic time. transformers caches each one, with a sandbox of its own.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template  # it imports torch

    sandbox = _compile_jinja_template(source).environment
    for name in SANDBOX_HOOKS:
        setattr(sandbox, name, partial(_check_and_call, getattr(type(sandbox), name), sandbox))
    sandbox.concat = lambda pieces: "".join(_check_and_call(str, piece) for piece in pieces)
    sandbox.is_safe_attribute = partial(_is_safe_attribute, sandbox)


def _is_safe_attribute(sandbox: Any, owner: Any, name: str, value: Any) -> bool:
    is_list_method = type(owner) is list and name in LIST_METHODS
    return is_list_method or type(sandbox).is_safe_attribute(sandbox, owner, name, value)


def _check_and_call(hook: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    check_interrupted()
    return hook(*arguments, **keywords)
