"""What a way of writing a call's arguments must provide: its rules for the grammar, a reader and a writer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Protocol

from utilities.text.grammar.compiler import GrammarCompiler
from utilities.text.grammar.json_schema.json_rules import JsonRules, Strings
from utilities.text.grammar.json_schema.options import Constant, Object, Option, Schema, String
from utilities.text.grammar.lark import ANY_REST, ANY_TEXT, Rules


class ArgumentRules(Protocol):
    def arguments(self, schema: Schema) -> str | None:
        """Return the terms for the arguments and the footer after them, or None if no arguments can fit."""


class ArgumentsReader(Protocol):
    def feed(self, text: str) -> tuple[str, str | None]:
        """Take the next piece of text. Return the new JSON, and the text after the arguments once they have ended."""


class Syntax(Protocol):
    """A way of writing arguments. Its rules enforce as much as those for JSON do, and clients always get JSON."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Its fixed text, in which special tokens must reach the reader."""

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def new_rules(self, rules: Rules, compiler: GrammarCompiler, json_rules: JsonRules, footer: str) -> ArgumentRules:
        """Return the writer of its rules. `footer` has the terms for what ends a call."""

    def new_reader(self, schema: Schema) -> ArgumentsReader: ...


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def objects_in(schema: Schema) -> list[Object]:
    return [option for option in schema.options if isinstance(option, Object)]


def is_string(option: Option) -> bool:
    return isinstance(option, String) or (isinstance(option, Constant) and isinstance(option.value, str))


def text_without(terminal: str, marker: str) -> str:
    """Return the body of a terminal for those of another's texts that do not have a marker in them."""
    return f"({terminal} & ~({ANY_TEXT} {to_json(marker)} {ANY_REST}))"


def unescaped_string(strings: Strings, option: Option, end: str) -> str | None:
    """Return the body of a terminal for a string that has no escapes, and so cannot hold the marker that ends it."""
    match option:
        case Constant(str(text)) if end not in text:
            return strings.exactly(text)
        case String() if terminal := strings.matching(option):
            return text_without(terminal, end)
    return None
