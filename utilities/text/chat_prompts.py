"""Write a conversation's prompt as the model was trained to read it, with its tools and past thoughts."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from utilities.errors import RequestError
from utilities.settings import Settings
from utilities.text.chat_templates import ChatTemplate, PromptEnd
from utilities.text.control_tokens import Escaper, find_control_tokens
from utilities.text.reasoning import REASONING_FORMATS, ReasoningFormat, detect_reasoning_format
from utilities.text.tool_formats import TOOL_FORMATS, ToolFormat, find_tool_format
from utilities.text.tool_history import MessageDict, fit_history, inline_history, write_instructions

logger = logging.getLogger(__name__)


class ChatPrompts:
    """A model's chat template, with the formats of thoughts and calls that go with it."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, settings: Settings) -> None:
        self.template = template
        source = template.source(with_tools=False) + template.source(with_tools=True)
        self._escaper = Escaper(() if settings.control_tokens_in_messages else find_control_tokens(tokenizer, source))
        self._tool_call_parser = settings.tool_call_parser
        _warn_if_unknown("tool_call_parser", settings.tool_call_parser, TOOL_FORMATS)
        self.reasoning_format = _choose_reasoning_format(settings.reasoning_parser, source, tokenizer)

    def tool_format(self) -> ToolFormat:
        tool_format, _ = find_tool_format(self.template.source(with_tools=True), self._tool_call_parser)
        return tool_format

    def write(
        self,
        messages: Sequence[MessageDict],
        field: str,
        tools: Sequence[MessageDict] = (),
        variables: Mapping[str, Any] | None = None,
        end: PromptEnd = "new_turn",
    ) -> str:
        """Return the prompt, in which control tokens that the client spelled are escaped."""
        messages = [self._with_thought_for_template(message) for message in self._escaper.escape(list(messages))]
        tools = self._escaper.escape(list(tools))
        variables = self._escaper.escape(dict(variables or {}))
        render = partial(self.template.render, field=field, variables=variables, end=end)

        source = self.template.source(with_tools=bool(tools))
        tool_format, template_knows_tools = find_tool_format(source, self._tool_call_parser)
        if template_knows_tools:
            fitted = fit_history(messages, tool_format, source)
            if not tools:
                return render(fitted)
            with suppress(RequestError):  # some fail on a schema that is valid, such as one with no `type`
                return render(fitted, tools=tools)

        messages = inline_history(messages, tool_format)
        if not tools:
            return render(messages)
        instructions = write_instructions(tools, tool_format)
        for index in _places_for_instructions(messages):
            instructed = messages[index] | {"content": f"{instructions}\n\n{messages[index]['content']}"}
            prompt = render([*messages[:index], instructed, *messages[index + 1 :]])
            if instructions in prompt:
                return prompt
        raise RequestError(f"tools: the model's chat template leaves out each of the {field} that could describe them")

    def _with_thought_for_template(self, message: MessageDict) -> MessageDict:
        """Return a message with its thought under the key that the template reads. Clients use two names for it."""
        thought = message.get("reasoning_content", message.get("reasoning"))
        if not (self.reasoning_format and thought and isinstance(thought, str)):
            return message
        if not self.reasoning_format.has_channels:
            return message | {"reasoning_content": thought}
        if message.get("tool_calls"):  # gpt-oss's template takes only one text before a call
            return message | {"thinking": f"{thought}\n\n{message['content']}".rstrip(), "content": ""}
        return message | {"thinking": thought}


def _places_for_instructions(messages: Sequence[MessageDict]) -> list[int]:
    """Return the messages to try putting the instructions in. Templates drop some, and may refuse a new one."""
    first_from_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    return list(dict.fromkeys([0, first_from_user, len(messages) - 1]))


def _choose_reasoning_format(parser_name: str | None, template: str, tokenizer: Tokenizer) -> ReasoningFormat | None:
    if parser_name == "none":
        return None
    for candidate in REASONING_FORMATS:
        if parser_name in candidate.parser_names:
            return candidate
    _warn_if_unknown("reasoning_parser", parser_name, REASONING_FORMATS)
    added_tokens = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    return detect_reasoning_format(template, added_tokens)


def _warn_if_unknown(option: str, name: str | None, formats: Sequence[ToolFormat | ReasoningFormat]) -> None:
    known = sorted({known_name for candidate in formats for known_name in candidate.parser_names})
    if name is not None and name not in known:
        logger.warning(
            "option.%s has no effect as %s, so the format is detected from the checkpoint. We know %s.",
            option,
            name,
            ", ".join(known),
        )
