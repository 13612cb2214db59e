"""Rewrite a conversation's tools, past calls and results into the form that a chat template can take."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from utilities.text.chat.conversation import BEFORE_CALL, Conversation, MessageDict, seal, with_function
from utilities.text.chat.turn_rewrites import THOUGHT, paragraphs, thought_of
from utilities.text.tools.tool_format import ToolFormat

INSTRUCTIONS = "You can call these functions:\n<tools>\n{tools}\n</tools>\nTo call one, write:\n{example}"


def fit_history(messages: Sequence[MessageDict], tool_format: ToolFormat) -> list[MessageDict]:
    """Return the messages with as many calls in a turn, and with such ids, as the format has."""
    fitted = one_call_per_turn(messages) if tool_format.separator is None else list(messages)
    if tool_format.id_length:
        fitted = [_with_short_ids(message, tool_format.id_length) for message in fitted]
    return _with_named_ids(fitted, tool_format.id_form) if tool_format.id_form else fitted


def inline_history(
    messages: Sequence[MessageDict], tool_format: ToolFormat, keeps_role_after_thought: bool = False
) -> list[MessageDict]:
    """Return the messages for a template that knows no tools, with the calls and their results as ordinary text.

    The user gives the results. That makes a template drop the thought before them, so those may keep their role.
    """
    turns: list[tuple[MessageDict, list[str]]] = []  # each with the parts of its content
    keeps_role = follows_result = False
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        role, content = message["role"], message["content"]
        if role == "assistant":
            keeps_role = keeps_role_after_thought and (bool(thought_of(message)) or keeps_role)
        is_inlined = role == "tool" and not keeps_role
        if is_inlined:
            role, content = "user", tool_format.result.format(content)
            if following is None or following["role"] == "assistant":
                content += tool_format.after_results
        if role == "user" and follows_result:
            turns[-1][1].append(content)
        else:
            turns.append((message | {"role": role}, [content]))
        follows_result = is_inlined
    return calls_as_text([turn | {"content": "\n".join(parts)} for turn, parts in turns], tool_format)


def describe_tools(conversation: Conversation, tool_format: ToolFormat) -> Conversation:
    """Put our description of the tools in the first message, for a template that has none."""
    if not conversation.tools:
        return conversation
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
    instructions = INSTRUCTIONS.format(tools=listed, example=tool_format.example)
    first, *rest = conversation.messages
    return replace(
        conversation, messages=[first | {"content": f"{instructions}\n\n{first['content']}"}, *rest], tools=None
    )


def calls_as_text(messages: Sequence[MessageDict], tool_format: ToolFormat) -> list[MessageDict]:
    return [_with_calls_as_text(message, tool_format) for message in messages]


def arguments_as_objects(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Wrap the arguments that are not an object, such as those of a call that was cut short, in one."""

    def wrap(call: MessageDict) -> MessageDict:
        arguments = call["function"]["arguments"]
        return call if isinstance(arguments, dict) else with_function(call, arguments={"arguments": arguments})

    return [
        message | {"tool_calls": list(map(wrap, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def calls_beside_text_as_text(messages: Sequence[MessageDict], tool_format: ToolFormat) -> list[MessageDict]:
    """Write out the calls of each turn that also has text, so that the template sees only text."""
    return [_with_calls_as_text(turn, tool_format) if _has_text_and_calls(turn) else turn for turn in messages]


def text_beside_calls_sealed(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Carry each text that is beside a call past the template, in the name of the function."""

    def carry(turn: MessageDict) -> MessageDict:
        first, *rest = turn["tool_calls"]
        name = seal(turn["content"], BEFORE_CALL) + first["function"]["name"]
        return turn | {"content": "", "tool_calls": [with_function(first, name=name), *rest]}

    return [carry(turn) if _has_text_and_calls(turn) else turn for turn in messages]


def text_beside_calls_apart(messages: Sequence[MessageDict], only_if_answered: bool) -> list[MessageDict]:
    """Give each text that is beside a call a turn of its own, or only each that comes before an answer."""
    answers = (index for index, turn in enumerate(messages) if turn["role"] == "assistant" and "tool_calls" not in turn)
    end = max(answers, default=0) if only_if_answered else len(messages)
    rewritten = []
    for index, turn in enumerate(messages):
        if index < end and _has_text_and_calls(turn):
            rewritten += [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]
        else:
            rewritten.append(turn)
    return rewritten


def text_beside_calls_into_thought(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Make one text of a thought and the text after it, since gpt-oss's template takes only one before a call."""
    return [
        turn | {THOUGHT: paragraphs(thought_of(turn), turn["content"]).rstrip(), "content": ""}
        if _has_text_and_calls(turn) and thought_of(turn)
        else turn
        for turn in messages
    ]


def _has_text_and_calls(message: MessageDict) -> bool:
    return "tool_calls" in message and bool(message["content"].strip())


def _with_calls_as_text(message: MessageDict, tool_format: ToolFormat) -> MessageDict:
    rewritten = dict(message)
    if calls := rewritten.pop("tool_calls", None):
        text = tool_format.write([call["function"] for call in calls])
        rewritten["content"] = f"{message['content']}\n{text}" if message["content"] else text
    return rewritten


def one_call_per_turn(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Split each turn that has several calls into one turn for each, followed by its own result."""
    split: list[MessageDict] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results and split and len(split[-1].get("tool_calls", ())) > 1:
            split += _split_turn(split.pop(), list(group))
        else:
            split += group
    return [part for message in split for part in _split_turn(message, [])]


def _split_turn(turn: MessageDict, results: Sequence[MessageDict]) -> list[MessageDict]:
    calls = turn.get("tool_calls", ())
    if len(calls) <= 1:
        return [turn, *results]
    positions = {call["id"]: position for position, call in enumerate(calls) if call.get("id")}
    groups = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
    groups[0][0] = turn | {"tool_calls": calls[:1]}  # it keeps the turn's text
    for number, result in enumerate(results):  # a result with no known id answers the call in the same place
        groups[positions.get(str(result.get("tool_call_id")), min(number, len(calls) - 1))].append(result)
    return [message for group in groups for message in group]


def _with_named_ids(messages: Sequence[MessageDict], form: str) -> list[MessageDict]:
    """Give each call, and its result, an id that has the function's name and the call's number in the conversation."""
    numbers = count()
    new_ids: dict[str, str] = {}
    rewritten = []
    for message in messages:
        if message["role"] == "tool" and (old_id := str(message.get("tool_call_id"))) in new_ids:
            message = message | {"tool_call_id": new_ids[old_id]}
        elif calls := message.get("tool_calls"):
            ids = [form.format(name=call["function"]["name"], number=next(numbers)) for call in calls]
            new_ids = {str(call.get("id")): new_id for call, new_id in zip(calls, ids, strict=True)}
            message = message | {"tool_calls": [call | {"id": new_id} for call, new_id in zip(calls, ids, strict=True)]}
        rewritten.append(message)
    return rewritten


def _with_short_ids(message: MessageDict, length: int) -> MessageDict:
    def shorten(call_id: Any) -> str:
        if isinstance(call_id, str) and len(call_id) == length and call_id.isalnum():
            return call_id
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:length]

    if message["role"] == "tool":
        return message | {"tool_call_id": shorten(message.get("tool_call_id"))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": shorten(call.get("id"))} for call in message["tool_calls"]]}
    return message
