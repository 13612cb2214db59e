"""The items of a request's `input`, and the chat messages that they make."""

from __future__ import annotations

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, field_validator

from utilities.formats.chat_turn import Effort
from utilities.formats.content import Content, TextContent
from utilities.formats.messages import FunctionCall, Message, PastToolCall, assistant_turn
from utilities.formats.responses.compaction import SUMMARY_PREFACE, SUMMARY_REQUEST
from utilities.formats.responses.tools import INPUT, Tools, function_name

PACKED_PREFIX = "djl-llm:"


def pack(text: str) -> str:
    """Return a text as `encrypted_content`, which clients send back unread. It is only encoded, as it is no secret."""
    return PACKED_PREFIX + urlsafe_b64encode(text.encode()).decode()


def unpack(packed: str | None) -> str | None:
    """Return the text that `pack` was given, or None for another provider's `encrypted_content`."""
    if packed and packed.startswith(PACKED_PREFIX):
        with suppress(ValueError):
            return urlsafe_b64decode(packed.removeprefix(PACKED_PREFIX)).decode()
    return None


class ReasoningOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None
    summary: str | None = None


class TextOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: dict[str, Any] | None = None


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def to_message(self) -> Message:
        return Message(role=self.role, content=self.content)


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: TextContent = ""
    encrypted_content: str | None = None
    summary: TextContent = ""

    @property
    def thought(self) -> str:
        return self.content or unpack(self.encrypted_content) or self.summary


class CallItem(FunctionCall):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None


class CustomCallItem(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> dict[str, str]:
        return {INPUT: self.input}


class ResultItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def to_message(self) -> Message:
        return Message(role="tool", content=self.output, tool_call_id=self.call_id)


class AgentMessageItem(BaseModel):
    """What another of Codex's agents sent to this one."""

    type: Literal["agent_message"]
    content: TextContent

    @field_validator("content", mode="before")
    @classmethod
    def _read_encrypted_parts(cls, value: Any) -> Any:
        """Codex labels a call's argument as encrypted, since at OpenAI it is. Our model wrote it as plain text."""
        if not isinstance(value, list):
            return value
        return [part.get("encrypted_content", part) if isinstance(part, dict) else part for part in value]

    def to_message(self) -> Message:
        return Message(role="user", content=self.content)


class CompactionTrigger(BaseModel):
    """Asks for a `compaction` item instead of an answer."""

    type: Literal["compaction_trigger"]

    def to_message(self) -> Message:
        return Message(role="user", content=SUMMARY_REQUEST)


class CompactionItem(BaseModel):
    """A summary that stands for the earlier part of a conversation."""

    type: Literal["compaction"]
    summary: str = Field(alias="encrypted_content")

    @field_validator("summary")
    @classmethod
    def _unpack(cls, value: str) -> str:
        summary = unpack(value)
        if summary is None:
            raise ValueError("should be one that this server wrote, since it cannot read another provider's")
        return summary

    def to_message(self) -> Message:
        return Message(role="user", content=SUMMARY_PREFACE + self.summary)


class AdditionalTools(BaseModel):
    """Tools that the conversation adds to the request's own."""

    type: Literal["additional_tools"]
    tools: Tools


class ConfigurationUpdate(BaseModel):
    """Settings that replace the request's own."""

    model_config = ConfigDict(extra="allow")

    type: Literal["configuration_update"]
    id: str | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()


Item: TypeAlias = Annotated[
    MessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | ResultItem
    | AgentMessageItem
    | CompactionTrigger
    | CompactionItem
    | AdditionalTools
    | ConfigurationUpdate,
    Field(discriminator="type"),
]


def list_items(given: Any) -> Any:
    """Return `input` as a list whose items all say their type. What is not valid is left for validation to refuse."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list | tuple):  # an input formatter may return either
        return items
    return [_with_type(item) if isinstance(item, dict) else item for item in items]


def _with_type(item: dict[str, Any]) -> dict[str, Any]:
    is_only_an_id = item.keys() - {"type"} == {"id"}
    return {**item, "type": item.get("type") or ("item_reference" if is_only_an_id else "message")}


def to_messages(items: Iterable[Item]) -> list[Message]:
    """Return the items as messages. The items of one turn of the assistant's become one message."""
    messages: list[Message] = []
    spoken = (item for item in items if not isinstance(item, AdditionalTools | ConfigurationUpdate))
    for is_from_assistant, group in groupby(spoken, key=_is_from_assistant):
        if is_from_assistant:
            messages.append(_join_assistant_items(list(group)))
        else:
            messages += [item.to_message() for item in group if hasattr(item, "to_message")]
    return messages


def _is_from_assistant(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | CallItem | CustomCallItem)


def _join_assistant_items(items: list[Item]) -> Message:
    return assistant_turn(
        thoughts=[item.thought for item in items if isinstance(item, ReasoningItem)],
        texts=[item.content for item in items if isinstance(item, MessageItem)],
        calls=[_past_call(item) for item in items if isinstance(item, CallItem | CustomCallItem)],
    )


def _past_call(item: CallItem | CustomCallItem) -> PastToolCall:
    function = FunctionCall(name=function_name(item.name, item.namespace), arguments=item.arguments)
    return PastToolCall(id=item.call_id, function=function)
