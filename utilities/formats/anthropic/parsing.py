"""Parse the body of a request for a message, or for a count of its tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, field_validator, model_validator

from utilities.errors import RequestError
from utilities.formats.anthropic.tools import (
    Tool,
    Toolbox,
    ToolChangeBlock,
    ToolChoiceOptions,
    ToolReferenceBlock,
    TurnWithLaterTools,
)
from utilities.formats.blocks import Record, refuse_several_sequences
from utilities.formats.chat_turn import MAX_TOOLS, ChatTurn, Effort, Thinking
from utilities.formats.content import Content, TextContent, join_contents, parse_content, parse_image
from utilities.formats.messages import (
    MAX_MESSAGES,
    FunctionCall,
    Message,
    PastToolCall,
    assistant_turn,
    join_leading_system_messages,
)
from utilities.formats.openai import REFUSED_KEYS
from utilities.formats.parameters import Integer, ModelName, Parameters, keys_to_report, refuse_if_set
from utilities.formats.request import Framing, ModelInfo, ParsedRequest
from utilities.formats.structured_output import response_format_rule
from utilities.formats.tokenize import tokenize_prompt
from utilities.text.grammar.compiler import Constraint
from utilities.types import Route

# Claude Code begins its system prompt with a line for Anthropic's servers. It changes, and would defeat the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
NEW_THREAD = {"type": "create"}


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    @property
    def content(self) -> Content:
        return self.text


class ImageBlock(BaseModel):
    type: Literal["image"]
    content: Content

    @model_validator(mode="before")
    @classmethod
    def _parse_source(cls, block: dict[str, Any]) -> dict[str, Any]:
        return {"type": "image", "content": [parse_image(block)]}


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


def _parse_result(value: Any) -> list[Content | ToolReferenceBlock]:
    """Accept what a message's content may be, with references to tools among its parts."""
    if not isinstance(value, list):
        return [parse_content(value)]
    return [
        ToolReferenceBlock.model_validate(part)
        if isinstance(part, dict) and part.get("type") == "tool_reference"
        else parse_content([part])
        for part in value
    ]


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Any], PlainValidator(_parse_result)] = []
    is_error: bool | None = None

    def to_message(self, toolbox: Toolbox) -> Message:
        content = join_contents(
            toolbox.load(part.tool_name) if isinstance(part, ToolReferenceBlock) else part for part in self.content
        )
        if self.is_error:
            content = join_contents(["Error:", content], " ")
        return Message(role="tool", content=content, tool_call_id=self.tool_use_id)


ContentBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock,
    Field(discriminator="type"),
]


class OutputOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None
    format: dict[str, Any] | None = None


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: list[ContentBlock] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    # Only the system's turns have these.
    output_config: OutputOptions | None = None
    clear_at: Literal["next_user_message", "never"] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _list_blocks(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _allow_options_alone(cls, turn: Any) -> Any:
        return {"content": []} | turn if isinstance(turn, dict) and turn.get("output_config") else turn


class ThinkingOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Integer | None = Field(None, ge=0)


class MessagesParameters(Parameters):
    model: ModelName | None = None
    anthropic_version: str | None = None
    system: TextContent = ""
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoiceOptions = ToolChoiceOptions()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputOptions = OutputOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False

    @property
    def ignored_keys(self) -> list[str]:
        unknown = dict(self.unknown)
        for name, options in (("thinking", self.thinking), ("output_config", self.output_config)):
            unknown |= {f"{name}.{key}": value for key, value in (options.model_extra or {}).items() if value}
        if self.effort and self.thinking.type == "disabled":
            unknown["output_config.effort"] = self.effort
        if self.return_full_text:
            unknown["return_full_text"] = True
        return keys_to_report(unknown) + self.ineffective_keys

    @property
    def effort(self) -> Effort | None:
        """The last effort that the request gives. A turn's replaces the one at the top of the body."""
        places = [self.output_config, *(turn.output_config for turn in self.messages)]
        return next((options.effort for options in reversed(places) if options and options.effort), None)

    def to_turn(self, toolbox: Toolbox) -> ChatTurn:
        messages = self._messages(toolbox)
        rule = response_format_rule(self.output_config.format, "output_config.format")
        is_prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        if is_prefilled and not messages[-1].content and len(messages) > 1:
            messages, is_prefilled = messages[:-1], False
        return TurnWithLaterTools(
            messages=messages,
            functions=list(toolbox.available.values()),
            listed=toolbox.listed,
            tool_choice=self.tool_choice.to_choice(),
            thinking=self._thinking(),
            constraint=Constraint(rule, "output_config.format") if rule else None,
            variables=self.chat_template_kwargs,
            end="inside_message" if is_prefilled else "new_turn",
        )

    def _thinking(self) -> Thinking:
        """As at Anthropic, the model thinks only when it is asked to. Clients expect the first block to be the text."""
        if self.thinking.type == "disabled":
            return Thinking(effort="none")
        return Thinking(self.effort or "high", self.thinking.budget_tokens, keys=["thinking"])

    def _messages(self, toolbox: Toolbox) -> list[Message]:
        """Return the conversation as chat messages. As at Anthropic, turns in a row with the same role are one."""
        system = BILLING_LINE.sub("", self.system)
        messages = [Message(role="system", content=system)] if system else []
        for role, turns in groupby(self._shown_turns(), key=attrgetter("role")):
            blocks = [block for turn in turns for block in turn.content]
            messages += [_assistant_message(blocks)] if role == "assistant" else _other_messages(role, blocks, toolbox)
        if not messages:
            raise RequestError("messages: should have a message with content")
        return join_leading_system_messages(messages)

    def _shown_turns(self) -> list[Turn]:
        """Return the turns without those of the system that are empty, or that a later turn of the user has cleared."""
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        return [
            turn
            for index, turn in enumerate(self.messages)
            if turn.role != "system" or (turn.content and (turn.clear_at != "next_user_message" or index >= last_user))
        ]


def _assistant_message(blocks: list[ContentBlock]) -> Message:
    if any(isinstance(block, ToolResultBlock) for block in blocks):
        raise RequestError("messages: a tool_result block should be in a message from the user")
    if any(isinstance(block, ToolChangeBlock) for block in blocks):
        raise RequestError("messages: a tool_addition or tool_removal block should be in a message from the system")
    return assistant_turn(
        thoughts=[block.thinking for block in blocks if isinstance(block, ThinkingBlock)],
        texts=[block.content for block in blocks if isinstance(block, TextBlock | ImageBlock)],
        calls=[
            PastToolCall(id=block.id, function=FunctionCall(name=block.name, arguments=block.input))
            for block in blocks
            if isinstance(block, ToolUseBlock)
        ],
    )


def _other_messages(role: Literal["system", "user"], blocks: list[ContentBlock], toolbox: Toolbox) -> list[Message]:
    """Return a message for each tool's result, and then one for the text and the images."""
    messages, contents = [], []
    for block in blocks:
        if isinstance(block, ThinkingBlock | ToolUseBlock):
            raise RequestError("messages: a thinking or tool_use block should be in a message from the assistant")
        if isinstance(block, ToolResultBlock):
            messages.append(block.to_message(toolbox))
        else:
            contents.append(toolbox.change(block) if isinstance(block, ToolChangeBlock) else block.content)
    if contents or not messages:
        messages.append(Message(role=role, content=join_contents(contents)))
    return messages


def parse_messages(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    parameters = MessagesParameters.parse(body)
    refuse_if_set(parameters.unknown, (*REFUSED_KEYS, "compaction", "mcp_servers", "output_format", "response_format"))
    refuse_several_sequences(parameters)
    if parameters.unknown.get("thread", NEW_THREAD) != NEW_THREAD:
        raise RequestError("thread: this server stores nothing. Send the whole conversation in messages")
    framing: Framing = "named_sse" if parameters.stream else "json"
    toolbox = Toolbox(parameters.tools, parameters.tool_choice)
    turn = parameters.to_turn(toolbox)
    skipped = [f"tools.{tool_type}" for tool_type in dict.fromkeys(toolbox.skipped_types)]
    return turn.to_request(parameters, model_info, framing, [*skipped, *parameters.ignored_keys])


def count_tokens(body: Mapping[str, Any], model_info: ModelInfo) -> Record:
    parameters = MessagesParameters.parse(body)
    prompt = parameters.to_turn(Toolbox(parameters.tools, parameters.tool_choice)).write_prompt(model_info)
    return {"input_tokens": len(tokenize_prompt(prompt, model_info, "messages"))}
