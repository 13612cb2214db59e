"""Arguments as Qwen3-Coder, GLM and many others write them: each between tags, with strings unquoted."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from utilities.errors import SchemaError
from utilities.text.grammar.compiler import GrammarCompiler
from utilities.text.grammar.json_schema.json_rules import JsonRules, Strings, object_members
from utilities.text.grammar.json_schema.members import members_rule
from utilities.text.grammar.json_schema.options import Array, Constant, Object, Option, Schema, String, Unlisted
from utilities.text.grammar.json_schema.python_rules import CONSTANTS, PythonRules, python_as_json
from utilities.text.grammar.lark import ANY_REST, ANY_TEXT, Rules, either
from utilities.text.markers import find_marker, may_become
from utilities.text.tools.syntax import is_string, objects_in, text_without, to_json, unescaped_string

UNLISTED_NAME = r"/[^<>\n]+/"
TYPE = "TYPE"  # stands for the name of a value's type
JSON_TYPES = (str, bool, int | float, type(None), Mapping, list)
WHOLE_STRINGS = re.compile(r"""([^"']|"(\\.|[^"\\])*"|'(\\.|[^'\\])*')*""", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class XmlSyntax:
    """How one argument is written: `name_start name name_end value_start value value_end`.

    Any white space may come before the two starts.
    """

    name_start: str
    name_end: str
    value_start: str = ""
    value_end: str
    type_names: tuple[str, ...] = ()  # what stands for `TYPE` in `value_start`, for each of `JSON_TYPES`
    has_python_values: bool = False  # whether lists and objects may be Python's

    @property
    def markers(self) -> tuple[str, ...]:
        return self.name_start, self.name_end, self.value_start, self.value_end

    @property
    def value_starts(self) -> list[str]:
        """Each form of `value_start`. If there are several, the first is that of a string."""
        start = self.value_start.lstrip()
        return [start.replace(TYPE, name) for name in dict.fromkeys(self.type_names)] or [start]

    @property
    def shared_line_break(self) -> str:
        """The line break that may both end a name and begin the closing tag, if the value is empty."""
        return "\n" if (self.name_end + self.value_start).endswith("\n") and self.value_end.startswith("\n") else ""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(self._write_argument(name, value) for name, value in arguments.items())

    def _write_argument(self, name: str, value: Any) -> str:
        names = (word for kind, word in zip(JSON_TYPES, self.type_names, strict=False) if isinstance(value, kind))
        start = self.name_start + name + self.name_end + self.value_start.replace(TYPE, next(names, ""))
        return start + (value if isinstance(value, str) else to_json(value)) + self.value_end

    def new_rules(self, rules: Rules, compiler: GrammarCompiler, json_rules: JsonRules, footer: str) -> XmlRules:
        return XmlRules(self, rules, compiler, PythonRules(rules) if self.has_python_values else json_rules, footer)

    def new_reader(self, schema: Schema) -> XmlArgumentsReader:
        return XmlArgumentsReader(self, schema)


class XmlRules:
    """Adds the rules for a call's arguments to a grammar."""

    def __init__(
        self, syntax: XmlSyntax, rules: Rules, compiler: GrammarCompiler, json_rules: JsonRules, footer: str
    ) -> None:
        self._syntax = syntax
        self._rules = rules
        self._compiler = compiler
        self._json = json_rules
        self._strings = Strings(rules)
        self._footer = rules.rule(f"{json_rules.space} {footer}")
        self._name_start = rules.rule(f"{json_rules.space} {compiler.literal(syntax.name_start.lstrip())}")
        # It may be spelled out too. llguidance fails if nothing but a special token may follow a bounded number.
        self._value_end = rules.rule(f"{json.dumps(syntax.value_end)} | {compiler.literal(syntax.value_end)}")
        self._value_starts = [
            start and f"{json_rules.space} {compiler.literal(start)}" for start in syntax.value_starts
        ]

    def arguments(self, schema: Schema) -> str | None:
        choices = [terms for option in objects_in(schema) if (terms := self._object(option))]
        return either(choices) if choices else None

    def _object(self, option: Object) -> str | None:
        members = object_members(option, self._listed_member, self._unlisted_member)
        return members and members_rule(self._rules, members, option.size, separator="", closing=self._footer)

    def _listed_member(self, name: str, schema: Schema) -> str | None:
        return None if self._syntax.name_end in name else self._member(to_json(name), schema)

    def _unlisted_member(self, group: Unlisted, listed: Iterable[str]) -> str | None:
        name = f"({UNLISTED_NAME} & {self._strings.names(group, listed)})"
        return self._member(text_without(name, self._syntax.name_end), group.schema)

    def _member(self, name: str, schema: Schema) -> str | None:
        text_start, *other_starts = self._value_starts
        texts = [option for option in schema.options if is_string(option)] if other_starts else schema.options
        values = [f"{text_start} {value}"] if (value := self._value(texts)) else []
        if other_starts and (value := self._json.value(schema)):
            values.append(f"{either(other_starts)} {value} {self._value_end}")
        if not values:
            return None
        named = self._compiler.text_until(self._rules, name, self._syntax.name_end)
        return f"{self._name_start} {named} {self._rules.rule(' | '.join(values))}"

    def _value(self, options: Sequence[Option]) -> str | None:
        """Return the terms for a value and its closing tag, where no tag says whether it is a string.

        The lexer never goes back, so all that could also begin a text is in one terminal with the text and the tag.
        """
        end = self._syntax.value_end
        if String() in options:  # then anything is valid, and the reader decides what it is
            empty = [self._rules.lazy(to_json(end[1:]))] if self._syntax.shared_line_break else []
            return either([self._compiler.text_until(self._rules, ANY_TEXT, end), *empty])
        brackets = _brackets(options)
        scalars = [terminal for option in options if (terminal := self._scalar(option, brackets))]
        choices = [self._compiler.text_until(self._rules, either(scalars), end)] if scalars else []
        compounds = filter(None, map(self._json.compound, options))
        choices += [f"{terms} {self._value_end}" for terms in compounds]
        return either(choices) if choices else None

    def _scalar(self, option: Option, brackets: Sequence[str]) -> str | None:
        """Return the body of a terminal. A text may not begin with one of the `brackets`, which begin other options."""
        end = self._syntax.value_end.rstrip()
        match option:
            case Constant(None | bool() as value):
                return either(json.dumps(spelling) for spelling in (str(value), json.dumps(value)))
            case Constant(str()):
                return unescaped_string(self._strings, option, end)
            case String():
                terminal = unescaped_string(self._strings, option, end)
                return terminal and f"({terminal} & ~({either(map(to_json, [end.lstrip(), *brackets]))} {ANY_REST}))"
        return self._json.scalar(option)


class XmlArgumentsReader:
    """Turns one call's arguments into JSON as they arrive. A string is passed on at once, and any other value whole.

    If the schema has several options, one argument may decide another's type, so all of them wait for the last.
    """

    def __init__(self, syntax: XmlSyntax, schema: Schema) -> None:
        self._syntax = syntax
        self._objects = objects_in(schema)
        self._waits_for_last = len(self._objects) > 1 and not syntax.type_names
        self._held = ""
        self._name: str | None = None  # of the argument that is being read, if any
        self._is_streamed = False  # whether its value is passed on at once
        self._texts: dict[str, list[str]] = {}  # the parts of each value so far

    def feed(self, text: str) -> tuple[str, str | None]:
        self._held += text
        written = ""
        name_start = self._syntax.name_start.lstrip()
        while True:
            if self._name is not None:
                written += self._read_value(self._name)
                if self._name is not None:
                    return written, None
            elif self._held.lstrip().startswith(name_start):
                written += self._read_name(self._held.lstrip().removeprefix(name_start))
                if self._name is None:
                    return written, None
            elif may_become(self._held, [name_start]):
                return written, None
            else:
                ending = "}" if self._texts and not self._waits_for_last else self._write_all()
                return written + ending, self._held.lstrip()

    def _read_name(self, text: str) -> str:
        """Begin an argument, if all that precedes its value has come."""
        name, name_end, rest = text.partition(self._syntax.name_end)
        rest = rest.lstrip() if self._syntax.value_start else rest
        start = next(filter(rest.startswith, self._syntax.value_starts), None)
        if not name_end or start is None:
            return ""
        prefix = ", " if self._texts else "{"
        self._name, self._texts[name] = name, []
        self._held = self._syntax.shared_line_break + rest.removeprefix(start)
        if self._waits_for_last:
            return ""
        if self._syntax.type_names:
            self._is_streamed = start == self._syntax.value_starts[0]
        else:
            self._is_streamed = all(map(is_string, self._objects[0].property(name).options))
        return prefix + to_json(name) + (': "' if self._is_streamed else ": ")

    def _read_value(self, name: str) -> str:
        parts = self._texts[name]
        written = ""
        while self._name is not None:
            text, end, self._held = find_marker(self._held, [self._syntax.value_end])
            if text:
                text = text if parts else text.removeprefix(self._syntax.shared_line_break)
                parts.append(text)
            if self._is_streamed:
                written += to_json(text)[1:-1] + ('"' if end else "")
            if end is None:
                return written
            if self._is_inside_quotes(name):
                parts.append(end)
            else:
                self._name = None
        if self._is_streamed or self._waits_for_last:
            return written
        return "".join(parts) if self._syntax.type_names else self._as_json(name, self._objects[0])

    def _is_inside_quotes(self, name: str) -> bool:
        """Whether a value so far is JSON that ends inside a string, where a closing tag is only text."""
        if self._is_streamed:
            return False
        text = "".join(self._texts[name])
        options = [option for each in self._objects for option in each.property(name).options]
        is_json = self._syntax.type_names or (String() not in options and text.startswith(_brackets(options)))
        return bool(is_json) and not WHOLE_STRINGS.fullmatch(text)

    def _write_all(self) -> str:
        """Return the arguments as the first option that they fit reads them."""
        written = "{}"
        for option in self._objects:
            written = "{" + ", ".join(f"{to_json(name)}: {self._as_json(name, option)}" for name in self._texts) + "}"
            with suppress(SchemaError, RecursionError):
                if option.accepts(json.loads(written)):
                    break
        return written

    def _as_json(self, name: str, option: Object) -> str:
        """Return a value as JSON. One that reads as JSON is taken so, unless the schema allows it only as a string."""
        text, schema = "".join(self._texts[name]), option.property(name)
        is_python = self._syntax.has_python_values and text.startswith(("[", "{"))
        as_json, as_string = python_as_json(text) if is_python else CONSTANTS.get(text, text), to_json(text)
        try:
            value = from_json(as_json, allow_inf_nan=False)
            is_text = isinstance(value, str) or (schema.accepts(text) and not schema.accepts(value))
        except (ValueError, SchemaError, RecursionError):
            return as_string
        return as_string if is_text else as_json


def _brackets(options: Sequence[Option]) -> tuple[str, ...]:
    """Return the brackets with which these options begin."""
    kinds = set(map(type, options))
    return tuple(bracket for bracket, kind in (("[", Array), ("{", Object)) if kind in kinds)
