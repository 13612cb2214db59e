"""Rewrite a conversation's turns, texts and thoughts into forms that a chat template can take.

Each function leaves alone whatever it is not about, and rewrites a turn in the same way as the conversation grows,
where it can, so that the prefix cache still knows the prompt. tool_history.py does the same for calls and results.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from utilities.text.chat.conversation import IN_PLACE, MessageDict, seal
from utilities.text.reasoning import ReasoningFormat

THOUGHT = "reasoning_content"  # the key of a message's thought, while it is being rewritten
THOUGHT_KEYS = (THOUGHT, "reasoning", "thinking")  # clients and templates differ in which one they use
BLANK = " "  # the text of a turn that is there only to make roles alternate. Some templates refuse an empty one.


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def join_leading_system_messages(messages: Sequence[MessageDict]) -> list[MessageDict]:
    leading = _leading_system_messages(messages)
    return [*join_turns(leading, "system"), *messages[len(leading) :]]


def late_system_messages_as_user(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Let the user say each system message that comes after the start. Moving it up would change the whole prompt."""
    leading = _leading_system_messages(messages)
    rest = messages[len(leading) :]
    return leading + [message | {"role": "user"} if message["role"] == "system" else message for message in rest]


def system_message_into_user_turn(messages: Sequence[MessageDict], which: int) -> list[MessageDict]:
    """Put the leading system messages at the start of one of the user's turns: 0 for the first, or -1 for the last."""
    leading = _leading_system_messages(messages)
    if not leading:
        return list(messages)
    text = paragraphs(*(message["content"] for message in leading))
    rest = list(messages[len(leading) :])
    user_turns = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not user_turns:
        return [{"role": "user", "content": text}, *rest]
    index = user_turns[which]
    rest[index] = rest[index] | {"content": paragraphs(text, rest[index]["content"])}
    return rest


def join_turns(messages: Sequence[MessageDict], role: str) -> list[MessageDict]:
    """Make one turn of those in a row that have this role. A call ends its turn."""
    runs: list[list[MessageDict]] = []
    for message in messages:
        if runs and runs[-1][-1]["role"] == message["role"] == role and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def blank_user_turn_first(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Let the user speak first in a conversation that the assistant begins."""
    start = len(_leading_system_messages(messages))
    if start == len(messages) or messages[start]["role"] != "assistant":
        return list(messages)
    return [*messages[:start], {"role": "user", "content": BLANK}, *messages[start:]]


def blank_answer_before_user_turn(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """End the assistant's turn wherever the user speaks straight after a call or a result."""
    rewritten: list[MessageDict] = []
    for message in messages:
        if (
            message["role"] == "user"
            and rewritten
            and (rewritten[-1]["role"] == "tool" or "tool_calls" in rewritten[-1])
        ):
            rewritten.append({"role": "assistant", "content": BLANK})
        rewritten.append(message)
    return rewritten


def empty_answers_as_blank(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Give a blank text to each turn in which the assistant said nothing. The last is left, as it may be continued."""

    def is_empty(turn: MessageDict) -> bool:
        return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn

    return [*(turn | {"content": BLANK} if is_empty(turn) else turn for turn in messages[:-1]), messages[-1]]


def content_as_parts(messages: Sequence[MessageDict], role: str) -> list[MessageDict]:
    """Give this role's text as a list of parts, as the templates of vision models want it."""
    return [
        message | {"content": [_text_part(message)]}
        if message["role"] == role and isinstance(message["content"], str)
        else message
        for message in messages
    ]


def with_one_thought_key(message: MessageDict) -> MessageDict:
    """Return the message with its thought under `THOUGHT` alone."""
    keys = [key for key in THOUGHT_KEYS if message.get(key) and isinstance(message[key], str)]
    return without(message, *keys) | {THOUGHT: message[keys[0]]} if keys else message


def with_all_thought_keys(message: MessageDict) -> MessageDict:
    return message | dict.fromkeys(THOUGHT_KEYS, message[THOUGHT]) if thought_of(message) else message


def empty_thoughts(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Give an empty thought to each of the assistant's turns that has none."""
    return [{THOUGHT: ""} | message if message["role"] == "assistant" else message for message in messages]


def thoughts_as_parts(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Make each thought a part of its turn's content, as Mistral's templates want it."""
    return [
        without(message, THOUGHT) | {"content": [{"type": "thinking", "thinking": thought}, _text_part(message)]}
        if (thought := thought_of(message))
        else message
        for message in messages
    ]


def new_thoughts_as_text(messages: Sequence[MessageDict], thought_format: ReasoningFormat | None) -> list[MessageDict]:
    """Write the thoughts beside the calls since the user's last turn as text, which the template cannot remove."""
    start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)

    def rewrite(turn: MessageDict) -> MessageDict:
        if not (thought_of(turn) and "tool_calls" in turn):
            return turn
        text = thought_format.write(turn[THOUGHT]) if thought_format else f"{turn[THOUGHT]}\n\n"
        sealed = seal(text if turn["content"] else text.rstrip(), IN_PLACE)
        return without(turn, THOUGHT) | {"content": sealed + turn["content"]}

    return [*messages[:start], *map(rewrite, messages[start:])]


def thought_of(message: MessageDict) -> str:
    thought = message.get(THOUGHT)
    return thought if isinstance(thought, str) and message["role"] == "assistant" else ""


def without(message: MessageDict, *keys: str) -> MessageDict:
    return {key: value for key, value in message.items() if key not in keys}


def _leading_system_messages(messages: Sequence[MessageDict]) -> list[MessageDict]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _joined(turns: Sequence[MessageDict]) -> MessageDict:
    joined = turns[-1] | {"content": paragraphs(*(turn["content"] for turn in turns))}
    thought = paragraphs(*map(thought_of, turns))
    return joined | {THOUGHT: thought} if thought else joined


def _text_part(message: MessageDict) -> MessageDict:
    return {"type": "text", "text": message["content"]}
