"""Arguments that are written as a JSON object."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from utilities.text.grammar.compiler import GrammarCompiler
from utilities.text.grammar.json_schema.json_rules import JsonRules
from utilities.text.grammar.json_schema.options import Schema
from utilities.text.grammar.lark import Rules
from utilities.text.tools.syntax import to_json

JSON_STRUCTURE = re.compile(r'[{}"\\]')


class JsonSyntax:
    markers: tuple[str, ...] = ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)

    def new_rules(self, rules: Rules, compiler: GrammarCompiler, json_rules: JsonRules, footer: str) -> JsonArguments:
        return JsonArguments(json_rules, footer)

    def new_reader(self, schema: Schema) -> JsonArgumentsReader:
        return JsonArgumentsReader()


JSON = JsonSyntax()


@dataclass(frozen=True)
class JsonArguments:
    json_rules: JsonRules
    footer: str

    def arguments(self, schema: Schema) -> str | None:
        value = self.json_rules.value(schema)
        return value and f"{value} {self.footer}"


class JsonArgumentsReader:
    """Passes one call's arguments on as they are, up to the brace that closes them."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._escaped_index = -1  # of the character after a backslash, in the current piece of text

    def feed(self, text: str) -> tuple[str, str | None]:
        if not self._depth:
            text = text.lstrip()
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
