"""Learn what a chat template does with each kind of message, and adapt conversations to it.

Templates drop or refuse whatever their authors did not expect. At load we render small conversations, the probes, and
where one does not come out whole we take the first rewrite with which it does. To serve another habit, add a `Habit`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from utilities.errors import RequestError
from utilities.text.chat import tool_history, turn_rewrites
from utilities.text.chat.conversation import (
    Conversation,
    MarkedConversation,
    MessageDict,
    image_mark,
    unseal,
    with_function,
)
from utilities.text.chat.images import ImageParts
from utilities.text.chat.templates import ChatTemplate
from utilities.text.chat.turn_rewrites import THOUGHT, with_all_thought_keys, with_one_thought_key
from utilities.text.reasoning import ReasoningFormat
from utilities.text.tools.tool_format import ToolFormat

Rewrite: TypeAlias = Callable[[Conversation], Conversation]

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Rome"}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": _SCHEMA}}
THINKING_IS_ON = {"enable_thinking": True, "thinking": True}
NEW_THOUGHT = "A thought that must be kept"
# What a template prints if it takes a list of parts for a string.
PRINTED_PART = re.compile(r"""type['"]: ['"](text|thinking)""")

# The messages of the probes.
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Is it dry?"}
ANSWER = {"role": "assistant", "content": "It is."}
CALL: MessageDict = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
TWO_CALLS = CALL | {"tool_calls": [_CALL, _CALL | {"id": "call00002"}]}
CUT_OFF_CALL = CALL | {"tool_calls": [with_function(_CALL, arguments='{"city": "Ro')]}
TEXT_AND_CALL = CALL | {"content": "Wait."}
THOUGHT_AND_CALL = CALL | {THOUGHT: NEW_THOUGHT}
OLD_THOUGHT_AND_CALL = CALL | {THOUGHT: "A thought that may be dropped"}
RESULT = {"role": "tool", "content": "Dry", "tool_call_id": "call00001"}


@dataclass(frozen=True)
class TemplateAdapter:
    """A chat template, with the rewrites that a conversation goes through on its way there."""

    template: ChatTemplate
    tool_format: ToolFormat
    rewrites: Sequence[Rewrite] = ()
    image_parts: ImageParts = field(default_factory=ImageParts)

    def render(self, conversation: Conversation) -> str:
        conversation = replace(conversation, messages=list(map(with_one_thought_key, conversation.messages)))
        for rewrite in self.rewrites:
            conversation = rewrite(conversation)
        conversation = replace(conversation, messages=list(map(with_all_thought_keys, conversation.messages)))
        return unseal(self.image_parts.render(conversation, self.template), self.tool_format.openings[0])


class Habit(NamedTuple):
    """Something that templates differ in: the probes that show it, and the rewrites that may make up for it."""

    probes: Sequence[Conversation]
    remedies: Sequence[Rewrite]  # the best first
    default: Rewrite | None = None  # for a template that needs no remedy, or that none helps


def learn_adapter(
    template: ChatTemplate,
    thought_format: ReasoningFormat | None,
    tool_format: ToolFormat,
    knows_calls: bool,
    knows_tools: bool,
    with_tools: bool,
) -> TemplateAdapter:
    """Return an adapter that leaves past calls, and the tools, to a template that knows them, or else writes them."""
    bare = TemplateAdapter(template, tool_format)
    habits = [
        Habit([], [], _on_messages(tool_history.fit_history, tool_format)),
        *([] if knows_calls else [_habit_without_calls(bare, thought_format)]),
        *([] if knows_tools else [Habit([], [], partial(tool_history.describe_tools, tool_format=tool_format))]),
        *_habits_of_turns(),
        *(_habits_of_calls(bare) if knows_calls else []),
        *_habits_of_content(),
    ]
    chosen = [habit.default for habit in habits]

    def passes(probes: Sequence[Conversation]) -> bool:
        adapter = replace(bare, rewrites=list(filter(None, chosen)))
        return all(_comes_out_whole(replace(probe, tools=[TOOL] if with_tools else None), adapter) for probe in probes)

    # Rewrites run in the order of the list, and each may rely on those after it. So the last is settled first.
    for index, habit in reversed(list(enumerate(habits))):
        for candidate in (habit.default, *habit.remedies):
            chosen[index] = candidate
            if passes(habit.probes):
                break
        else:
            chosen[index] = habit.default
    return replace(bare, rewrites=list(filter(None, chosen)))


