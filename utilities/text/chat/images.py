"""Carry a conversation's images through the rewrites and the chat template.

An image is a mark in its message's text, so every rewrite of text keeps it. For each role whose images the template
writes, the marks become parts at the last moment, and the placeholders that come out become marks again. Any other mark
goes through the template as text. Either way, the prompt has each image's mark where its tokens belong.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from utilities.errors import RequestError
from utilities.text.chat.conversation import IMAGE_PATTERN, Conversation, MessageDict
from utilities.text.chat.templates import ChatTemplate
from utilities.text.control_tokens import ESCAPE, MAX_TOKEN_LENGTH

UNCLOSED_TAG = re.compile(r"[<\[](?=[^\s<>\[\]]*\s*\Z)")


class ImageParts(NamedTuple):
    """How a template takes images: as parts of some roles' messages, for each of which it writes a placeholder."""

    placeholder: str = ""
    roles: Collection[str] = ()

    def render(self, conversation: Conversation, template: ChatTemplate) -> str:
        marks: list[str] = []
        messages = [_with_parts(each, marks) if each["role"] in self.roles else each for each in conversation.messages]
        prompt = template.render(replace(conversation, messages=messages))
        if not marks:
            return prompt
        first, *rest = prompt.split(self.placeholder)
        if len(rest) != len(marks):
            raise RequestError(
                f"{conversation.messages_field}: the model's chat template writes {len(rest)} images for {len(marks)}"
            )
        return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))


def _with_parts(message: MessageDict, marks: list[str]) -> MessageDict:
    """Return the message with a part for each of its images, if it has any, and add their marks to `marks`."""
    content = message["content"]
    given: Sequence[MessageDict] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not any(IMAGE_PATTERN.search(part.get("text", "")) for part in given):
        return message
    parts = []
    for part in given:
        if part["type"] != "text":
            parts.append(part)
            continue
        for piece in filter(None, IMAGE_PATTERN.split(part["text"])):
            if IMAGE_PATTERN.fullmatch(piece):
                marks.append(piece)
                parts.append({"type": "image"})
            else:
                parts.append({"type": "text", "text": _without_open_end(piece)})
    return message | {"content": parts}


def _without_open_end(text: str) -> str:
    """Escape a text that ends in the start of a tag. A template may join it to the next, and make a control token."""
    unclosed = UNCLOSED_TAG.search(text, max(len(text.rstrip()) - MAX_TOKEN_LENGTH, 0))
    return text[: unclosed.end()] + ESCAPE + text[unclosed.end() :] if unclosed else text
