"""OpenAI's Responses format, without stored state: `input` items, answered by output items or their events."""

from __future__ import annotations

import reprlib
import time
from collections.abc import Mapping
from itertools import count, groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from utilities.errors import RequestError, validated
from utilities.formats.base import Format
from utilities.formats.blocks import Block, BlockRenderer, Record, refuse_several_sequences
from utilities.formats.chat_turn import MAX_TOOLS, ChatTurn, Effort, Thinking, ToolChoice
from utilities.formats.content import Content, TextContent
from utilities.formats.messages import (
    MAX_MESSAGES,
    FunctionCall,
    Message,
    PastToolCall,
    assistant_turn,
    join_leading_system_messages,
)
from utilities.formats.openai import REFUSED_KEYS, OpenAiRenderer
from utilities.formats.outputs import OutputGroups, PartKind, SequenceOutput
from utilities.formats.parameters import Integer, ModelName, Parameters, keys_to_report, refuse_if_set
from utilities.formats.request import Framing, ModelInfo, ParsedRequest
from utilities.formats.structured_output import response_format_rule
from utilities.text.grammar.compiler import Constraint
from utilities.text.tools.calls import Function
from utilities.types import Route

STATEFUL_KEYS = ("background", "conversation", "previous_response_id", "prompt")
NOTHING_IS_STORED = "this server stores nothing. Send the whole conversation in input"
TEXT_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: TextContent = ""
    summary: TextContent = ""


class CallItem(FunctionCall):
    type: Literal["function_call"]
    call_id: str


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]


class FunctionTool(Function):
    type: Literal["function"]


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field(max_length=MAX_TOOLS)


class ReasoningOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None


class TextOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: dict[str, Any] | None = None


class ResponsesParameters(Parameters):
    SYNONYMS: ClassVar[dict[str, str]] = {**Parameters.SYNONYMS, "max_output_tokens": "max_new_tokens"}

    model: ModelName | None = None
    input: list[Item] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: Integer | None = Field(None, ge=0)
    text: TextOptions = TextOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field(default_factory=dict, max_length=16)
    stream: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def _list_items(cls, value: Any) -> Any:
        """Accept a lone string as the user's message, and a message that does not give its type."""
        items = [{"role": "user", "content": value}] if isinstance(value, str) else value
        if not isinstance(items, list):
            return items
        return [_with_type(item) if isinstance(item, dict) else item for item in items]

    @property
    def ignored_keys(self) -> list[str]:
        unknown = {key: value for key, value in self.unknown.items() if (key, value) != ("truncation", "disabled")}
        for name, options in (("reasoning", self.reasoning), ("text", self.text)):
            unknown |= {f"{name}.{key}": value for key, value in (options.model_extra or {}).items() if value}
        if self.return_full_text:
            unknown["return_full_text"] = True
        return keys_to_report(unknown) + self.ineffective_keys

    def to_turn(self) -> ChatTurn:
        rule = response_format_rule(self.text.format, "text.format")
        return ChatTurn(
            messages=self._messages(),
            messages_field="input",
            functions=[Function(**tool.model_dump(exclude={"type"})) for tool in self.tools],
            tool_choice=self._parse_tool_choice(),
            thinking=Thinking.from_openai(self.reasoning.effort, self.thinking_token_budget, "reasoning.effort"),
            constraint=Constraint(rule, "text.format") if rule else None,
            variables=self.chat_template_kwargs,
        )

    def _messages(self) -> list[Message]:
        """Return the items as messages. The items of one turn of the assistant's become one message."""
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        for from_assistant, items in groupby(self.input, key=_is_from_assistant):
            if from_assistant:
                messages.append(_join_assistant_items(list(items)))
                continue
            for item in items:
                if isinstance(item, ResultItem):
                    messages.append(Message(role="tool", content=item.output, tool_call_id=item.call_id))
                elif isinstance(item, MessageItem):
                    messages.append(Message(role=item.role, content=item.content))
        return join_leading_system_messages(messages)

    def _parse_tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if choice in ("none", "auto", "required"):
            return ToolChoice(choice, parallel=self.parallel_tool_calls)
        kind = choice.get("type") if isinstance(choice, dict) else None
        if kind == "function":
            return ToolChoice("required", [str(choice.get("name"))], parallel=False)
        if kind == "allowed_tools":
            allowed = validated(AllowedTools, choice, prefix="tool_choice.")
            return ToolChoice(allowed.mode, [tool.name for tool in allowed.tools], self.parallel_tool_calls)
        raise RequestError(
            f"tool_choice: should be none, auto, required, a function or allowed_tools, got {reprlib.repr(choice)}"
        )


def _with_type(item: dict[str, Any]) -> dict[str, Any]:
    if item.get("type") == "item_reference" or item.keys() == {"id"}:
        raise ValueError(f"should not refer to an item by its id: {NOTHING_IS_STORED}")
    return {**item, "type": item.get("type") or "message"}


def _is_from_assistant(item: Item) -> bool:
    return isinstance(item, ReasoningItem | CallItem) or (isinstance(item, MessageItem) and item.role == "assistant")


def _join_assistant_items(items: list[Item]) -> Message:
    return assistant_turn(
        thoughts=[item.content or item.summary for item in items if isinstance(item, ReasoningItem)],
        texts=[item.content for item in items if isinstance(item, MessageItem)],
        calls=[
            PastToolCall(id=item.call_id, function=FunctionCall(name=item.name, arguments=item.arguments))
            for item in items
            if isinstance(item, CallItem)
        ],
    )