def learn_image_parts(adapter: TemplateAdapter, placeholder: str) -> TemplateAdapter:
    """Return the adapter, with the roles for whose images its template writes this placeholder."""
    text = f"See {image_mark(0)} and {image_mark(1)}"
    probes = {
        "user": _probe(USER | {"content": text}),
        "system": _probe(SYSTEM | {"content": text}, USER),
        "assistant": _probe(USER, ANSWER | {"content": text}, USER),
        "tool": _probe(USER, CALL, RESULT | {"content": text}),
    }
    for role, probe in probes.items():
        candidate = replace(adapter, image_parts=ImageParts(placeholder, [*adapter.image_parts.roles, role]))
        if _comes_out_whole(probe, candidate):
            adapter = candidate
    return adapter


def reads_effort(adapter: TemplateAdapter) -> bool:
    """Whether the variable `reasoning_effort` changes the prompt."""
    probes = [Conversation([USER], variables=THINKING_IS_ON | {"reasoning_effort": level}) for level in ("low", "high")]
    try:
        return len(set(map(adapter.render, probes))) > 1
    except RequestError:
        return False


def _habit_without_calls(bare: TemplateAdapter, thought_format: ReasoningFormat | None) -> Habit:
    """Return the habit of a template to which calls and results are text. It must not lose thoughts by that."""
    inline = _on_messages(tool_history.inline_history, bare.tool_format)
    write_thoughts = _on_messages(turn_rewrites.new_thoughts_as_text, thought_format)
    keep_role = _on_messages(tool_history.inline_history, bare.tool_format, keeps_role_after_thought=True)
    loop = _probe(USER, THOUGHT_AND_CALL, RESULT)
    remedies = [keep_role] if _asks_for_a_reply(loop, replace(bare, rewrites=[keep_role])) else []
    # Only a template that would keep the thought beside a call of its own is made to keep it.
    own_calls = (loop, _probe(USER, THOUGHT_AND_CALL, CALL))
    if any(_comes_out_whole(replace(probe, tools=[TOOL]), bare) for probe in own_calls):
        remedies.append(lambda conversation: inline(write_thoughts(conversation)))
    return Habit([loop, _probe(USER, OLD_THOUGHT_AND_CALL, RESULT, ANSWER, USER)], remedies, default=inline)


def _habits_of_turns() -> list[Habit]:
    late = [
        _probe(USER, SYSTEM),
        _probe(SYSTEM, USER, ANSWER, SYSTEM, USER),
        _probe(SYSTEM, USER, CALL, RESULT, SYSTEM),
    ]
    return [
        Habit(late, [_on_messages(turn_rewrites.late_system_messages_as_user)]),
        Habit([_probe(SYSTEM, SYSTEM, USER)], [_on_messages(turn_rewrites.join_leading_system_messages)]),
        Habit([_probe(USER, USER)], [_on_messages(turn_rewrites.join_turns, "user")]),
        Habit([_probe(USER, ANSWER, ANSWER, USER)], [_on_messages(turn_rewrites.join_turns, "assistant")]),
        Habit([_probe(ANSWER, USER)], [_on_messages(turn_rewrites.blank_user_turn_first)]),
        Habit([_probe(USER, CALL, RESULT, USER)], [_on_messages(turn_rewrites.blank_answer_before_user_turn)]),
        Habit([_probe(USER, ANSWER | {"content": ""}, USER)], [_on_messages(turn_rewrites.empty_answers_as_blank)]),
        # Mistral-Nemo's puts the system message in the user's last turn, but only if nothing follows that.
        Habit([_probe(SYSTEM, USER, CALL, RESULT)], [_on_messages(turn_rewrites.system_message_into_user_turn, -1)]),
        Habit([_probe(SYSTEM, USER)], [_on_messages(turn_rewrites.system_message_into_user_turn, 0)]),
    ]


