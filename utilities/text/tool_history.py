"""Rewrite a conversation's tools, past calls and results into the form that a chat template can take."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, TypeAlias

from utilities.text.tool_formats import ToolFormat

MessageDict: TypeAlias = dict[str, Any]

INSTRUCTIONS = "You can call these functions:\n<tools>\n{tools}\n</tools>\nTo call one, write:\n{example}"


def fit_history(messages: Sequence[MessageDict], tool_format: ToolFormat, template: str) -> list[MessageDict]:
    """Return the messages for a template that knows tools."""
    fitted = list(messages)
    if tool_format.separator is None:
        fitted = _one_call_per_turn(fitted)
    if tool_format.id_length:
        fitted = [_with_short_ids(message, tool_format.id_length) for message in fitted]
    if "tool_calls" not in template:
        fitted = [_with_calls_as_text(message, tool_format) for message in fitted]
    return fitted


def inline_history(messages: Sequence[MessageDict], tool_format: ToolFormat) -> list[MessageDict]:
    """Return the messages for a template that knows no tools, with the calls and their results as ordinary text."""
    if tool_format.separator is None:
        messages = _one_call_per_turn(messages)
    turns: list[tuple[MessageDict, list[str]]] = []  # each with the parts of its content
    for previous, message, following in zip([None, *messages], messages, [*messages[1:], None], strict=False):
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", tool_format.result.format(content)
            if following is None or following["role"] == "assistant":
                content += tool_format.after_results
        if role == "user" and previous and previous["role"] == "tool":  # some templates refuse two user turns in a row
            turns[-1][1].append(content)
        else:
            turns.append((message | {"role": role}, [content]))
    return [_with_calls_as_text(turn | {"content": "\n".join(parts)}, tool_format) for turn, parts in turns]


def write_instructions(tools: Sequence[MessageDict], tool_format: ToolFormat) -> str:
    """Return our description of the tools, for a template that has none."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return INSTRUCTIONS.format(tools=listed, example=tool_format.example)


def _with_calls_as_text(message: MessageDict, tool_format: ToolFormat) -> MessageDict:
    rewritten = dict(message)
    if calls := rewritten.pop("tool_calls", None):
        text = tool_format.write([call["function"] for call in calls])
        rewritten["content"] = f"{message['content']}\n{text}" if message["content"] else text
    return rewritten


def _one_call_per_turn(messages: Sequence[MessageDict]) -> list[MessageDict]:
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
