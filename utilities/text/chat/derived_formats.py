"""Derive a model's formats of calls and thoughts from what its template writes for marked ones.

This serves the models that have no entry in our tables. A format of calls is taken only if other, harder calls that
the template writes are read back as they were. Otherwise the model is taught Hermes' format.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from utilities.errors import RequestError
from utilities.text.chat.conversation import Conversation, MessageDict
from utilities.text.chat.template_habits import ANSWER, NEW_THOUGHT, RESULT, THINKING_IS_ON, THOUGHT_AND_CALL, USER
from utilities.text.chat.templates import ChatTemplate
from utilities.text.chat.turn_rewrites import THOUGHT, with_all_thought_keys
from utilities.text.reasoning import ReasoningFormat
from utilities.text.tools.calls import Function, ToolCallReader, ToolParser, join_tool_calls
from utilities.text.tools.json_arguments import JSON
from utilities.text.tools.literal_arguments import PYTHON
from utilities.text.tools.syntax import Syntax
from utilities.text.tools.tool_format import CALL_AHEAD, IDENTIFIER, NAME, ToolFormat
from utilities.text.tools.xml_arguments import XmlSyntax

ANGLED_TAG = r"<[^<>\s]+>"
TAG = re.compile(rf"{ANGLED_TAG}|\[/?[A-Z_]+]")  # unlike `markers.TAG`, it never matches a list
UNIT = re.compile(f"{TAG.pattern}|.", re.DOTALL)  # texts are never cut inside a tag
TAGGED_THOUGHT = re.compile(rf"<([^<>\s]+)>\s*{NEW_THOUGHT}\s*</\1>(\s*)")
CALL_ID = re.compile(r"""call0000\d|(?<=["':])\d\b""")  # ours, or a number that the template gives the call

FUNCTION = "zfunction"
MARKED_ARGUMENTS: dict[str, Any] = {"zkey1": "zvalue1", "zkey2": "zvalue2"}
MARKED_CALL = re.compile(f"(.*?){FUNCTION}(.*?)zkey1(.*?)zvalue1(.*?)zkey2.*?zvalue2(.*)", re.DOTALL)
HARD_ARGUMENTS: dict[str, Any] = {
    "text": 'a "b"\n<c> & \\ é',
    "count": 2,
    "flag": True,
    "items": [{"a": "b", "c": False}],
}
TYPES = {
    "zkey1": "string",
    "zkey2": "string",
    "text": "string",
    "count": "integer",
    "flag": "boolean",
    "items": "array",
}
PROPERTIES = {name: {"type": kind, "description": ""} for name, kind in TYPES.items()}
PROBED = Function(name=FUNCTION, parameters={"type": "object", "properties": PROPERTIES, "required": []})


def derive_reasoning_format(template: ChatTemplate) -> ReasoningFormat | None:
    """Return the format of a template that puts a past thought between a tag and its closing tag."""
    for turns in ([THOUGHT_AND_CALL, RESULT], [ANSWER | {THOUGHT: NEW_THOUGHT}]):
        if match := TAGGED_THOUGHT.search(_render(template, list(map(with_all_thought_keys, turns)))):
            return ReasoningFormat(opening=f"<{match[1]}>", closing=f"</{match[1]}>", gap=match[2])
    return None


def derive_tool_format(
    template: ChatTemplate, thought_format: ReasoningFormat | None, end_tokens: Collection[str]
) -> ToolFormat | None:
    """Return the format in which a template writes past calls, if it has one of the usual shapes.

    Calls open with the first tag that an answer lacks, and run up to one of the model's `end_tokens`.
    """
    if "tool_calls" not in template.source(with_tools=True):
        return None
    answer = _after_question(_render(template, [ANSWER]))
    other_tags = set(TAG.findall(answer + "".join(thought_format.markers if thought_format else ())))

    def written(calls: Sequence[Mapping[str, Any]]) -> str:
        turn, has_result, _ = _after_question(_render(template, _turn_with(calls))).partition(RESULT["content"])
        starts = [tag.start() for tag in TAG.finditer(turn) if tag[0] not in other_tags]
        turn = turn[starts[0] :] if starts and has_result else ""
        return turn[: min((turn.find(token) for token in end_tokens if token in turn), default=0)].rstrip()

    one, two = (CALL_ID.sub(IDENTIFIER, written([MARKED_ARGUMENTS] * count)) for count in (1, 2))
    for candidate in _formats_that_fit(one, two):
        calls = [HARD_ARGUMENTS] if candidate.separator is None else [HARD_ARGUMENTS, {}, MARKED_ARGUMENTS]
        repeats_name = any(FUNCTION in marker for marker in candidate.markers)
        if not repeats_name and _read(candidate, written(calls)) == calls:
            opening = candidate.openings[0]
            is_described = opening in _render(template, []) and re.match(CALL_AHEAD, one.removeprefix(opening))
            return replace(candidate, may_be_mentioned=bool(is_described))
    return None


def _formats_that_fit(one: str, two: str) -> Iterator[ToolFormat]:
    """Yield the formats that would write one marked call, and two, in this way."""
    opening = TAG.match(one)
    call = opening and MARKED_CALL.fullmatch(one, opening.end())
    if not (opening and call):
        return
    before_name, *around_marks = call.groups()
    for syntax, after_name, after_arguments in _syntaxes_that_fit(*around_marks):
        start, header, footer, separator, end = "", before_name, after_arguments, None, ""
        body = one[call.end(1) : len(one) - len(after_arguments)]
        if two.count(body) == 2:
            between = two.split(body)[1]  # which is `footer separator header`
            header = _shared_end(between, before_name)
            between, start = between.removesuffix(header), before_name.removesuffix(header)
            footer = _shared_start(between, after_arguments).rstrip()
            separator, end = between.removeprefix(footer), after_arguments.removeprefix(footer)
        if footer.strip() or syntax is JSON:  # nothing else would show where the arguments end
            yield ToolFormat(
                openings=(opening[0],),
                starts=(start,),
                headers=(header + NAME + after_name,),
                syntax=syntax,
                footers=(footer,),
                separator=separator,
                end=end,
            )


def _syntaxes_that_fit(first: str, assignment: str, between: str, last: str) -> Iterator[tuple[Syntax, str, str]]:
    """Yield each syntax that would put these texts around two arguments, with what precedes and follows them all."""
    if (before := re.fullmatch(r'(.*){\s*"', first, re.DOTALL)) and (after := re.match(r'"\s*}', last)):
        yield JSON, before[1], last[after.end() :]
    elif first == "(" and assignment in ('="', "='"):
        yield PYTHON, first, last[1:]
    elif (value_end := re.match(rf"\s*{ANGLED_TAG}", between)) and last.startswith(value_end[0]) and assignment:
        name_start = between[value_end.end() :].lstrip()
        tags = re.fullmatch(rf"({ANGLED_TAG})(\s*{ANGLED_TAG})", assignment)
        name_end, value_start = tags.groups() if tags else (assignment, "")
        for has_python_values in (False, True) if name_start and first.endswith(name_start) else ():
            syntax = XmlSyntax(
                name_start=name_start,
                name_end=name_end,
                value_start=value_start,
                value_end=value_end[0],
                has_python_values=has_python_values,
            )
            yield syntax, first.removesuffix(name_start), last[value_end.end() :]


def _read(tool_format: ToolFormat, text: str) -> list[Any] | None:
    """Return the arguments of the calls in a text, or None if it has anything else."""
    parser = ToolParser(tool_format, {FUNCTION: PROBED}, required=False, parallel=True, has_constraint=False)
    with suppress(KeyError, ValueError):  # a name or arguments that are not those of the call
        content, deltas = ToolCallReader(parser).feed(text, is_last=True)
        return None if content else [json.loads(call.arguments) for call in join_tool_calls(deltas)]
    return None


def _turn_with(calls: Sequence[Mapping[str, Any]]) -> list[MessageDict]:
    """Return a turn that has calls with these arguments, and their results."""
    tool_calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": FUNCTION, "arguments": arguments}}
        for number, arguments in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    return [turn, *(RESULT | {"tool_call_id": call["id"]} for call in tool_calls)]


def _render(template: ChatTemplate, replies: Sequence[MessageDict]) -> str:
    """Return what the template writes for a question and these messages, or nothing if it refuses them."""
    messages = [USER, *({THOUGHT: ""} | message for message in replies)]  # some templates need a thought in each turn
    try:
        return template.render(Conversation(messages, [PROBED.for_template()], None, THINKING_IS_ON, "after_message"))
    except RequestError:
        return ""


def _after_question(prompt: str) -> str:
    return prompt.partition(USER["content"])[2]


def _shared_start(first: str, second: str) -> str:
    return "".join(_shared_units(UNIT.findall(first), UNIT.findall(second)))


def _shared_end(first: str, second: str) -> str:
    return "".join(reversed(_shared_units(UNIT.findall(first)[::-1], UNIT.findall(second)[::-1])))


def _shared_units(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
