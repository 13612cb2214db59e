"""The tools of a Messages request: those that are there from the start, those that come later, and Anthropic's."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Discriminator, Field, Tag

from utilities.errors import MAX_NAME_LENGTH, RequestError
from utilities.formats.chat_turn import MAX_TOOLS, ChatTurn, ToolChoice
from utilities.formats.request import ModelInfo, Prompt
from utilities.text.tools.calls import Function
from utilities.text.tools.tool_format import NAME_PATTERN

HOSTED_SEARCH_PREFIX = "tool_search_tool"  # of the types of the tools with which Anthropic finds deferred tools


class CustomTool(BaseModel):
    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    defer_loading: bool | None = None

    def to_function(self) -> Function:
        return Function(name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict)


class HostedTool(BaseModel):
    """A tool that Anthropic defines, such as its web search. It has no schema that we could give to a model."""

    type: str
    name: str = ""


def _kind_of_tool(tool: Any) -> str:
    return "hosted" if isinstance(tool, dict) and tool.get("type") not in (None, "custom") else "custom"


Tool: TypeAlias = Annotated[
    Annotated[CustomTool, Tag("custom")] | Annotated[HostedTool, Tag("hosted")], Discriminator(_kind_of_tool)
]


class ToolChoiceOptions(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def to_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        mode = "required" if self.type == "any" else self.type
        return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)


class ToolName(BaseModel):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(BaseModel):
    type: Literal["tool_definition"]
    definition: Tool


class ToolChangeBlock(BaseModel):
    """Gives the model a tool, or takes one away, in the middle of a conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ToolName | ToolDefinition = Field(discriminator="type")


class ToolReferenceBlock(BaseModel):
    """A part of a tool's result that gives the model a deferred tool. A client's own search for tools returns these."""

    tool_name: str


class Toolbox:
    """Follows which tools the model has, as a conversation is read from its start.

    Only the `listed` tools go to the chat template. One that comes later is described in the message that brings it, so
    the start of the prompt stays the same, and stays in the prefix cache.
    """

    def __init__(self, tools: Sequence[Tool], choice: ToolChoiceOptions) -> None:
        hosted = [tool for tool in tools if isinstance(tool, HostedTool)]
        custom = [tool for tool in tools if isinstance(tool, CustomTool)]
        if choice.type == "tool" and any(tool.name == choice.name for tool in hosted):
            name = choice.name[:MAX_NAME_LENGTH]
            raise RequestError(
                f"tool_choice: {name!r} is one of Anthropic's own tools, which this server does not have"
            )
        if hosted and not custom:  # Claude Code asks for a web search so, and would take an invented answer for results
            kind = hosted[0].type[:MAX_NAME_LENGTH]
            raise RequestError(f"tools: has only Anthropic's own tools, such as {kind!r}, which this server lacks")

        # We skip Anthropic's search, so the tools that it would have found cannot wait for it.
        defers = not any(tool.type.startswith(HOSTED_SEARCH_PREFIX) for tool in hosted)
        self.listed = [
            tool.to_function() for tool in custom if not (defers and tool.defer_loading) or tool.name == choice.name
        ]
        self.available = {function.name: function for function in self.listed}
        self.skipped_types = [tool.type for tool in hosted]
        self._defined = {tool.name: tool.to_function() for tool in custom}
        self._described = set(self.available)

    def load(self, name: str) -> str:
        """Make a tool available, and return the text that tells the model. Each schema is written only once."""
        if name not in self._defined:
            return f"The tool {name} is not available."
        function = self.available[name] = self._defined[name]
        if name in self._described:
            return f"The tool {name} is available."
        self._described.add(name)
        return f"The tool {name} is available: {json.dumps(function.for_template(), ensure_ascii=False)}"

    def change(self, block: ToolChangeBlock) -> str:
        """Add or remove a tool, and return the text that tells the model."""
        name = block.tool.name if isinstance(block.tool, ToolName) else self._define(block.tool.definition)
        if block.type == "tool_addition":
            return self.load(name)
        self.available.pop(name, None)
        return f"The tool {name} is no longer available."

    def _define(self, tool: Tool) -> str:
        if isinstance(tool, HostedTool):
            self.skipped_types.append(tool.type)
            return tool.name
        self._defined[tool.name] = tool.to_function()
        self._described.discard(tool.name)
        if len(self._defined) > MAX_TOOLS:
            raise RequestError(f"messages: with those that they define, there should be at most {MAX_TOOLS} tools")
        return tool.name


@dataclass(frozen=True, kw_only=True)
class TurnWithLaterTools(ChatTurn):
    """A turn whose `functions` may all be called, though only the `listed` ones go to the chat template."""

    listed: Sequence[Function]

    def write_prompt(self, model_info: ModelInfo) -> Prompt:
        # A template that is given no tools does not teach the model how to call one.
        return ChatTurn.write_prompt(replace(self, functions=self.listed or self.functions), model_info)