def _habits_of_calls(bare: TemplateAdapter) -> list[Habit]:
    tool_format = bare.tool_format
    for_text_beside_calls = [
        _on_messages(tool_history.calls_beside_text_as_text, tool_format),
        _on_messages(tool_history.text_beside_calls_sealed),
    ]
    # A template that keeps the thought beside a call may drop it once the call is text.
    if _comes_out_whole(replace(_probe(USER, THOUGHT_AND_CALL, RESULT), tools=[TOOL]), bare):
        for_text_beside_calls.reverse()
    return [
        Habit(
            [_probe(USER, TWO_CALLS, RESULT, RESULT | {"tool_call_id": "call00002"})],
            [_on_messages(tool_history.one_call_per_turn)],
        ),
        Habit(
            [_probe(USER, TEXT_AND_CALL, RESULT), _probe(USER, TEXT_AND_CALL, RESULT, ANSWER, USER)],
            [
                *for_text_beside_calls,
                _on_messages(tool_history.text_beside_calls_apart, only_if_answered=True),
                _on_messages(tool_history.text_beside_calls_apart, only_if_answered=False),
            ],
        ),
        Habit(
            [_probe(USER, TEXT_AND_CALL | {THOUGHT: NEW_THOUGHT}, RESULT)],
            [_on_messages(tool_history.text_beside_calls_into_thought)],
        ),
        Habit([_probe(USER, CUT_OFF_CALL, RESULT)], [_on_messages(tool_history.arguments_as_objects)]),
        Habit([_probe(USER, CALL, RESULT)], [_on_messages(tool_history.calls_as_text, tool_format)]),
    ]


def _habits_of_content() -> list[Habit]:
    as_parts = partial(_on_messages, turn_rewrites.content_as_parts)
    return [
        Habit(
            [Conversation([USER], documents=[{"title": "Rome", "text": "It is dry."}])],
            [_document_keys_into_text, _documents_with_a_list_of_tools],
        ),
        Habit([_probe(USER, THOUGHT_AND_CALL, RESULT)], [_on_messages(turn_rewrites.thoughts_as_parts)]),
        Habit([_probe(USER, CALL, RESULT)], [as_parts("tool")]),
        Habit([_probe(SYSTEM, USER)], [as_parts("system")]),
        Habit([_probe(USER, ANSWER, USER)], [as_parts("assistant"), _on_messages(turn_rewrites.empty_thoughts)]),
        Habit([_probe(USER)], [as_parts("user"), _with_usual_variables]),
    ]


def _probe(*messages: MessageDict) -> Conversation:
    has_thought = any(THOUGHT in message for message in messages)  # some templates keep one only if thinking is on
    return Conversation(messages, variables=THINKING_IS_ON if has_thought else {})


def _comes_out_whole(probe: Conversation, adapter: TemplateAdapter) -> bool:
    marked = MarkedConversation(probe)
    try:
        prompt = adapter.render(marked.conversation)
    except RequestError:
        return False
    new_thoughts = sum(message.get(THOUGHT) == NEW_THOUGHT for message in probe.messages)
    is_whole = not marked.find_loss(prompt) and prompt.count(NEW_THOUGHT) >= new_thoughts
    # Gemma 4's puts the text beside a call after the result, as if it were the answer.
    is_in_order = TEXT_AND_CALL["content"] not in prompt.partition(RESULT["content"])[2]
    return is_whole and is_in_order and not PRINTED_PART.search(prompt)


def _asks_for_a_reply(probe: Conversation, adapter: TemplateAdapter) -> bool:
    """Whether the prompt opens the assistant's turn. Some templates do not after a result."""
    try:
        return adapter.render(probe) != adapter.render(replace(probe, end="after_message"))
    except RequestError:
        return False


def _on_messages(rewrite: Callable[..., list[MessageDict]], *arguments: Any, **keywords: Any) -> Rewrite:
    """Return the rewrite of a conversation that calls this function on its messages."""
    return lambda conversation: replace(conversation, messages=rewrite(conversation.messages, *arguments, **keywords))


def _with_usual_variables(conversation: Conversation) -> Conversation:
    """Set the variables without which some templates for tool use render nothing at all."""
    variables = {"functions": "[]", "datetime": date.today().isoformat(), **conversation.variables}
    return replace(conversation, tools=conversation.tools or [], variables=variables)


def _documents_with_a_list_of_tools(conversation: Conversation) -> Conversation:
    """Give an empty list of tools to a template that presents the documents as one more tool's results."""
    return replace(conversation, tools=conversation.tools or []) if conversation.documents else conversation


def _document_keys_into_text(conversation: Conversation) -> Conversation:
    """Write each document's title and other keys above its text, for a template that reads only the text."""

    def rewrite(document: MessageDict) -> MessageDict:
        lines = [f"{key}: {value}" for key, value in document.items() if key not in ("doc_id", "text")]
        return document | {"text": "\n".join([*lines, str(document.get("text", ""))])}

    return replace(conversation, documents=list(map(rewrite, conversation.documents or ())) or None)
