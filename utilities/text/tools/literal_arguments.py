"""Arguments as in a programming language: `city='Rome', days=[1, 2]`, or in Gemma 4's way, `city:<|"|>Rome<|"|>`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from utilities.text.grammar.compiler import GrammarCompiler
from utilities.text.grammar.json_schema.characters import ALL, as_in_python
from utilities.text.grammar.json_schema.json_rules import JsonRules, Strings, object_members
from utilities.text.grammar.json_schema.members import members_rule
from utilities.text.grammar.json_schema.options import Option, Schema, String, Unlisted
from utilities.text.grammar.json_schema.python_rules import CONSTANTS, ESCAPE, QUOTES, PythonRules, escaped_as_json
from utilities.text.grammar.lark import Rules, either
from utilities.text.markers import find_marker, may_become
from utilities.text.tools.syntax import is_string, objects_in, text_without, to_json, unescaped_string

GEMMA_QUOTE = '<|"|>'
WORD = re.compile(r"[^\s,)\]}]+(?=[\s,)\]}])")  # a number or a constant, once something follows it
INSIDE_QUOTES = {quote: re.compile(rf"(?:[^\\{quote}]|{ESCAPE})*") for quote in QUOTES}


class PythonSyntax:
    markers: tuple[str, ...] = ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={_write_python(value)}" for name, value in arguments.items())

    def new_rules(self, rules: Rules, compiler: GrammarCompiler, json_rules: JsonRules, footer: str) -> PythonArguments:
        return PythonArguments(rules, footer, assignment="=")

    def new_reader(self, schema: Schema) -> LiteralReader:
        return LiteralReader(QUOTES, assignment="=")


class GemmaSyntax:
    markers: tuple[str, ...] = (GEMMA_QUOTE,)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _write_gemma(arguments)[1:-1]

    def new_rules(self, rules: Rules, compiler: GrammarCompiler, json_rules: JsonRules, footer: str) -> GemmaArguments:
        return GemmaArguments(rules, compiler, footer)

    def new_reader(self, schema: Schema) -> LiteralReader:
        return LiteralReader([GEMMA_QUOTE], assignment=":")


PYTHON, GEMMA = PythonSyntax(), GemmaSyntax()


def _write_python(value: Any) -> str:
    return to_json(value) if isinstance(value, str) else repr(value)


def _write_gemma(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_write_gemma(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)


class LiteralRules(PythonRules):
    """Adds the rules for arguments with commas between them, whose names need no quotes."""

    def __init__(self, rules: Rules, footer: str, assignment: str) -> None:
        super().__init__(rules)
        self._footer = rules.rule(f"{self.space} {footer}")
        self._assignment = assignment  # the character between a name and its value
        self._unescaped = Strings(rules)

    def arguments(self, schema: Schema) -> str | None:
        choices = []
        for option in objects_in(schema):
            members = object_members(option, self._listed_argument, self._unlisted_argument)
            choices.append(members and members_rule(self._rules, members, option.size, self._comma, self._footer))
        return either(filter(None, choices)) if any(choices) else None

    def _listed_argument(self, name: str, schema: Schema) -> str | None:
        value = self._argument_value(schema)
        return value and f"{self._name(lambda strings: strings.exactly(name))} {value}"

    def _unlisted_argument(self, group: Unlisted, listed: Iterable[str]) -> str | None:
        value = self._argument_value(group.schema)
        return value and f"{self._name(lambda strings: strings.names(group, listed))} {value}"

    def _argument_value(self, schema: Schema) -> str | None:
        return self.value(schema)

    def _name(self, write: Callable[[Strings], str]) -> str:
        """Return the terms for a name and the assignment. It needs quotes only if it could be read in another way."""
        mark = self._assignment
        pattern = rf"""/[^\s=:,(){{}}\[\]<"']([^{mark}\n]*[^\s{mark}])?/"""
        bare = self._rules.terminal(f'({write(self._unescaped)} & {pattern}) {self.space} "{mark}"')
        return f'({bare} | {self._quoted_name(write)} {self.space} "{mark}") {self.space}'

    def _quoted_name(self, write: Callable[[Strings], str]) -> str:
        return self._rules.terminal(str(self._string(write)))


class PythonArguments(LiteralRules):
    def _argument_value(self, schema: Schema) -> str | None:
        """Return the terms for an argument's value.

        LFM2's templates escape nothing, as in `'it's'`. So where any string will do, an unknown escape is text, and so
        is a quote unless a comma or a parenthesis follows it.
        """
        if String() not in schema.options:
            return self.value(schema)
        strings = []
        for quote in QUOTES:
            character = self._rules.terminal(rf"/{as_in_python(ALL, quote)}|\\[^xuU]/")
            quotes = rf"/({quote}\s*)+/"
            strings.append(rf"{to_json(quote)} ({character} | {quotes} ({character} & ~/[\s,)]/))* {quotes}")
        others = self.any_of([option for option in schema.options if not is_string(option)])
        return either(filter(None, [self._rules.terminal(" | ".join(strings)), others]))


class GemmaArguments(LiteralRules):
    """At every depth, names are bare, and strings stand as they are between two of a special token."""

    def __init__(self, rules: Rules, compiler: GrammarCompiler, footer: str) -> None:
        super().__init__(rules, footer, assignment=":")
        self._compiler = compiler

    def any_of(self, options: Sequence[Option]) -> str | None:
        texts = [text for option in options if (text := unescaped_string(self._unescaped, option, GEMMA_QUOTE))]
        others = super().any_of([option for option in options if not is_string(option)])
        return either(filter(None, [self._in_quotes(either(texts)), others])) if texts else others

    def _listed_member(self, name: str, schema: Schema) -> str | None:
        return self._listed_argument(name, schema)

    def _unlisted_member(self, group: Unlisted, listed: Iterable[str]) -> str | None:
        return self._unlisted_argument(group, listed)

    def _quoted_name(self, write: Callable[[Strings], str]) -> str:
        return self._in_quotes(text_without(f"({write(self._unescaped)})", GEMMA_QUOTE))

    def _in_quotes(self, text: str) -> str:
        return f"{self._compiler.literal(GEMMA_QUOTE)} {self._compiler.text_until(self._rules, text, GEMMA_QUOTE)}"


class LiteralReader:
    """Turns one call's arguments into JSON as they arrive. They end at the first closing bracket that is not theirs."""

    def __init__(self, quotes: Sequence[str], assignment: str) -> None:
        self._quotes = quotes
        self._assignment = assignment
        self._held = ""
        self._written = ["{"]  # the JSON that has not been returned yet
        self._brackets = ["{"]  # those that are open
        self._quote: str | None = None  # that of the string that is being read, if any
        self._is_at_name = True

    def feed(self, text: str) -> tuple[str, str | None]:
        self._held += text
        while self._brackets and (self._read_string(self._quote) if self._quote else self._read_outside_strings()):
            pass
        written, self._written = "".join(self._written), []
        return written, None if self._brackets else self._held

    def _read_outside_strings(self) -> bool:
        """Read the next mark, name or word, and return whether all of it had come."""
        text = self._held = self._held.lstrip()
        if quote := next(filter(text.startswith, self._quotes), None):
            self._quote = quote
            self._take(len(quote), '"')
        elif may_become(text, self._quotes):
            return False
        elif text[0] in "{[,:=)]}":
            self._read_mark(text[0])
        elif self._is_at_name and self._assignment in text:
            name = text.partition(self._assignment)[0]
            self._take(len(name), to_json(name.rstrip()))
        elif not self._is_at_name and (word := WORD.match(text)):
            self._take(word.end(), CONSTANTS.get(word[0], word[0]))
        else:
            return False
        return True

    def _read_mark(self, mark: str) -> None:
        if mark in "{[":
            self._brackets.append(mark)
        elif mark in ")]}":
            self._brackets.pop()
        self._is_at_name = mark in "{," and self._brackets[-1] == "{"
        as_json = {",": ", ", ":": ": ", "=": ": ", ")": "}"}.get(mark, mark)
        self._take(1 if self._brackets else 0, as_json)  # the last bracket is the footer's

    def _read_string(self, quote: str) -> bool:
        """Read on in a string, and return whether it has come to a quote."""
        if quote not in QUOTES:
            text, end, self._held = find_marker(self._held, [quote])
            self._written.append(to_json(text)[1:-1] + ('"' if end else ""))
            self._quote = None if end else quote
            return bool(end)
        if inside := INSIDE_QUOTES[quote].match(self._held):
            self._take(inside.end(), escaped_as_json(inside[0]))
        following = self._held[1:].lstrip()[:1]
        if not (self._held.startswith(quote) and following):
            return False
        if len(self._brackets) == 1 and not self._is_at_name and following not in ",)":
            self._take(1, escaped_as_json(quote))
        else:
            self._quote = None
            self._take(1, '"')
        return True

    def _take(self, length: int, as_json: str) -> None:
        self._held = self._held[length:]
        self._written.append(as_json)
