"""Write a conversation's prompt as the model was trained to read it, with its tools and past thoughts."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from utilities.errors import RequestError
from utilities.settings import Settings
from utilities.text.chat.conversation import IMAGE_PATTERN, Conversation, MarkedConversation, MessageDict
from utilities.text.chat.derived_formats import derive_reasoning_format, derive_tool_format
from utilities.text.chat.template_habits import TemplateAdapter, learn_adapter, learn_image_parts, reads_effort
from utilities.text.chat.templates import ChatTemplate
from utilities.text.control_tokens import ESCAPE, Escaper, find_control_tokens, find_tokens_that_text_can_become
from utilities.text.reasoning import REASONING_FORMATS, ReasoningFormat, detect_reasoning_format
from utilities.text.tokenizer import Vocabulary
from utilities.text.tools.formats import HERMES, TOOL_FORMATS, find_tool_format
from utilities.text.tools.tool_format import ToolFormat

TOOLS_VARIABLE = re.compile(r"\b(available_)?tools\b")

logger = logging.getLogger(__name__)


class ChatPrompts:
    """A model's chat template, with the formats of thoughts and calls that go with it.

    A vision model's processor may have a template of its own, which writes a conversation that has images if the
    tokenizer's has no place for them.
    """

    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        settings: Settings,
        image_placeholder: str = "",
        processors_template: str | None = None,
    ) -> None:
        self.template = template
        tokenizer = vocabulary.backend
        source = template.source(with_tools=False) + template.source(with_tools=True)
        self._escaper = Escaper(
            find_control_tokens(tokenizer, source + image_placeholder + (processors_template or ""))
        )
        # A normalizer can make such a token of text that does not spell it, so every prompt is then an escaped one.
        self._prompt_suffix = ESCAPE if find_tokens_that_text_can_become(tokenizer) else ""
        added = {token_id: token.content for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        added_tokens, end_tokens = set(added.values()), [added[each] for each in vocabulary.end_ids & added.keys()]
        self.reasoning_format = _choose_reasoning_format(settings.reasoning_parser, template, source, added_tokens)
        _warn_if_unknown("tool_call_parser", settings.tool_call_parser, TOOL_FORMATS)
        own_format = _choose_tool_format(
            settings.tool_call_parser, template, self.reasoning_format, added_tokens, end_tokens
        )
        self.tool_format = own_format or HERMES

        # For requests with and without tools, the adapters to try. A template that knows tools may still fail on a
        # schema that is valid, such as one with no `type`, and then we describe them ourselves.
        learn = cache(partial(learn_adapter, template, self.reasoning_format, self.tool_format))
        self._adapters: dict[bool, list[TemplateAdapter]] = {}
        for with_tools in (False, True):
            knows_tools = TOOLS_VARIABLE.search(template.source(with_tools)) is not None
            knows_calls = own_format and (knows_tools or own_format.openings[0] in template.source(with_tools))
            own = [learn(knows_calls=True, knows_tools=knows_tools, with_tools=with_tools)] if knows_calls else []
            adapters = [*own, learn(knows_calls=False, knows_tools=False, with_tools=False)]
            if image_placeholder:
                adapters = [learn_image_parts(adapter, image_placeholder) for adapter in adapters]
            self._adapters[with_tools] = adapters
        self.template_reads_effort = reads_effort(self._adapters[False][0])

        self._image_adapters: list[TemplateAdapter] = []  # to try first
        writes_images = "user" in self._adapters[False][0].image_parts.roles
        if processors_template and not (writes_images or settings.chat_template):
            adapter = learn_adapter(
                template.with_source(processors_template),
                self.reasoning_format,
                self.tool_format,
                knows_calls=False,
                knows_tools=False,
                with_tools=False,
            )
            self._image_adapters.append(learn_image_parts(adapter, image_placeholder))

    def write(self, conversation: Conversation) -> str:
        """Return a prompt that has all of the conversation, or raise an error that names what it would lack.

        Control tokens that the client spelled are escaped in it, and each image is still its mark.
        """
        escaped = replace(
            conversation,
            messages=list(map(self._escape_mentions, self._escaper.escape(list(conversation.messages)))),
            tools=self._escaper.escape(list(conversation.tools or ())) or None,
            documents=self._escaper.escape(list(conversation.documents or ())) or None,
            variables=self._escaper.escape(dict(conversation.variables)),
        )
        marked = MarkedConversation(escaped)
        adapters = self._adapters[bool(conversation.tools)]
        if self._image_adapters and any(IMAGE_PATTERN.search(message["content"]) for message in conversation.messages):
            adapters = self._image_adapters + adapters
        refusals = []
        for adapter in adapters:
            try:
                prompt = adapter.render(escaped)
                loss = marked.find_loss(adapter.render(marked.conversation))
            except RequestError as error:
                if error.status != 400:
                    raise
                loss = str(error)
            if loss is None:
                return prompt + self._prompt_suffix
            refusals.append(loss)
        raise RequestError(IMAGE_PATTERN.sub("", refusals[0].replace(ESCAPE, "")))  # a template may quote a message

    def _escape_mentions(self, message: MessageDict) -> MessageDict:
        """Escape each closing tag of a thought that an answer only mentions. Templates drop all that comes before one.

        The first tag does close a thought, unless the text opens none and has it after a space or a quotation mark.
        """
        thought_format, text = self.reasoning_format, message["content"]
        if thought_format is None or message["role"] != "assistant" or thought_format.closing not in text:
            return message
        before, closing, _ = text.partition(thought_format.closing)
        has_thought = before.lstrip().startswith(thought_format.opening) or not before.endswith(tuple(" `'\""))
        start = len(before + closing) if has_thought else 0
        return message | {"content": text[:start] + text[start:].replace(closing, closing[0] + ESCAPE + closing[1:])}


def _choose_reasoning_format(
    parser_name: str | None, template: ChatTemplate, source: str, added_tokens: Collection[str]
) -> ReasoningFormat | None:
    if parser_name == "none":
        return None
    for candidate in REASONING_FORMATS:
        if parser_name in candidate.parser_names:
            return candidate
    _warn_if_unknown("reasoning_parser", parser_name, REASONING_FORMATS)
    listed, derived = detect_reasoning_format(source, added_tokens), derive_reasoning_format(template)
    return listed if derived is None or (listed and listed.closing == derived.closing) else derived


def _choose_tool_format(
    parser_name: str | None,
    template: ChatTemplate,
    thought_format: ReasoningFormat | None,
    added_tokens: Collection[str],
    end_tokens: Collection[str],
) -> ToolFormat | None:
    """Return the format that the option names or the template shows, or None if the model must be taught one."""
    source = template.source(with_tools=True)
    found = find_tool_format(source, parser_name) or derive_tool_format(template, thought_format, end_tokens)
    if found is None or parser_name in found.parser_names or TOOLS_VARIABLE.search(source):
        return found
    # A distilled model has its teacher's template, but neither its tokens nor its training in calls.
    opening = found.openings[0]
    return None if opening in source and opening not in added_tokens else found


def _warn_if_unknown(option: str, name: str | None, formats: Sequence[ToolFormat | ReasoningFormat]) -> None:
    known = sorted({known_name for candidate in formats for known_name in candidate.parser_names})
    if name is not None and name not in known:
        logger.warning(
            "option.%s has no effect as %s, so the format is detected from the checkpoint. We know %s.",
            option,
            name,
            ", ".join(known),
        )
