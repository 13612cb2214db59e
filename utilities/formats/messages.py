"""Chat messages as clients send them, and as chat templates want them."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import from_json

from utilities.formats.base import SequenceOutput
from utilities.formats.parameters import Parameters
from utilities.text.chat_templates import Chat

MAX_MESSAGES = 16384

SomeParameters = TypeVar("SomeParameters", bound=Parameters)


class FunctionCall(BaseModel):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _decoded(cls, value: Any) -> Any:
        """Templates write them out as JSON themselves. Those of a call that was cut short stay a string."""
        try:
            return from_json(value or "{}") if isinstance(value, str) else value
        except ValueError:
            return value


class PastToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # such as name, tool_call_id and reasoning_content, for the template

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[PastToolCall] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _parts_joined(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return "" if value is None else value
        texts: list[Any] = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in value]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("should have only text parts")
        return "\n".join(texts)

    def for_template(self) -> dict[str, Any]:
        message = {key: value for key, value in self.model_dump().items() if value not in (None, [])}
        return message | {"role": "system"} if self.role == "developer" else message


Conversation: TypeAlias = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


def with_turn_stops(parameters: SomeParameters, chat: Chat) -> SomeParameters:
    if parameters.ignore_eos_token:
        return parameters
    return parameters.but(stop_sequences=[*parameters.stop_sequences, *chat.stops])


def reply_in(output: SequenceOutput) -> str:
    """Without the space that only parts it from the end of the template, as after `[/INST]`."""
    return output.text if output.prompt[-1:].isspace() else output.text.removeprefix(" ")
