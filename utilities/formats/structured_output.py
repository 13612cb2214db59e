"""Parse OpenAI's `response_format` and TGI's `grammar`. Clients mix the two, so either field takes both forms."""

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
WRAPPER_KEYS = {"name", "description", "strict"}  # the other keys of the object in which OpenAI wraps a schema


def compile_response_format(spec: Mapping[str, Any] | None, field: str, vocabulary: Vocabulary) -> Grammar | None:
    """Return the grammar that enforces a response format, or None for free text."""
    rule = response_format_rule(spec, field)
    if rule is None:
        return None
    return vocabulary.grammars.compile(f"start: {rule}", field)


def response_format_rule(spec: Mapping[str, Any] | None, field: str) -> str | None:
    """Return the right side of a Lark rule for a response format, or None for free text."""
    if spec is None:
        return None
    kind = spec.get("type")
    value = next((spec[key] for key in ("value", "json_schema", "schema") if key in spec), None)
    if kind not in TYPES:
        raise RequestError(f"{field}.type: should be one of {', '.join(TYPES)}, got {reprlib.repr(kind)}")
    if kind == "text":
        return None
    if kind == "regex":
        if not isinstance(value, str):
            raise RequestError(f"{field}.value: should be a regular expression, got {reprlib.repr(value)}")
        return f"/{regex_to_lark(value, 'dw')}/"  # \d and \w are ASCII, as in JSON Schema's patterns
    if kind == "json_object" and value is None:
        return json_rule(ANY_OBJECT)
    if kind == "json_schema" and isinstance(value, dict):
        is_wrapped = "schema" in value or value.keys() <= WRAPPER_KEYS
        if is_wrapped:
            value = value.get("schema") or ANY_OBJECT
    return json_rule(_parse_schema(value, field))


def _parse_schema(value: Any, field: str) -> Mapping[str, Any]:
    """Accept a JSON schema as an object, or as a string that holds one."""
    try:
        schema = from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RequestError(f"{field}: the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError(f"{field}: should hold a JSON schema, got {reprlib.repr(value)}")
    return schema
