"""Have the model summarise a conversation, so that a client can go on from the summary when the context is full."""

from __future__ import annotations

from collections.abc import Sequence

from utilities.formats.chat_turn import ChatTurn, Thinking
from utilities.formats.messages import Message
from utilities.formats.request import ModelInfo

SUMMARY_REQUEST = (
    "The conversation is about to be replaced by a summary. Write that summary now, and call no tool. Say what was "
    "asked, what has been done and found, and what is left to do. Keep the names, paths and values that the work needs."
)
SUMMARY_PREFACE = "This is a summary of the conversation so far. Go on from it.\n\n"
LEFT_OUT = "(left out)"
SUMMARY_SHARE = 1 / 8  # of the context


def summary_turn(messages: Sequence[Message], model_info: ModelInfo) -> ChatTurn:
    """Return the turn that writes the summary. It has no tools and no thought, which leaves more room.

    A client often asks only after the conversation has overflowed. Then the longest results of calls are left out.
    """

    def turn_of(messages: Sequence[Message]) -> ChatTurn:
        return ChatTurn(messages=messages, messages_field="input", thinking=Thinking("none"))

    def length_of(text: str) -> int:
        return len(model_info.vocabulary.encode(text, False))

    room = model_info.context_length * (1 - SUMMARY_SHARE)
    excess = length_of(turn_of(messages).write_prompt(model_info).text) - room
    kept = list(messages)
    results = {index: each.content for index, each in enumerate(messages) if each.role == "tool"}
    texts = {index: content for index, content in results.items() if isinstance(content, str)}
    for index in sorted(texts, key=lambda index: -len(texts[index])):
        if excess > 0:
            excess -= length_of(texts[index]) - length_of(LEFT_OUT)
            kept[index] = messages[index].model_copy(update={"content": LEFT_OUT})
    return turn_of(kept)
