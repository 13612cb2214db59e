"""Arguments as Qwen3-Coder writes them: each between two tags, with strings unquoted. Clients get them as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from utilities.errors import SchemaError
from utilities.text.grammar.json_schema.json_rules import JsonRules, Strings, object_members
from utilities.text.grammar.json_schema.members import members_rule
from utilities.text.grammar.json_schema.options import Array, Constant, Object, Option, Schema, String, Unlisted
from utilities.text.grammar.lark import ANY_REST, ANY_TEXT, Rules, either
from utilities.text.markers import find_marker

NAME_START = "<parameter="
NAME_END = ">\n"
VALUE_END = "\n</parameter>\n"
ARGUMENTS_END = "</function>"
UNLISTED_NAME = r"/[^<>\n]+/"
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # its template writes past values with str()


def write_xml_arguments(arguments: Mapping[str, Any]) -> str:
    values = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in arguments.items()
    }
    return "".join(NAME_START + name + NAME_END + value + VALUE_END for name, value in values.items())


class XmlRules:
    """Adds the rules for a call's arguments to a grammar. They enforce as much as those for JSON do."""

    def __init__(self, rules: Rules, json_rules: JsonRules, footer: str) -> None:
        self._footer = footer  # the terms for what ends a call
        self._rules = rules
        self._json = json_rules
        self._strings = Strings(rules)

    def arguments(self, schema: Schema) -> str | None:
        """Return the terms for the arguments and the footer, or None if no arguments can fit."""
        choices = [terms for option in _objects(schema) if (terms := self._object(option))]
        return either(choices) if choices else None

    def _object(self, option: Object) -> str | None:
        members = object_members(option, self._listed_member, self._unlisted_member)
        return members and members_rule(self._rules, members, option.size, separator="", closing=self._footer)

    def _listed_member(self, name: str, schema: Schema) -> str | None:
        value = None if NAME_END in name else self._value(schema.options)
        return value and f"{json.dumps(NAME_START + name + NAME_END, ensure_ascii=False)} {value}"

    def _unlisted_member(self, group: Unlisted, listed: Iterable[str]) -> str | None:
        value = self._value(group.schema.options)
        if value is None:
            return None
        name = f"({UNLISTED_NAME} & {self._strings.names(group, listed)})"
        return f"{self._rules.terminal(f'{json.dumps(NAME_START)} {name} {json.dumps(NAME_END)}')} {value}"

    def _value(self, options: Sequence[Option]) -> str | None:
        """Return the terms for a value and its closing tag.

        The lexer never goes back, so all that could also begin a text is in one terminal with the text and the tag.
        """
        end = json.dumps(VALUE_END)
        if String() in options:  # then anything is valid, and the reader decides what it is
            return self._rules.lazy(f"{ANY_TEXT} {end} | {json.dumps(VALUE_END.lstrip())}")
        brackets = [bracket for bracket, kind in (("[", Array), ("{", Object)) if any(type(o) is kind for o in options)]
        scalars = [terminal for option in options if (terminal := self._scalar(option, brackets))]
        choices = [self._rules.terminal(f"{either(scalars)} {end}")] if scalars else []
        choices += [f"{terms} {end}" for option in options if (terms := self._json.compound(option))]
        return self._rules.rule(" | ".join(choices)) if choices else None

    def _scalar(self, option: Option, brackets: Sequence[str]) -> str | None:
        """Return the body of a terminal. A text may not begin with one of the `brackets`, which begin other options."""
        match option:
            case Constant(str(text)):
                return None if VALUE_END in text + "\n" else self._strings.exactly(text)
            case Constant(None | bool() as value):
                return either(json.dumps(spelling) for spelling in (str(value), json.dumps(value)))
            case String():
                terminal = self._strings.matching(option)
                beginnings = [rf'({ANY_TEXT} "\n")? {json.dumps(VALUE_END.strip())}', *map(json.dumps, brackets)]
                return terminal and f"({terminal} & ~({either(beginnings)} {ANY_REST}))"
        return self._json.scalar(option)


class XmlArgumentsReader:
    """Turns one call's arguments into JSON as they arrive. A string is passed on at once, and any other value whole.

    If the schema has several options, one argument may decide another's type, so all of them wait for the last.
    """

    def __init__(self, schema: Schema) -> None:
        self._objects = _objects(schema)
        self._held = ""
        self._name: str | None = None  # of the argument that is being read, if any
        self._is_streamed = False  # whether its value is passed on at once
        self._texts: dict[str, list[str]] = {}  # the parts of each value so far

    def feed(self, text: str) -> tuple[str, str | None]:
        """Return the new JSON, and the text after the arguments once they have ended."""
        self._held += text
        written = ""
        while True:
            if self._name is not None:
                written += self._read_value(self._name)
                if self._name is not None:
                    return written, None
            elif self._held.lstrip().startswith(ARGUMENTS_END):
                ending = "}" if self._texts and len(self._objects) == 1 else self._write_all()
                return written + ending, self._held.lstrip()
            elif NAME_END in self._held:
                written += self._read_name()
            else:
                return written, None

    def _read_name(self) -> str:
        name, _, rest = self._held.lstrip().removeprefix(NAME_START).partition(NAME_END)
        prefix = ", " if self._texts else "{"
        self._name, self._texts[name] = name, []
        self._held = "\n" + rest  # an empty value's closing tag may share the line break that ends the name
        if len(self._objects) > 1:
            return ""
        self._is_streamed = all(map(_is_string, self._objects[0].property(name).options))
        return prefix + _quoted(name) + (': "' if self._is_streamed else ": ")

    def _read_value(self, name: str) -> str:
        text, end, self._held = find_marker(self._held, [VALUE_END])
        parts = self._texts[name]
        if text:
            text = text if parts else text.removeprefix("\n")
            parts.append(text)
        if end:
            self._name = None
        if self._is_streamed:
            return _quoted(text)[1:-1] + ('"' if end else "")
        return _as_json("".join(parts), self._objects[0].property(name)) if end and len(self._objects) == 1 else ""

    def _write_all(self) -> str:
        """Return the arguments as the first option that they fit reads them."""
        written = "{}"
        for option in self._objects:
            values = {name: _as_json("".join(parts), option.property(name)) for name, parts in self._texts.items()}
            written = "{" + ", ".join(f"{_quoted(name)}: {value}" for name, value in values.items()) + "}"
            with suppress(SchemaError, RecursionError):
                if option.accepts(json.loads(written)):
                    break
        return written


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _objects(schema: Schema) -> list[Object]:
    return [option for option in schema.options if isinstance(option, Object)]


def _is_string(option: Option) -> bool:
    return isinstance(option, String) or (isinstance(option, Constant) and isinstance(option.value, str))


def _as_json(text: str, schema: Schema) -> str:
    """Return a value as JSON. One that reads as JSON is taken so, unless the schema allows it only as a string."""
    as_json, as_string = PYTHON_CONSTANTS.get(text, text), _quoted(text)
    try:
        value = from_json(as_json, allow_inf_nan=False)
        is_string = isinstance(value, str) or (schema.accepts(text) and not schema.accepts(value))
    except (ValueError, SchemaError, RecursionError):
        return as_string
    return as_string if is_string else as_json
