"""Parse the body of a request for a response."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import BaseModel, Field, field_validator

from utilities.errors import RequestError, validated
from utilities.formats.blocks import Record, refuse_several_sequences
from utilities.formats.chat_turn import MAX_TOOLS, ChatTurn, Effort, Thinking, ToolChoice
from utilities.formats.messages import MAX_MESSAGES, Message, join_leading_system_messages
from utilities.formats.openai import REFUSED_KEYS
from utilities.formats.parameters import Integer, ModelName, Parameters, keys_to_report, refuse_if_set
from utilities.formats.request import Framing, ModelInfo, ParsedRequest
from utilities.formats.responses.compaction import summary_turn
from utilities.formats.responses.items import (
    AdditionalTools,
    CompactionTrigger,
    ConfigurationUpdate,
    Item,
    ReasoningOptions,
    TextOptions,
    list_items,
    to_messages,
)
from utilities.formats.responses.tools import Toolbox, Tools, function_name
from utilities.formats.structured_output import response_format_rule
from utilities.text.grammar.compiler import Constraint
from utilities.types import Route

NO_CONVERSATIONS = "this server stores no conversations. Use previous_response_id, or send the whole of one in input"
NO_BACKGROUND = "this server runs no response in the background. Stream it instead"
UNSUPPORTED_KEYS = {
    "background": NO_BACKGROUND,
    "conversation": NO_CONVERSATIONS,
    "prompt": "this server stores no prompts. Send instructions and input",
}
ENCRYPTED_THOUGHTS = "reasoning.encrypted_content"  # a value of `include`


class ChosenTool(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ResponsesParameters(Parameters):
    SYNONYMS: ClassVar[dict[str, str]] = {**Parameters.SYNONYMS, "max_output_tokens": "max_new_tokens"}

    model: ModelName | None = None
    input: list[Item] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: Integer | None = Field(None, ge=0)
    text: TextOptions = TextOptions()
    include: list[str] = Field([], max_length=32)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field(default_factory=dict, max_length=16)
    stream: bool = False
    store: bool | None = None
    previous_response_id: str | None = None

    _list_items = field_validator("input", mode="before")(list_items)

    @property
    def ignored_keys(self) -> list[str]:
        unknown = {key: value for key, value in self.unknown.items() if (key, value) != ("truncation", "disabled")}
        for source in self._sources_of_options:
            nested = {"reasoning": source.reasoning, "text": source.text}
            for name, options in (nested if source is self else {**nested, "input": source}).items():
                unknown |= {f"{name}.{key}": value for key, value in (options.model_extra or {}).items() if value}
        unknown |= {f"include.{name}": True for name in self.include if name != ENCRYPTED_THOUGHTS}
        if self.return_full_text:
            unknown["return_full_text"] = True
        return keys_to_report(unknown) + self.ineffective_keys

    @property
    def asks_for_compaction(self) -> bool:
        return isinstance(self.input[-1], CompactionTrigger)

    @property
    def effort(self) -> Effort | None:
        return next(filter(None, (source.reasoning.effort for source in self._sources_of_options)), None)

    @property
    def text_format(self) -> dict[str, Any] | None:
        return next(filter(None, (source.text.format for source in self._sources_of_options)), None)

    @property
    def _sources_of_options(self) -> list[ConfigurationUpdate | ResponsesParameters]:
        """Whatever may set `reasoning` and `text`, with the one that wins first."""
        return [*(item for item in reversed(self.input) if isinstance(item, ConfigurationUpdate)), self]

    def gather_tools(self) -> Toolbox:
        added = [tool for item in self.input if isinstance(item, AdditionalTools) for tool in item.tools]
        return Toolbox([*self.tools, *added])

    def to_turn(self, toolbox: Toolbox, model_info: ModelInfo) -> ChatTurn:
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        messages = join_leading_system_messages([*system, *to_messages(self.input)])
        if not messages:
            raise RequestError("input: should have a message")
        if self.asks_for_compaction:
            return summary_turn(messages, model_info)
        rule = response_format_rule(self.text_format, "text.format")
        return ChatTurn(
            messages=messages,
            messages_field="input",
            functions=list(toolbox.functions.values()),
            tool_choice=self._parse_tool_choice(),
            thinking=Thinking.from_openai(self.effort, self.thinking_token_budget, "reasoning.effort"),
            constraint=Constraint(rule, "text.format") if rule else None,
            variables=self.chat_template_kwargs,
        )

    def _parse_tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if choice in ("none", "auto", "required"):
            return ToolChoice(choice, parallel=self.parallel_tool_calls)
        kind = choice.get("type") if isinstance(choice, dict) else None
        if kind in ("function", "custom"):
            chosen = validated(ChosenTool, choice, prefix="tool_choice.")
            return ToolChoice("required", [function_name(chosen.name, chosen.namespace)], parallel=False)
        if kind == "allowed_tools":
            allowed = validated(AllowedTools, choice, prefix="tool_choice.")
            names = [function_name(tool.name, tool.namespace) for tool in allowed.tools]
            return ToolChoice(allowed.mode, names, self.parallel_tool_calls)
        raise RequestError(
            "tool_choice: should be none, auto, required, a function, a custom tool or allowed_tools, got "
            f"{reprlib.repr(choice)}"
        )


class OpenResponse(Protocol):
    """A response that is being streamed."""

    def store_so_far(self, status: str) -> None: ...

    def stop_storing(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ResponsesRequest(ParsedRequest):
    """A parsed request, with what the renderer of a response needs as well."""

    parameters: ResponsesParameters
    toolbox: Toolbox
    repeats_thought_as_summary: bool
    store: Callable[[Record], bool] | None = None  # stores the response, and says whether it had room
    open_streams: MutableMapping[str, OpenResponse] | None = None  # where a stream that is stored lists its ids
    may_pack: bool = True  # false if an output formatter could not read what `encrypted_content` holds


def parse_responses(body: Mapping[str, Any], model_info: ModelInfo, route: Route) -> ResponsesRequest:
    for key, reason in UNSUPPORTED_KEYS.items():
        if body.get(key):
            raise RequestError(f"{key}: {reason}")
    parameters = ResponsesParameters.parse(body)
    refuse_if_set(parameters.unknown, (*REFUSED_KEYS, "response_format"))
    refuse_several_sequences(parameters)
    framing: Framing = "named_sse" if parameters.stream else "json"
    toolbox = parameters.gather_tools()
    ignored = list(dict.fromkeys([*toolbox.ignored, *parameters.ignored_keys]))
    parsed = parameters.to_turn(toolbox, model_info).to_request(parameters, model_info, framing, ignored)
    asks_for_summary = parameters.reasoning.summary not in (None, "none")
    return ResponsesRequest(**vars(parsed), toolbox=toolbox, repeats_thought_as_summary=asks_for_summary)