def parse_responses(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    for key in STATEFUL_KEYS:
        if body.get(key):
            raise RequestError(f"{key}: {NOTHING_IS_STORED}")
    parameters = ResponsesParameters.parse(body)
    refuse_if_set(parameters.unknown, (*REFUSED_KEYS, "response_format"))
    refuse_several_sequences(parameters)
    framing: Framing = "named_sse" if parameters.stream else "json"
    return parameters.to_turn().to_request(parameters, model_info, framing, parameters.ignored_keys)


class ResponsesRenderer(BlockRenderer):
    """Writes a response with one output item for each block, or the numbered events that build it."""

    ID_PREFIXES: ClassVar[dict[PartKind, str]] = {"thought": "rs_", "text": "msg_", "call": "fc_"}
    parameters: ResponsesParameters

    def __init__(self, parsed: ParsedRequest, model_info: ModelInfo, request_id: str) -> None:
        super().__init__(parsed, model_info, request_id)
        self._created = int(time.time())
        self._event_numbers = count()

    render_error = staticmethod(OpenAiRenderer.render_error)

    def render_stream_error(self, error: RequestError) -> tuple[int, Any]:
        """OpenAI's client raises only for an event that has the key `error`, so the event has that as well."""
        status, body = self.render_error(error)
        return status, self._event("error", code=body["error"]["type"], message=str(error), param=None, **body)

    def render_stream_end(self, outputs: OutputGroups) -> list[Any]:
        response = self._render_whole(outputs[0][0])
        return [self._event(f"response.{response['status']}", response=response)]

    def _render_whole(self, output: SequenceOutput) -> Record:
        is_cut_short = self._is_cut_short(output)
        items = [_render_item(block, is_cut_short and block is self.blocks[-1]) for block in self.blocks]
        return self._render_empty_response() | {
            "status": "incomplete" if is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": items,
            "usage": {
                "input_tokens": output.prompt_length,
                "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output.token_count,
                "output_tokens_details": {"reasoning_tokens": output.reasoning_token_count},
                "total_tokens": output.prompt_length + output.token_count,
            },
        }

    def _render_empty_response(self) -> Record:
        """Return the response as it is before any output. It repeats the request's settings."""
        parameters = self.parameters
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self._created,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": parameters.model or self.model_info.settings.model_name,
            "output": [],
            "usage": None,
            "instructions": parameters.instructions,
            "max_output_tokens": parameters.max_new_tokens,
            "metadata": parameters.metadata,
            "parallel_tool_calls": parameters.parallel_tool_calls,
            "reasoning": {"effort": parameters.reasoning.effort, "summary": None},
            "store": False,
            "temperature": parameters.sampling(0).temperature,
            "text": {"format": parameters.text.format or {"type": "text"}},
            "tool_choice": parameters.tool_choice,
            "tools": [tool.model_dump() for tool in parameters.tools],
            "top_p": parameters.top_p,
        }

    def _render_stream_start(self, output: SequenceOutput) -> list[Record]:
        response = self._render_empty_response()
        return [self._event(kind, response=response) for kind in ("response.created", "response.in_progress")]

    def _render_block_start(self, block: Block) -> list[Record]:
        nothing_yet: Record = {"arguments": ""} if block.part.kind == "call" else {"content": []}
        item = _render_item(block, is_cut_short=False) | nothing_yet | {"status": "in_progress"}
        events = [self._event("response.output_item.added", output_index=block.index, item=item)]
        if block.part.kind != "call":
            events.append(self._item_event("content_part.added", block, part=_render_part(block) | {"text": ""}))
        return events

    def _render_block_delta(self, block: Block, text: str) -> Record:
        return self._text_event("delta", block, delta=text)

    def _render_block_end(self, block: Block, is_cut_short: bool) -> list[Record]:
        if block.part.kind == "call":
            events = [self._text_event("done", block, name=block.part.name, arguments=block.part.text)]
        else:
            events = [
                self._text_event("done", block, text=block.part.text),
                self._item_event("content_part.done", block, part=_render_part(block)),
            ]
        item = _render_item(block, is_cut_short)
        return [*events, self._event("response.output_item.done", output_index=block.index, item=item)]

    def _text_event(self, stage: str, block: Block, **fields: Any) -> Record:
        logprobs: Record = {"logprobs": []} if block.part.kind == "text" else {}
        return self._item_event(f"{TEXT_EVENTS[block.part.kind]}.{stage}", block, **fields, **logprobs)

    def _item_event(self, kind: str, block: Block, **fields: Any) -> Record:
        part = {} if block.part.kind == "call" else {"content_index": 0}
        return self._event(f"response.{kind}", item_id=block.id, output_index=block.index, **part, **fields)

    def _event(self, kind: str, **fields: Any) -> Record:
        return {"type": kind, "sequence_number": next(self._event_numbers), **fields}


def _render_item(block: Block, is_cut_short: bool) -> Record:
    item = {"id": block.id, "status": "incomplete" if is_cut_short else "completed"}
    if block.part.kind == "thought":
        return {"type": "reasoning", **item, "summary": [], "content": [_render_part(block)]}
    if block.part.kind == "text":
        return {"type": "message", **item, "role": "assistant", "content": [_render_part(block)]}
    call_id = block.id.replace("fc_", "call_")
    return {"type": "function_call", **item, "call_id": call_id, "name": block.part.name, "arguments": block.part.text}


def _render_part(block: Block) -> Record:
    if block.part.kind == "thought":
        return {"type": "reasoning_text", "text": block.part.text}
    return {"type": "output_text", "text": block.part.text, "annotations": [], "logprobs": []}


RESPONSES = Format(parse_responses, ResponsesRenderer)
