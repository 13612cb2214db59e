"""Tool calls: the functions that a request offers, and how a reply's calls of them are read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from utilities.text.grammar import ANY_OBJECT, without_null_keywords
from utilities.text.markers import BlankRun, find_marker, may_become, unfinished_marker_as_text
from utilities.text.tool_formats import MAX_NAME_LENGTH, NAME_PATTERN, ToolFormat
from utilities.text.xml_arguments import XmlArgumentsReader

MAX_HEADER_LENGTH = 2 * MAX_NAME_LENGTH  # more than a name and the text around it
JSON_STRUCTURE = re.compile(r'[{}"\\]')


class Function(BaseModel):
    """A function that the client offers to the model."""

    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """The schema of the arguments. Unless it says otherwise, only those that it lists are allowed."""
        schema = without_null_keywords(self.parameters or {"properties": {}})
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return {**closed, **schema, **ANY_OBJECT}

    def for_template(self) -> dict[str, Any]:
        """Return the tool with every key filled in. Hermes' templates need those that OpenAI lets a client omit."""
        function = {"name": self.name, "description": "", **self.model_dump(exclude_none=True)}
        function["parameters"] = without_null_keywords(function.get("parameters", {**ANY_OBJECT, "properties": {}}))
        return {"type": "function", "function": function}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, or as much of it as there is


class ToolCallDelta(NamedTuple):
    """The start of a call, or more of its arguments."""

    call_index: int
    name: str | None  # set only in a call's first delta
    arguments: str


def join_tool_calls(deltas: Iterable[ToolCallDelta]) -> list[ToolCall]:
    names: list[str] = []
    arguments: list[list[str]] = []
    for delta in deltas:
        if delta.name is not None:
            names.append(delta.name)
            arguments.append([])
        arguments[delta.call_index].append(delta.arguments)
    return [ToolCall(name, "".join(parts)) for name, parts in zip(names, arguments, strict=True)]


@dataclass(frozen=True)
class ToolParser:
    """The calls that one request allows. reply_grammar.py enforces them, and a `ToolCallReader` reads each sequence."""

    tool_format: ToolFormat
    functions: Mapping[str, Function]  # by name
    required: bool  # whether the reply must be a call
    parallel: bool  # whether it may hold several
    has_constraint: bool  # whether a reply with no call follows a grammar of the client's

    @property
    def allows_free_text(self) -> bool:
        return not (self.required or self.has_constraint)


class ToolCallReader:
    """Splits one sequence's answer into content and tool calls as it arrives.

    It returns only what is certain, so nothing is ever taken back, and the result does not depend on where the text is
    cut. Content comes first. The grammar has checked all that follows the opening marker, so there the reader only
    looks for each header, and for the end of the arguments after it.
    """

    def __init__(self, tool_parser: ToolParser) -> None:
        self._parser = tool_parser
        self._format = tool_parser.tool_format
        self._held = ""  # text that cannot be returned until more has come
        self._blank_run = BlankRun()
        self._is_at_start = True
        self._is_opened = False
        self._arguments: JsonArgumentsReader | XmlArgumentsReader | None = None
        self._call_count = 0

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Take the next piece of text, and return the content and the parts of calls that it makes certain."""
        self._held += self._blank_run.pass_on(text, self._held, is_last)
        if self._is_at_start:
            self._read_start(is_last)
        if self._is_at_start:
            return "", []
        content = "" if self._is_opened else self._read_content(is_last)
        return content, self._read_calls(is_last) if self._is_opened else []

    def _read_start(self, is_last: bool) -> None:
        """Find out whether the reply begins with a call, once it is long enough to tell."""
        text = self._held.lstrip()
        openings = [opening.lstrip() for opening in (*self._format.openings, *self._format.first_openings)]
        if opening := next(filter(text.startswith, openings), None):
            self._held = text.removeprefix(opening)
            self._is_opened = True
        elif self._format.opening_is_optional and text.startswith(self._format.headers[0][0]):
            # JSON that follows the client's schema begins the same way.
            header = self._format.header_pattern.match(text)
            is_call = header is not None and header[1] in self._parser.functions
            self._is_opened = is_call or not self._parser.has_constraint
            if not (header or self._is_opened or is_last or len(text) > MAX_HEADER_LENGTH):
                return
        elif may_become(text, openings):
            if not is_last:
                return
            self._held = unfinished_marker_as_text(self._held)
        self._is_at_start = False

    def _read_content(self, is_last: bool) -> str:
        openings = self._format.openings if self._parser.allows_free_text else ()
        before, opening, after = find_marker(self._held, openings)
        if opening:
            self._held = after
            self._is_opened = True
            return before.rstrip()
        if is_last:
            return before + unfinished_marker_as_text(after)
        content = before.rstrip()  # the white space before a marker is dropped
        self._held = before[len(content) :] + after
        return content

    def _read_calls(self, is_last: bool) -> list[ToolCallDelta]:
        deltas: list[ToolCallDelta] = []
        while True:
            name = None if self._arguments else self._read_header()
            if self._arguments is None:
                return deltas
            # The newest character waits for the next token. Where a stream's pieces are cut is part of its format.
            ready = self._held if is_last else self._held[:-1]
            arguments, rest = self._arguments.feed(ready)
            self._held = (rest or "") + self._held[len(ready) :]
            if name or arguments:
                deltas.append(ToolCallDelta(self._call_count - 1, name, arguments))
            if rest is None:
                return deltas
            self._arguments = None

    def _read_header(self) -> str | None:
        """Begin the next call if its header has come, and return its function's name."""
        header = self._format.header_pattern.search(self._held)
        if header is None:
            self._held = self._held[-MAX_HEADER_LENGTH:]
            return None
        name: str = header[header.lastindex or 0]
        self._held = self._held[header.end() :]
        self._call_count += 1
        if self._format.syntax == "xml":
            function = self._parser.functions[name]
            self._arguments = XmlArgumentsReader(function.arguments_schema, bool(function.strict))
        else:
            self._arguments = JsonArgumentsReader()
        return name


class JsonArgumentsReader:
    """Passes one call's arguments on as they are, up to the brace that closes them."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._escaped_index = -1  # of the character after a backslash, in the current piece of text

    def feed(self, text: str) -> tuple[str, str | None]:
        """Return the new JSON, and the text after the arguments once they have ended."""
        for match in JSON_STRUCTURE.finditer(text):
            character = match[0]
            if match.start() == self._escaped_index:
                continue
            if character == "\\":
                self._escaped_index = match.end()
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif not self._is_in_string:
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return text[: match.end()], text[match.end() :]
        self._escaped_index -= len(text)
        return text, None
