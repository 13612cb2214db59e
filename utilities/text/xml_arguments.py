"""Arguments as Qwen3-Coder writes them: each between two tags, with strings unquoted. Clients get them as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from pydantic_core import from_json

from utilities.errors import RequestError
from utilities.text.grammar import check_grammar_length, json_rule
from utilities.text.markers import find_marker

NAME_START = "<parameter="
NAME_END = ">\n"
VALUE_END = "\n</parameter>\n"
ARGUMENTS_END = "</function>"
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # its template writes past values with str()
ANNOTATIONS = {"default", "description", "examples", "title"}  # keywords of a schema that constrain nothing
DEFINITIONS = ("$defs", "definitions")
PLAIN_OBJECT_KEYWORDS = {
    "$schema",
    "additionalProperties",
    "properties",
    "required",
    "type",
    *ANNOTATIONS,
    *DEFINITIONS,
}
# The rules that `xml_arguments_rule` refers to.
XML_RULES = {
    "XML_NAME": r"/[^<>\n]{1,128}/",
    "xml_text[lazy]": rf"/(.|\n)*/ {json.dumps(VALUE_END)}",
}

# How a value is written: as it is; the same, unless it is null; as JSON; or either way, where the schema says nothing.
Spelling: TypeAlias = Literal["text", "text_or_null", "json", "any"]


def write_xml_arguments(arguments: Mapping[str, Any]) -> str:
    values = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in arguments.items()
    }
    return "".join(NAME_START + name + NAME_END + value + VALUE_END for name, value in values.items())


def xml_arguments_rule(schema: Mapping[str, Any], strict: bool) -> str:
    """Return the right side of a Lark rule for the arguments that a function's schema lists, in its order."""
    is_open = not isinstance(schema.get("properties"), Mapping) or schema.get("additionalProperties") is not False
    is_complex = not schema.keys() <= PLAIN_OBJECT_KEYWORDS or '"$ref": "#"' in json.dumps(schema)
    if strict and (is_complex or (is_open and (schema.get("properties") or schema.get("additionalProperties")))):
        raise RequestError("tools: in this model's format, a strict schema should be a plain list of properties")
    if is_open or is_complex:
        return f"({json.dumps(NAME_START)} XML_NAME {json.dumps(NAME_END)} xml_text)*"
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    terms = []
    length = 0
    for name, value_schema in _properties(schema).items():
        term = f"({json.dumps(NAME_START + name + NAME_END)} {_value_rule(value_schema, definitions, strict)})"
        terms.append(term if name in required else f"{term}?")
        length += len(term)  # each may hold all the definitions
        check_grammar_length(length, "tools")
    return " ".join(terms) or '""'


def _properties(schema: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return each argument's schema. One that is not an object, such as `true`, allows anything."""
    properties = schema.get("properties")
    if not isinstance(properties, Mapping):
        return {}
    return {name: value if isinstance(value, Mapping) else {} for name, value in properties.items()}


def _value_rule(schema: Mapping[str, Any], definitions: Mapping[str, Any], strict: bool) -> str:
    if _spelling(schema, strict) == "json":
        choices = [json_rule({**definitions, **schema}, lenient=not strict)]
        if schema.get("type") == "boolean" and schema.keys() - ANNOTATIONS == {"type"}:
            choices += ['"True"', '"False"']
    elif _is_choice_of_strings(schema):
        choices = [json.dumps(choice) for choice in schema["enum"]]
    else:
        return "xml_text"
    return f"({' | '.join(choices)}) {json.dumps(VALUE_END)}"


def _is_choice_of_strings(schema: Mapping[str, Any]) -> bool:
    choices = schema.get("enum")
    return isinstance(choices, list) and bool(choices) and all(isinstance(choice, str) for choice in choices)


def _spelling(schema: Mapping[str, Any], strict: bool) -> Spelling:
    """Return how a value is written. A strict string with a pattern or a length is quoted, so that it is enforced."""
    keywords = schema.keys() - ANNOTATIONS
    if not keywords:
        return "any"
    if _is_choice_of_strings(schema):
        return "text"
    options = schema["anyOf"] if keywords == {"anyOf"} and isinstance(schema["anyOf"], list) else [schema]
    types: list[Any] = []
    for option in options:
        if not isinstance(option, Mapping) or "enum" in option or (strict and option.keys() - ANNOTATIONS != {"type"}):
            return "json"
        types += option["type"] if isinstance(option.get("type"), list) else [option.get("type")]
    if types == ["string"]:
        return "text"
    return "text_or_null" if types in (["string", "null"], ["null", "string"]) else "json"


class XmlArgumentsReader:
    """Turns one call's arguments into JSON as they arrive. A string is passed on at once, and any other value whole."""

    def __init__(self, schema: Mapping[str, Any], strict: bool) -> None:
        self._properties = _properties(schema)
        others = schema.get("additionalProperties")
        self._other_properties: Mapping[str, Any] = others if isinstance(others, Mapping) else {}
        self._strict = strict
        self._held = ""
        self._spelling: Spelling | None = None  # of the value that is being read, if any
        self._value_parts: list[str] = []
        self._has_arguments = False

    def feed(self, text: str) -> tuple[str, str | None]:
        """Return the new JSON, and the text after the arguments once they have ended."""
        self._held += text
        written = ""
        while True:
            if self._spelling:
                written += self._read_value()
                if self._spelling:
                    return written, None
            elif self._held.startswith(ARGUMENTS_END):
                return written + ("}" if self._has_arguments else "{}"), self._held
            elif NAME_END in self._held:
                written += self._read_name()
            else:
                return written, None

    def _read_name(self) -> str:
        name, _, self._held = self._held.removeprefix(NAME_START).partition(NAME_END)
        self._spelling = _spelling(self._properties.get(name, self._other_properties), self._strict)
        prefix = ", " if self._has_arguments else "{"
        self._has_arguments = True
        return prefix + json.dumps(name, ensure_ascii=False) + (': "' if self._spelling == "text" else ": ")

    def _read_value(self) -> str:
        spelling = self._spelling
        text, end, self._held = find_marker(self._held, [VALUE_END])
        if end:
            self._spelling = None
        if spelling == "text":
            return json.dumps(text, ensure_ascii=False)[1:-1] + ('"' if end else "")
        self._value_parts.append(text)
        if not end:
            return ""
        value = "".join(self._value_parts)
        self._value_parts.clear()
        as_json = PYTHON_CONSTANTS.get(value, value)
        if as_json == "null" or (spelling != "text_or_null" and _is_json(as_json)):
            return as_json
        return json.dumps(value, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True
