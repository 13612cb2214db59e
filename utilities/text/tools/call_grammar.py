"""The rules for tool calls: all that follows the opening marker."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from utilities.text.grammar.compiler import GrammarCompiler
from utilities.text.grammar.json_schema.json_rules import JsonRules, satisfiable
from utilities.text.grammar.json_schema.options import ANY_OBJECT, Schema
from utilities.text.grammar.lark import Rules, either
from utilities.text.tools.calls import ToolParser
from utilities.text.tools.tool_format import IDENTIFIER, IDENTIFIER_PATTERN, SPACE, split_pieces

ANY_ARGUMENTS = Schema(lambda: [ANY_OBJECT])


class CallRules:
    """Adds the rules for the calls that one request allows to a grammar."""

    def __init__(self, rules: Rules, compiler: GrammarCompiler, tools: ToolParser) -> None:
        self._rules = rules
        self._compiler = compiler
        self._tools = tools
        self._format = tools.tool_format
        self._json = JsonRules(rules)
        footer = rules.rule(self._texts(self._format.footers))
        self._syntax = self._format.syntax.new_rules(rules, compiler, self._json, footer)
        self._arguments = {name: rules.rule(self._arguments_of(name)) for name in tools.functions}

        header = self._format.header
        # JSON's white space may come before the arguments, whatever the header ends in.
        ending = rules.rule(self._any_of(_without_last_space(pieces) for pieces in header.endings))
        named = [f"{self._name(name)} {ending} {self._json.space} {terms}" for name, terms in self._arguments.items()]
        self._call = rules.rule(f"{self._any_of(header.beginnings)} {either(named)}")

    def calls(self, several: bool) -> str:
        """Return the terms for the calls that follow one opening, with nothing between them."""
        separator = self._format.separator
        more = f"({self._texts([separator])} {self._call})*" if several and separator is not None else ""
        return f"{self._texts(self._format.starts)} {self._call} {more} {self._texts([self._format.end])}"

    def all_calls(self) -> str:
        """Return the terms for the calls of a turn, with nothing between them and nothing after them."""
        return self._rules.rule(f"{self.calls(several=self._tools.parallel)} {self._json.space}")

    def bare_calls(self) -> dict[str, str]:
        """Return the terms for the rest of each function's call, by a terminal for its whole header.

        Free text may begin as a call with no opening does. The lexer can follow both only if the header is one piece.
        """
        beginnings, _, endings = self._format.header
        beginning = self._rules.terminal(self._any_of(beginnings))
        ending = self._rules.terminal(self._any_of(map(_without_last_space, endings)))
        space = self._json.space
        return {
            self._rules.terminal(f"{beginning} {self._name(name)} {ending}"): f"{space} {terms}"
            for name, terms in self._arguments.items()
        }

    def _name(self, name: str) -> str:
        return self._json.quoted(name) if self._format.header.is_name_quoted else json.dumps(name, ensure_ascii=False)

    def _arguments_of(self, name: str) -> str:
        """Return the terms for a function's arguments, and the footer after them."""
        schema = ANY_ARGUMENTS if name in self._tools.unenforced else self._tools.arguments_schema(name)
        return satisfiable(self._syntax.arguments(schema))

    def _texts(self, texts: Iterable[str]) -> str:
        return self._any_of(map(split_pieces, texts))

    def _any_of(self, alternatives: Iterable[Sequence[str]]) -> str:
        placeholders = {SPACE: self._json.space, IDENTIFIER: f"/{IDENTIFIER_PATTERN}/"}
        return either(
            " ".join(placeholders.get(piece) or self._compiler.literal(piece) for piece in pieces) or '""'
            for pieces in alternatives
        )


def _without_last_space(pieces: Sequence[str]) -> Sequence[str]:
    return pieces[:-1] if pieces and pieces[-1] == SPACE else pieces
