"""Tool calls: the functions that a request offers, and how a reply's calls of them are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import regex
from pydantic import BaseModel, Field

from utilities.text.grammar.json_schema.options import Object, Schema
from utilities.text.grammar.json_schema.reader import read_schema
from utilities.text.markers import BlankRun, Found, find_marker, may_become, unfinished_marker_as_text
from utilities.text.tools.json_arguments import JsonArgumentsReader
from utilities.text.tools.syntax import ArgumentsReader, objects_in
from utilities.text.tools.tool_format import CALL_AHEAD, NAME, NAME_PATTERN, ToolFormat

NO_PARAMETERS = {"type": "object", "properties": {}}


class Function(BaseModel):
    """A function that the client offers to the model."""

    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def read_arguments(self) -> Schema:
        """Return the schema of the arguments. Unless it says otherwise, only those that it lists are allowed."""
        document = self.parameters or NO_PARAMETERS
        if not isinstance(document.get("type"), list):  # arguments are an object, whatever their author called them
            document = document | {"type": "object"}
        schema = read_schema(document, strict=bool(self.strict))
        objects = objects_in(schema)
        listed = dict.fromkeys(name for option in objects for name in option.properties)

        def closed(option: Object) -> Object:
            return replace(option, properties={name: option.property(name) for name in listed}, unlisted=())

        options = [closed(option) if option.is_open_by_default else option for option in objects]
        return Schema(lambda: options)

    def read_argument_types(self) -> Schema:
        """Return a schema with no more than each argument's `type`, which can be read whatever the rest is."""
        properties = (self.parameters or {}).get("properties")
        listed = properties.items() if isinstance(properties, Mapping) else ()
        types = {name: {"type": inner.get("type")} for name, inner in listed if isinstance(inner, Mapping)}
        return read_schema({"type": "object", "properties": types}, strict=False)

    def for_template(self) -> dict[str, Any]:
        """Return the tool with every key filled in. Hermes' templates need those that OpenAI lets a client omit."""
        function = {"name": self.name, "description": "", **self.model_dump(exclude_none=True)}
        function["parameters"] = _without_null_keywords(function.get("parameters", NO_PARAMETERS))
        return {"type": "function", "function": function}


