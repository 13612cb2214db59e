"""Read the keywords of one schema, in any draft's spelling. A loose schema is read as its author meant it."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from types import NoneType
from typing import Any

from utilities.errors import SchemaError
from utilities.text.grammar.json_schema.options import INFINITY, Count, Interval
from utilities.text.grammar.json_schema.patterns import Pattern, parse_pattern
from utilities.text.grammar.json_schema.string_formats import FORMATS

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
JSON_TYPES = {
    NoneType: "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# The names that Python, TypeScript and Java programmers give to those types.
OTHER_TYPE_NAMES = {
    "none": "null",
    "bool": "boolean",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "str": "string",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
# A grammar cannot enforce these. The conditional ones may also list properties.
CONDITIONAL_KEYWORDS = ("if", "dependencies", "dependentSchemas", "$dynamicRef", "$recursiveRef")
UNENFORCEABLE_KEYWORDS = (
    *CONDITIONAL_KEYWORDS,
    *"contains dependentRequired not propertyNames unevaluatedItems unevaluatedProperties uniqueItems".split(),
)
MAX_COUNT = 1 << 24  # no reply is as long, so a higher maximum is none


def _is_schema(value: Any) -> bool:
    return isinstance(value, Mapping | bool)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


# The keywords that constrain a value, each with a test of its form. Any others are annotations.
IS_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: _is_text(value) or _is_list_of(_is_text)(value),
    "nullable": lambda value: isinstance(value, bool),
    "const": lambda value: True,
    "enum": lambda value: isinstance(value, list),
    "items": lambda value: _is_schema(value) or isinstance(value, list),
    "required": _is_list_of(_is_text),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(("$ref", "pattern", "format"), _is_text),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), lambda value: isinstance(value, list)),
    **dict.fromkeys(("properties", "patternProperties"), lambda value: isinstance(value, Mapping)),
    **dict.fromkeys(("additionalProperties", "additionalItems"), _is_schema),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), lambda value: _is_number(value) or type(value) is bool),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _is_count),
}


@dataclass(frozen=True, kw_only=True)
class Keywords:
    """What one schema says about a value. The schemas inside it are still as the client wrote them."""

    types: frozenset[str] | None = None
    enum: list[Any] | None = None
    is_nullable: bool = False  # whether null is allowed, whatever the rest says
    reference: str | None = None
    all_of: list[Any] = field(default_factory=list)
    any_of: list[Any] | None = None
    one_of: list[Any] | None = None

    interval: Interval = field(default_factory=Interval)
    multiple_of: Decimal | None = None

    string_length: Count = field(default_factory=Count)
    patterns: tuple[Pattern, ...] = ()

    array_length: Count = field(default_factory=Count)
    first_items: list[Any] = field(default_factory=list)
    other_items: Any = True

    object_size: Count = field(default_factory=Count)
    properties: Mapping[str, Any] | None = None
    pattern_properties: Mapping[Pattern, Any] = field(default_factory=dict)
    additional_properties: Any = None  # None if the schema does not say
    required: list[str] = field(default_factory=list)


def _says_nothing(keyword: str, value: Any) -> bool:
    """Whether a keyword is unset, as clients write it, or is draft 3's `required` flag on a property."""
    if value is None:
        return keyword != "const"
    return (keyword, value) == ("uniqueItems", False) or (keyword == "required" and isinstance(value, bool))


def read_keywords(schema: Mapping[str, Any], strict: bool) -> Keywords:
    """Return a schema's keywords. One that cannot be enforced is refused if `strict`, and is otherwise skipped."""
    return _KeywordReader(schema, strict).read()


@cache
def _format_pattern(name: str) -> Pattern:
    return parse_pattern(FORMATS[name])


