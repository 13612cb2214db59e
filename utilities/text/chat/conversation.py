"""A conversation on its way to a chat template, and the marks that show whether all of it comes out.

A template is a program that may skip any message. To find out, we render a copy in which each piece of text has a
mark of its own, and look for the marks in the result.
"""

from __future__ import annotations

import re
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeAlias

MessageDict: TypeAlias = dict[str, Any]
# Where a prompt ends: at the start of the assistant's turn, after the last message, or in that message's text.
PromptEnd: TypeAlias = Literal["new_turn", "after_message", "inside_message"]

# No client can know these, and digits come through whatever a template does to a string.
MARK, IMAGE, IN_PLACE, BEFORE_CALL = (f"{secrets.randbelow(10**16):016}" for _ in range(4))
IMAGE_PATTERN = re.compile(rf"({IMAGE}\d{{8}})")
MARK_PATTERN = re.compile(rf"(?:{MARK}|{IMAGE})\d{{8}}")
SEALED_PATTERN = re.compile(rf"({IN_PLACE}|{BEFORE_CALL})(\w*?)\1")
MAX_OPENING_DISTANCE = 64  # from the marker that opens a call to its function's name


@dataclass(frozen=True)
class Conversation:
    """All that a chat template is given."""

    messages: Sequence[MessageDict]
    tools: Sequence[MessageDict] | None = None
    documents: Sequence[MessageDict] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    end: PromptEnd = "new_turn"
    messages_field: str = "messages"  # where they were in the body, for error messages


class MarkedConversation:
    """A copy of a conversation with a mark on each text, call, tool and document.

    Thoughts have none, since templates drop those of old turns on purpose.
    """

    def __init__(self, original: Conversation) -> None:
        self._field = original.messages_field
        self._pieces: dict[str, tuple[str, str]] = {}  # for each mark, the request's field and what it is on
        self._role_counts: Counter[str] = Counter()
        self.conversation = replace(
            original,
            messages=[self._mark_message(message) for message in original.messages],
            tools=[self._mark_tool(tool) for tool in original.tools or ()] or None,
            documents=[self._mark_document(*pair) for pair in enumerate(original.documents or (), 1)] or None,
        )

    def find_loss(self, prompt: str) -> str | None:
        """Return an error message that names the first piece which the copy's prompt lacks, or None if it has all."""
        found = set(MARK_PATTERN.findall(prompt))
        for mark, (field_name, piece) in self._pieces.items():
            if mark not in found:
                return f"{field_name}: the model's chat template leaves out {piece}"
        return None

    def _new_mark(self, field_name: str, piece: str) -> str:
        mark = f"{MARK}{len(self._pieces):08}"
        self._pieces[mark] = field_name, piece
        return mark

    def _mark_message(self, message: MessageDict) -> MessageDict:
        role = message["role"]
        self._role_counts[role] += 1
        name = f"{role} message {self._role_counts[role]}"
        marked = dict(message)
        if message["content"].strip():
            new_mark = partial(self._new_mark, self._field, f"the text of {name}")
            start = "" if role == "assistant" else new_mark()  # the assistant's text may begin with a thought
            marked["content"] = start + message["content"] + new_mark()
        for mark in IMAGE_PATTERN.findall(message["content"]):
            self._pieces[mark] = self._field, f"an image in {name}"
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_call(call, name) for call in calls]
        return marked

    def _mark_call(self, call: MessageDict, message_name: str) -> MessageDict:
        mark = self._new_mark(self._field, f"a call in {message_name}")
        arguments = call["function"]["arguments"]
        marked = {**arguments, mark: mark} if isinstance(arguments, dict) else f"{arguments}{mark}"
        return with_function(call, arguments=marked)

    def _mark_tool(self, tool: MessageDict) -> MessageDict:
        name = tool["function"]["name"]
        return with_function(tool, name=name + self._new_mark("tools", f"the function {name}"))

    def _mark_document(self, number: int, document: MessageDict) -> MessageDict:
        return document | {
            key: f"{value}{self._new_mark('documents', f'document {number}, or a part of it')}"
            for key, value in document.items()
            if key != "doc_id"  # templates may number the documents themselves
        }


def image_mark(index: int) -> str:
    """Return the word that stands for one of a conversation's images, in its message's text and then in the prompt."""
    return f"{IMAGE}{index:08}"


def with_function(call_or_tool: MessageDict, **changes: Any) -> MessageDict:
    return call_or_tool | {"function": call_or_tool["function"] | changes}


def seal(text: str, place: str) -> str:
    """Return a word that carries a text through a template, which can neither read nor change it.

    `unseal` puts the text `IN_PLACE` of the word, or `BEFORE_CALL` if the word is in the name of a call's function.
    """
    return place + text.encode(errors="surrogatepass").hex() + place


def unseal(prompt: str, call_opening: str) -> str:
    """Return the prompt with each sealed text in its place. One whose place cannot be found is left out."""
    pieces = SEALED_PATTERN.split(prompt)
    parts = []
    for before, place, sealed in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        text = bytes.fromhex(sealed).decode(errors="surrogatepass")
        index = len(before) if place == IN_PLACE else before.rfind(call_opening, -MAX_OPENING_DISTANCE)
        # A result may repeat its function's name. An opening before that is of another call, which has ended.
        has_place = index >= 0 and "}" not in before[index:]
        parts += [before[:index], text, before[index:]] if has_place else [before]
    return "".join([*parts, pieces[-1]])
