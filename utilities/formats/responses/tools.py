"""The kinds of tool that a request can list, and the plain functions that the model sees in their place."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, Discriminator, Field, Tag

from utilities.errors import RequestError, SchemaError
from utilities.formats.chat_turn import MAX_TOOLS
from utilities.system.preparation import check_interrupted
from utilities.text.grammar.json_schema.options import Schema
from utilities.text.grammar.json_schema.patterns import parse_pattern
from utilities.text.grammar.json_schema.reader import read_schema
from utilities.text.grammar.regular import lark_to_regex, with_unicode_classes
from utilities.text.tools.calls import Function
from utilities.text.tools.tool_format import MAX_NAME_LENGTH, NAME_PATTERN

DEFAULT_NAMESPACE = "functions"  # at OpenAI, that of every tool which has no other
SYNTAX_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}
INPUT = "input"  # the one argument of the function that stands for a free-form tool
INPUT_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
# The whole characters at the start of a JSON string's contents. Half of a surrogate pair is not one.
WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*')

ToolName: TypeAlias = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]


class FunctionTool(Function):
    type: Literal["function"]


class TextFormat(BaseModel):
    type: Literal["text"] = "text"


class GrammarFormat(BaseModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str

    def as_pattern(self) -> str | None:
        """Return the grammar as a schema's `pattern`, or None if it cannot be one."""
        check_interrupted()
        try:
            expression = self.definition if self.syntax == "regex" else lark_to_regex(self.definition)
            return parse_pattern(f"^(?:{with_unicode_classes(expression)})$").source
        except (SchemaError, RecursionError):
            return None


class CustomTool(BaseModel):
    """A free-form tool, which takes one text instead of JSON."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Annotated[TextFormat | GrammarFormat, Field(discriminator="type")] | None = None


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


class HostedTool(BaseModel):
    """A tool that OpenAI runs, such as web search, or that only its own models are trained to call."""

    type: str


def _kind_of_tool(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    if kind in ("custom", "namespace"):
        return str(kind)
    return "hosted" if isinstance(kind, str) and kind != "function" else "function"


Tool: TypeAlias = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind_of_tool),
]
Tools: TypeAlias = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


def function_name(name: str, namespace: str | None) -> str:
    """Return the name under which the model knows a tool. Every format of calls allows underscores."""
    return name if namespace in (None, "", DEFAULT_NAMESPACE) else f"{namespace.removesuffix('__')}__{name}"


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class Toolbox:
    """A request's tools as functions, with the way back from each function's name to its tool."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.functions: dict[str, Function] = {}
        self.callees: dict[str, Callee] = {}
        self.ignored: list[str] = []  # what to report as having no effect
        for tool in tools:
            if isinstance(tool, HostedTool):
                self.ignored.append(f"tools.{tool.type}")
            elif isinstance(tool, Namespace):
                for index, inner in enumerate(tool.tools):
                    self._add(inner, tool.name, preface=None if index else tool.description)
            else:
                self._add(tool)

    def _add(self, tool: FunctionTool | CustomTool, namespace: str | None = None, preface: str | None = None) -> None:
        """Add a tool, or replace an earlier version of it. `preface` describes its namespace, if it is the first."""
        name = function_name(tool.name, namespace)
        if len(name) > MAX_NAME_LENGTH:
            raise RequestError(
                f"tools: {name} has {len(name)} characters with its namespace, and the limit is {MAX_NAME_LENGTH}"
            )
        if name in self.callees and self.callees[name].name != tool.name:
            raise RequestError(f"tools: two tools would both be called {name}, with their namespaces. Rename one")
        if name not in self.callees and len(self.callees) == MAX_TOOLS:
            raise RequestError(f"tools: should have at most {MAX_TOOLS}, with those in namespaces and in input")
        description = f"{namespace}: {preface}\n\n{tool.description or ''}".rstrip() if preface else tool.description
        if isinstance(tool, CustomTool):
            self.functions[name] = self._free_form_function(name, description, tool.format)
        else:
            self.functions[name] = Function(
                name=name, description=description, parameters=tool.parameters, strict=tool.strict
            )
        self.callees[name] = Callee(tool.name, namespace, isinstance(tool, CustomTool))

    def _free_form_function(
        self, name: str, description: str | None, text_format: TextFormat | GrammarFormat | None
    ) -> Function:
        """Return the function that takes a free-form tool's text. It is strict, so that the text can always be read."""
        about_text, pattern = "The tool's whole input, as raw text.", None
        if isinstance(text_format, GrammarFormat):
            about_text += f" It must match this {SYNTAX_NAMES[text_format.syntax]}:\n{text_format.definition.strip()}"
            pattern = text_format.as_pattern()
            if pattern is None:
                self.ignored.append(f"tools.{name}.format")
        parameters = _one_text({"description": about_text})
        return FreeFormFunction(name=name, description=description, parameters=parameters, strict=True, pattern=pattern)


class FreeFormFunction(Function):
    """A function of one text. The model is shown the text's grammar as its author wrote it, and not as a pattern."""

    pattern: str | None = Field(exclude=True)

    def read_arguments(self) -> Schema:
        return read_schema(_one_text({"pattern": self.pattern} if self.pattern else {}), strict=True)


def _one_text(keywords: dict[str, str]) -> dict[str, Any]:
    properties = {INPUT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [INPUT], "additionalProperties": False}


class InputReader:
    """Reads a free-form tool's text out of its function's JSON arguments, as those arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_in_text = False

    def feed(self, arguments: str) -> str:
        """Take the next piece of the arguments, and return the characters of the text that it completes."""
        self._unread += arguments
        if not self._is_in_text:
            opening = INPUT_OPENING.match(self._unread)
            if opening is None:
                return ""
            self._unread, self._is_in_text = self._unread[opening.end() :], True
        whole = WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