class _KeywordReader:
    def __init__(self, schema: Mapping[str, Any], strict: bool) -> None:
        self._schema = schema
        self._strict = strict
        self._given: dict[str, Any] = {}
        for keyword, value in schema.items():
            if _says_nothing(keyword, value):
                continue
            if keyword == "not" and value in ({}, True):  # how zod writes a value that is absent
                self._given["enum"] = []
            elif keyword in UNENFORCEABLE_KEYWORDS:
                self._skip(f"the keyword {keyword} is not supported")
            elif keyword in IS_WELL_FORMED and IS_WELL_FORMED[keyword](value):
                self._given[keyword] = value
            elif keyword in IS_WELL_FORMED:
                self._skip(f"{keyword} cannot be {reprlib.repr(value)}")

    def read(self) -> Keywords:
        given = self._given
        has_null_default = self._schema.get("default", ...) is None and not self._strict
        first_items, other_items = given.get("prefixItems", []), given.get("items", True)
        if isinstance(other_items, list):  # before the draft of 2020
            first_items, other_items = other_items, given.get("additionalItems", True)
        patterns = [self._pattern(given["pattern"])] if "pattern" in given else []
        patterns += [_format_pattern(given["format"])] if given.get("format") in FORMATS else []
        pattern_properties = {self._pattern(key): inner for key, inner in given.get("patternProperties", {}).items()}
        types = self._types()
        return Keywords(
            types=types,
            enum=[given["const"]] if "const" in given else self._enum(types),
            is_nullable=given.get("nullable", False) or has_null_default,
            reference=given.get("$ref"),
            all_of=given.get("allOf", []),
            any_of=given.get("anyOf"),
            one_of=given.get("oneOf"),
            interval=self._interval(),
            multiple_of=Decimal(str(given["multipleOf"])) if "multipleOf" in given else None,
            string_length=self._count("minLength", "maxLength"),
            patterns=tuple(filter(None, patterns)),
            array_length=self._count("minItems", "maxItems"),
            first_items=first_items,
            other_items=other_items,
            object_size=self._count("minProperties", "maxProperties"),
            properties=given.get("properties"),
            pattern_properties={pattern: inner for pattern, inner in pattern_properties.items() if pattern},
            additional_properties=True if None in pattern_properties else self._additional_properties(),
            required=given.get("required", []),
        )

    def _additional_properties(self) -> Any:
        may_list_more = any(keyword in self._schema for keyword in CONDITIONAL_KEYWORDS)
        return self._given.get("additionalProperties", True if may_list_more else None)

    def _types(self) -> frozenset[str] | None:
        names = self._given.get("type")
        if names is None:
            return None
        names = [names] if isinstance(names, str) else names
        if not self._strict:
            names = [OTHER_TYPE_NAMES.get(name.lower(), name.lower()) for name in names]
        if unknown := set(names) - TYPES:
            self._skip(f"{reprlib.repr(min(unknown))} is not a type")
            return TYPES
        return frozenset([*names, "integer"] if "number" in names else names)

    def _enum(self, types: frozenset[str] | None) -> list[Any] | None:
        """Return the enum. A loose one is skipped if no value has the type, as when an array lists its items there."""
        values: list[Any] | None = self._given.get("enum")
        if values and types and not self._strict and types.isdisjoint(JSON_TYPES[type(value)] for value in values):
            return None
        return values

    def _interval(self) -> Interval:
        def bound(keyword: str, default: Decimal) -> Decimal:
            value = self._given.get(keyword)
            return Decimal(str(value)) if _is_number(value) else default

        # In draft 4, the exclusive keywords are flags on the other two.
        includes_low = self._given.get("exclusiveMinimum") is not True
        includes_high = self._given.get("exclusiveMaximum") is not True
        interval = Interval(bound("minimum", -INFINITY), includes_low, bound("maximum", INFINITY), includes_high)
        exclusive = Interval(bound("exclusiveMinimum", -INFINITY), False, bound("exclusiveMaximum", INFINITY), False)
        return interval.intersection(exclusive)

    def _count(self, minimum_keyword: str, maximum_keyword: str) -> Count:
        maximum = int(self._given.get(maximum_keyword, MAX_COUNT))
        return Count(min(int(self._given.get(minimum_keyword, 0)), MAX_COUNT), maximum if maximum < MAX_COUNT else None)

    def _pattern(self, source: str) -> Pattern | None:
        try:
            return parse_pattern(source)
        except SchemaError as error:
            self._skip(f"the pattern {reprlib.repr(source)} {error}")
            return None

    def _skip(self, problem: str) -> None:
        if self._strict:
            raise SchemaError(problem)
