"""Write the Lark rules for JSON that fits a schema, with any white space, escapes and order of properties."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import groupby
from typing import Any

from utilities.errors import SchemaError
from utilities.text.grammar.json_schema.characters import ALL, PLAIN, Characters, as_in_json, as_written, characters
from utilities.text.grammar.json_schema.members import Members, members_rule, repeated
from utilities.text.grammar.json_schema.numbers import number_terminal
from utilities.text.grammar.json_schema.options import (
    Array,
    Constant,
    Count,
    Interval,
    Number,
    Object,
    Option,
    Schema,
    String,
    Unlisted,
)
from utilities.text.grammar.json_schema.patterns import Pattern
from utilities.text.grammar.json_schema.reader import read_schema
from utilities.text.grammar.lark import Rules, either

# Between two tokens of JSON. Without a limit, a small model can write white space up to its last token.
WHITE_SPACE = r"[ \t\r\n]{1,8}|[ \t\r\n]{0,3}\n[ \t]{1,64}"
MAX_SPELLED_CONSTANTS = 128  # the lexer cannot follow every spelling of a longer enum, so that has only Python's
MAX_MULTIPLE = 1 << 53  # llguidance takes no higher bound


def json_rule(document: Mapping[str, Any]) -> str:
    """Return the right side of a Lark rule for a whole reply of this schema, or raise `SchemaError`."""
    rules = Rules()
    start = satisfiable(JsonRules(rules, is_unseen=True).value(read_schema(document, strict=True)))
    return f"%lark {{\n{rules.source(start)}\n}}"


def satisfiable(terms: str | None) -> str:
    """Return the terms for a value that must be there."""
    if terms is None:
        raise SchemaError("no value fits the schema")
    return terms


class Strings:
    """Writes terminals for the characters of a string, in one spelling: as they are, or as JSON has them."""

    def __init__(self, rules: Rules, spell: Callable[[Characters], str] = as_written) -> None:
        self._rules = rules
        self._spell = spell
        self._terminals: dict[Characters | Pattern, str] = {}

    def exactly(self, text: str) -> str:
        terms: list[str] = []
        for is_plain, run in groupby(text, key=lambda character: character in PLAIN):
            part = "".join(run)
            terms += [json.dumps(part)] if is_plain else [self._one_of(characters(each)) for each in part]
        return " ".join(terms) or '""'

    def matching(self, string: String) -> str | None:
        if not string.length.is_possible:
            return None
        conditions = list(map(self._pattern, string.patterns))
        if not conditions or string.length != Count():
            conditions.append(repeated(self._one_of(ALL), string.length) or '""')
        return f"({' & '.join(conditions)})"

    def names(self, group: Unlisted, listed: Iterable[str]) -> str:
        """Return the terminal for the names of a group of unlisted properties."""
        taken = list(map(self._pattern, group.unmatched))
        taken += map(self.exactly, listed)
        exclusion = f" & ~{either(taken)}" if taken else ""
        return f"({self.matching(String(patterns=group.matched))}{exclusion})"

    def _pattern(self, pattern: Pattern) -> str:
        if pattern not in self._terminals:
            self._terminals[pattern] = self._rules.terminal(pattern.write(self._one_of))
        return self._terminals[pattern]

    def _one_of(self, some: Characters) -> str:
        if some not in self._terminals:
            self._terminals[some] = self._rules.terminal(f"/{self._spell(some)}/")
        return self._terminals[some]


class JsonRules:
    """Adds the rules for values to a grammar. A method returns Lark terms, or None if no value can fit.

    With `is_unseen`, the model has not been shown the schema, so it is led to the required properties before it may
    invent others. If there is no optional one to lose, they also keep their order, which lets an author put the reasons
    before the answer.
    """

    def __init__(self, rules: Rules, is_unseen: bool = False) -> None:
        self._rules = rules
        self._is_unseen = is_unseen
        self._strings = Strings(rules, as_in_json)
        self._values: dict[Schema, str | None] = {}
        self._recursive: set[Schema] = set()
        self.space = f"{rules.terminal(f'/{WHITE_SPACE}/')}?"
        self._colon = rules.rule(f'{self.space} ":" {self.space}')
        self._comma = rules.rule(f'{self.space} "," {self.space}')

    def value(self, schema: Schema) -> str | None:
        if schema in self._values:
            self._recursive.add(schema)
            return self._values[schema]
        if not any(isinstance(option, Array | Object) for option in schema.options):
            terms = self.any_of(schema.options)
            self._values[schema] = terms and self._rules.rule(terms)
            return self._values[schema]
        self._values[schema] = name = self._rules.new_name()  # first, since the value may contain its like
        if terms := self.any_of(schema.options):
            self._rules.define(name, terms)
        elif schema in self._recursive:
            raise SchemaError("no value fits a part of the schema that contains itself")
        else:
            self._values[schema] = None
        return self._values[schema]

    def any_of(self, options: Sequence[Option]) -> str | None:
        is_long = len(options) > MAX_SPELLED_CONSTANTS
        scalars = [terminal for option in options if (terminal := self.scalar(option, is_long))]
        choices = [self._rules.terminal(" | ".join(scalars))] if scalars else []
        choices += [terms for terms in map(self.compound, options) if terms]
        return either(choices) if choices else None

    def quoted(self, text: str) -> str:
        """Return the terminal for one string."""
        return self._rules.terminal(str(self._string(lambda strings: strings.exactly(text))))

    def scalar(self, option: Option, is_one_of_many: bool = False) -> str | None:
        """Return the body of a terminal, for an option that is one."""
        match option:
            case Constant(str() | float() as value) if is_one_of_many:
                return self._constant(value)
            case Constant(str(text)):
                return self._string(lambda strings: strings.exactly(text))
            case Constant(float(number)):
                exact = Decimal(str(number))
                return number_terminal(self._rules, Interval(exact, True, exact, True), is_integer=False)
            case Constant(value):
                return self._constant(value)
            case String():
                return self._string(lambda strings: strings.matching(option))
            case Number(factors=()):
                return number_terminal(self._rules, option.interval, option.is_integer)
        return None

    def compound(self, option: Option) -> str | None:
        """Return the terms for an option that is not a terminal."""
        match option:
            case Array():
                return self._array(option)
            case Object():
                return self._object(option)
            case Number() if option.factors and not option.interval.is_empty:
                return self._rules.rule(_multiples_rule(option))
        return None

    def _array(self, array: Array) -> str | None:
        length = array.length
        items: list[str] = []  # the terms for the first items, and last those for all the others
        for schema in (*array.first_items, array.other_items):
            terms = self.value(schema) if length.maximum != len(items) else None
            if terms is None:
                length = length._replace(maximum=len(items))
                break
            items.append(terms)
        if not length.is_possible:
            return None
        closing = f'{self.space} "]"'
        choices = ['"]"'] if length.allows(0) else []
        if items:
            rest = f"{repeated(f'{self._comma} {items[-1]}', length.after(len(items)))} {closing}"
            for count in range(len(items) - 1, 0, -1):  # `rest` becomes what follows the first `count` items
                going_on = f"{self._comma} {items[count]} {rest}"
                rest = self._rules.rule(f"{going_on} | {closing}" if length.allows(count) else going_on)
            choices.append(f"{items[0]} {rest}")
        return f'"[" {self.space} {either(choices)}'

    def _object(self, option: Object) -> str | None:
        members = object_members(option, self._listed_member, self._unlisted_member)
        if members is None:
            return None
        if self._is_unseen:
            members = members._replace(required_in_order=not members.optional, unlisted_last=True)
        closing = self._rules.rule(f'{self.space} "}}"')
        terms = members_rule(self._rules, members, option.size, self._comma, closing)
        return terms and f'"{{" {self.space} {terms}'

    def _listed_member(self, name: str, schema: Schema) -> str | None:
        value = self.value(schema)
        return value and f"{self.quoted(name)} {self._colon} {value}"

    def _unlisted_member(self, group: Unlisted, listed: Iterable[str]) -> str | None:
        value = self.value(group.schema)
        name = value and self._string(lambda strings: strings.names(group, listed))
        return name and f"{self._rules.terminal(name)} {self._colon} {value}"

    def _string(self, write: Callable[[Strings], str | None]) -> str | None:
        """Return the body of a terminal for a string, of which `write` gives the characters."""
        text = write(self._strings)
        return text and rf'"\"" {text} "\""'

    def _constant(self, value: object) -> str:
        spellings = dict.fromkeys(self._spellings(value))
        return " | ".join(json.dumps(spelling, ensure_ascii=False) for spelling in spellings)

    def _spellings(self, value: object) -> list[str]:
        """Return the usual ways to write a constant."""
        return [json.dumps(value, ensure_ascii=escapes) for escapes in (False, True)]


def object_members(
    option: Object,
    write_listed: Callable[[str, Schema], str | None],
    write_unlisted: Callable[[Unlisted, Iterable[str]], str | None],
) -> Members | None:
    """Return the terms for each member that an object can have, or None if it cannot have a required one."""
    listed = {name: terms for name, schema in option.properties.items() if (terms := write_listed(name, schema))}
    if not option.required <= listed.keys():
        return None
    return Members(
        required=[terms for name, terms in listed.items() if name in option.required],
        optional=[terms for name, terms in listed.items() if name not in option.required],
        unlisted=[terms for group in option.unlisted if (terms := write_unlisted(group, option.properties))],
    )


def _multiples_rule(number: Number) -> str:
    """Leave `multipleOf` to llguidance, whose lexer can divide."""
    low, includes_low, high, includes_high = number.interval
    bounds = {
        "minimum" if includes_low else "exclusiveMinimum": low,
        "maximum" if includes_high else "exclusiveMaximum": high,
    }
    schema = {
        "type": "integer" if number.is_integer else "number",
        **{keyword: float(bound) for keyword, bound in bounds.items() if abs(bound) <= MAX_MULTIPLE},
        "allOf": [{"multipleOf": float(factor)} for factor in number.factors],
        "x-guidance": {"whitespace_flexible": False},
    }
    return f"%json {json.dumps(schema)}"
