"""Arguments as Qwen3-Coder writes them: each between two tags, with strings unquoted. Clients get them as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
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
            return self._rules.lazy(f"{ANY_TEXT} {end}")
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
                beginnings = [f"{ANY_TEXT} {json.dumps(VALUE_END.rstrip())}", *map(json.dumps, brackets)]
                return terminal and f"({terminal} & ~({either(beginnings)} {ANY_REST}))"
        return self._json.scalar(option)


class XmlArgumentsReader:
    """Turns one call's arguments into JSON as they arrive. A string is passed on at once, and any other value whole."""

    def __init__(self, schema: Schema) -> None:
        self._objects = _objects(schema)
        self._held = ""
        self._options: list[Option] | None = None  # for the value that is being read, if any
        self._is_text = False  # whether that value can only be a string
        self._value_parts: list[str] = []
        self._has_arguments = False

    def feed(self, text: str) -> tuple[str, str | None]:
        """Return the new JSON, and the text after the arguments once they have ended."""
        self._held += text
        written = ""
        while True:
            if self._options is not None:
                written += self._read_value(self._options)
                if self._options is not None:
                    return written, None
            elif self._held.lstrip().startswith(ARGUMENTS_END):
                return written + ("}" if self._has_arguments else "{}"), self._held.lstrip()
            elif NAME_END in self._held:
                written += self._read_name()
            else:
                return written, None

    def _read_name(self) -> str:
        name, _, self._held = self._held.lstrip().removeprefix(NAME_START).partition(NAME_END)
        self._options = [option for each in self._objects for option in each.property(name).options]
        self._is_text = all(map(_is_string, self._options))
        prefix = ", " if self._has_arguments else "{"
        self._has_arguments = True
        return prefix + json.dumps(name, ensure_ascii=False) + (': "' if self._is_text else ": ")

    def _read_value(self, options: Sequence[Option]) -> str:
        text, end, self._held = find_marker(self._held, [VALUE_END])
        if end:
            self._options = None
        if self._is_text:
            return json.dumps(text, ensure_ascii=False)[1:-1] + ('"' if end else "")
        self._value_parts.append(text)
        if not end:
            return ""
        value = "".join(self._value_parts)
        self._value_parts.clear()
        return _as_json(value, Schema(lambda: options))


def _objects(schema: Schema) -> list[Object]:
    return [option for option in schema.options if isinstance(option, Object)]


def _is_string(option: Option) -> bool:
    return isinstance(option, String) or (isinstance(option, Constant) and isinstance(option.value, str))


def _as_json(text: str, schema: Schema) -> str:
    """Return a value as JSON. One that reads as JSON is taken so, unless the schema allows it only as a string."""
    as_json, as_string = PYTHON_CONSTANTS.get(text, text), json.dumps(text, ensure_ascii=False)
    try:
        value = from_json(as_json, allow_inf_nan=False)
        is_string = isinstance(value, str) or (schema.accepts(text) and not schema.accepts(value))
    except (ValueError, SchemaError, RecursionError):
        return as_string
    return as_string if is_string else as_json
