"""Chat messages as clients send them, and as chat templates want them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import from_json

from utilities.formats.content import Content, join_contents, write_content
from utilities.formats.parameters import Parameters
from utilities.media.sources import ImageSource
from utilities.text.chat.templates import ChatTemplate

MAX_MESSAGES = 16384

SomeParameters = TypeVar("SomeParameters", bound=Parameters)


class FunctionCall(BaseModel):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _decode_arguments(cls, value: Any) -> Any:
        """Decode arguments that came as a JSON string, since templates encode them again themselves.

        The arguments of a call that was cut short are not valid JSON, and stay a string.
        """
        if not isinstance(value, str):
            return value
        try:
            return from_json(value or "{}")
        except ValueError:
            return value


class PastToolCall(BaseModel):
    """A call that the assistant made earlier in the conversation."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # such as name, tool_call_id and reasoning_content, for the template

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    tool_calls: Annotated[list[PastToolCall], Field(fail_fast=True)] | None = None

    def for_template(self, images: list[ImageSource]) -> dict[str, Any]:
        """Return the message without its empty keys, and with a role that templates know. Its images join `images`."""
        role = "system" if self.role == "developer" else self.role
        others = self.model_dump(exclude={"role", "content"})
        kept = {key: value for key, value in others.items() if value not in (None, [])}
        return {"role": role, "content": write_content(self.content, images), **kept}


Conversation: TypeAlias = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


def assistant_turn(thoughts: Sequence[str], texts: Sequence[Content], calls: list[PastToolCall]) -> Message:
    """Return one message for a turn that a client sent in parts."""
    thought = "\n".join(filter(None, thoughts)) or None
    return Message(role="assistant", content=join_contents(texts), tool_calls=calls, reasoning_content=thought)


def join_leading_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with one from the system at their start, for a format that has a key for it as well."""
    leading = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    if len(leading) < 2:
        return list(messages)
    joined = Message(role="system", content=join_contents([message.content for message in leading], "\n\n"))
    return [joined, *messages[len(leading) :]]


def with_turn_stops(parameters: SomeParameters, chat_template: ChatTemplate) -> SomeParameters:
    """Add the stop strings that end a turn. They stand in for an EOS token, so `ignore_eos_token` turns them off."""
    if parameters.ignore_eos_token:
        return parameters
    return parameters.updated(stop_sequences=[*parameters.stop_sequences, *chat_template.stops])