def _without_null_keywords(schema: Any) -> Any:
    """Return a copy of a schema without the likes of `"required": null`, which clients write for an unset field."""
    if isinstance(schema, list):
        return list(map(_without_null_keywords, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in ("const", "default")}
    for key, value in kept.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
            kept[key] = {name: _without_null_keywords(inner) for name, inner in value.items()}
        elif key in ("items", "anyOf", "oneOf"):
            kept[key] = _without_null_keywords(value)
    return kept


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
    unenforced: frozenset[str] = frozenset()  # the functions that take any arguments, as no grammar fits their schema
    _schemas: dict[str, Schema] = field(default_factory=dict, init=False, compare=False)

    def arguments_schema(self, name: str) -> Schema:
        """Return the schema of a function's arguments. It is read once, for both the grammar and the readers."""
        if name not in self._schemas:
            function = self.functions[name]
            self._schemas[name] = (
                function.read_argument_types() if name in self.unenforced else function.read_arguments()
            )
        return self._schemas[name]

    @property
    def allows_free_text(self) -> bool:
        return not (self.required or self.has_constraint)

    @property
    def call_ahead(self) -> str:
        """A regular expression for the text after an opening that makes it a call, and not a mention."""
        if not self.tool_format.headers[0].startswith(NAME):
            return CALL_AHEAD
        initials = "".join(sorted({name[0] for name in self.functions if not name[0].isascii()}))
        return f"({CALL_AHEAD}|[A-Za-z0-9_{initials}])"


class ToolCallReader:
    """Splits one sequence's answer into content and tool calls as it arrives.

    It returns only what is certain, so nothing is ever taken back, and the result does not depend on where the text is
    cut. The grammar has checked all that follows an opening marker, so there the reader only looks for each header, and
    for the end of the arguments after it.
    """

    def __init__(self, tool_parser: ToolParser) -> None:
        self._parser = tool_parser
        self._format = tool_parser.tool_format
        self._held = ""  # text that cannot be returned until more has come
        self._blank_run = BlankRun()
        self._state: Literal["start", "content", "header", "arguments", "footer"] = "start"
        self._arguments: ArgumentsReader = JsonArgumentsReader()
        self._call_count = 0
        self._has_text_since_call = True

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Take the next piece of text, and return the content and the parts of calls that it makes certain."""
        self._held += self._blank_run.pass_on(text, self._held, is_last)
        content = ""
        deltas: list[ToolCallDelta] = []
        while True:
            state, call_count = self._state, self._call_count
            if state == "start":
                self._read_start(is_last)
            elif state == "content":
                content += self._read_content(is_last)
            elif state == "footer":
                self._read_footer()
            else:
                deltas += self._read_call(is_last)
            if (self._state, self._call_count) == (state, call_count):
                return content, deltas

    def _read_start(self, is_last: bool) -> None:
        """Look for the ways to begin a call that count only at the reply's start, once it is long enough to tell."""
        text = self._held.lstrip()
        ordinary_openings = () if self._parser.allows_free_text else self._format.openings
        openings = [opening.lstrip() for opening in (*ordinary_openings, *self._format.first_openings)]
        header = self._format.header_pattern.match(text, partial=True) if self._format.opening_is_optional else None
        if opening := next(filter(text.startswith, openings), None):
            self._held, self._state = text.removeprefix(opening), "header"
        elif header and not header.partial and self._format.name_in(header) in self._parser.functions:
            self._state = "header"
        elif not (may_become(text, openings) or (header and header.partial)):
            self._state = "content"
        elif is_last:
            self._held, self._state = self._held if header else unfinished_marker_as_text(self._held), "content"

    def _read_content(self, is_last: bool) -> str:
        openings = self._format.openings if self._parser.allows_free_text or self._call_count else ()
        before, opening, after = self._find_opening(openings)
        if opening:
            self._held, self._state = after, "header"
            return before.rstrip()
        content = before.rstrip()  # the white space before a marker is dropped, and so is that after the last call
        self._has_text_since_call |= bool(content)
        if is_last:
            self._held = ""
            return before + unfinished_marker_as_text(after) if self._has_text_since_call else ""
        self._held = before[len(content) :] + after
        return content

    def _read_call(self, is_last: bool) -> list[ToolCallDelta]:
        name = self._read_header() if self._state == "header" else None
        if self._state == "header":
            return []
        # The newest character waits for the next token. Where a stream's pieces are cut is part of its format.
        ready = self._held if is_last else self._held[:-1]
        arguments, rest = self._arguments.feed(ready)
        self._held = (rest or "") + self._held[len(ready) :]
        if rest is not None:
            self._state = "footer" if self._format.opens_each_call or self._format.has_text_after_end else "header"
        return [ToolCallDelta(self._call_count - 1, name, arguments)] if name or arguments else []

    def _read_header(self) -> str | None:
        """Begin the next call if its header has come, and return its function's name."""
        header = self._format.header_pattern.search(self._held)
        if header is None:
            return None
        name = self._format.name_in(header)
        self._held, self._state = self._held[header.end() :], "arguments"
        self._call_count += 1
        self._arguments = self._format.syntax.new_reader(self._parser.arguments_schema(name))
        return name

    def _read_footer(self) -> None:
        """Go on to the text after a call, or to a next call that has no opening of its own."""
        if footer := self._format.last_footer_pattern.match(self._held):
            self._held, self._state = self._held[footer.end() :], "content"
            self._has_text_since_call = False
        elif self._format.header_pattern.search(self._held):
            self._state = "header"

    def _find_opening(self, openings: Sequence[str]) -> Found:
        """Do as `find_marker` does with the held text, but pass over an opening that is only mentioned."""
        passed, text = "", self._held
        while True:
            before, opening, after = find_marker(text, openings)
            if opening is None or opening != self._format.mentioned_opening:
                return Found(passed + before, opening, after)
            call_ahead = regex.match(self._parser.call_ahead, after, partial=True)
            if call_ahead and call_ahead.partial:
                return Found(passed + before, None, opening + after)
            if call_ahead:
                return Found(passed + before, opening, after)
            passed, text = passed + before + opening, after
