"""OpenAI's `response_format` and TGI's `grammar`. Clients mix the two, so either field takes both."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from pydantic_core import from_json

from utilities.errors import RequestError
from utilities.text.grammar import ANY_OBJECT, Grammar, json_rule
from utilities.text.tokenizer import Vocabulary

TYPES = ("text", "json_object", "json_schema", "json", "regex")
WRAPPER_KEYS = {"name", "description", "strict"}  # of what holds a schema at OpenAI


def grammar_of(asked: Mapping[str, Any] | None, field: str, vocabulary: Vocabulary) -> Grammar | None:
    rule = rule_of(asked, field)
    return None if rule is None else vocabulary.grammars.compile(f"start: {rule}", field)


def rule_of(asked: Mapping[str, Any] | None, field: str) -> str | None:
    """The right side of a Lark rule, or None for free text."""
    if asked is None:
        return None
    kind, value = asked.get("type"), asked.get("value", asked.get("json_schema", asked.get("schema")))
    if kind not in TYPES:
        raise RequestError(f"{field}.type: should be one of {', '.join(TYPES)}, got {reprlib.repr(kind)}")
    if kind == "text":
        return None
    if kind == "regex":
        if not isinstance(value, str):
            raise RequestError(f"{field}.value: should be a regular expression, got {reprlib.repr(value)}")
        return f"/{regex_to_lark(value, 'dw')}/"  # \d and \w are ASCII, as in JSON Schema's patterns
    if kind == "json_schema" and isinstance(value, dict) and ("schema" in value or value.keys() <= WRAPPER_KEYS):
        value = value.get("schema") or ANY_OBJECT
    return json_rule(ANY_OBJECT if kind == "json_object" and value is None else _schema(value, field))


def _schema(value: Any, field: str) -> Mapping[str, Any]:
    try:
        schema = from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RequestError(f"{field}: the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError(f"{field}: should hold a JSON schema, got {reprlib.repr(value)}")
    return schema
