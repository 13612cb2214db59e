"""Parse the keys that constrain a reply: OpenAI's `response_format`, TGI's `grammar`, and vLLM's.

Each becomes the right side of one Lark rule, which llguidance enforces.
"""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic import Field
from pydantic_core import from_json

from utilities.errors import RequestError, one_line
from utilities.formats.parameters import Parameters
from utilities.text.grammar.compiler import Constraint, Grammar, enforcing
from utilities.text.grammar.json_schema.json_rules import json_rule
from utilities.text.grammar.worker import MAX_REASON_LENGTH
from utilities.text.tokenizer import Vocabulary

ANY_OBJECT = {"type": "object"}
TYPES = ("text", "json_object", "json_schema", "json", "regex")
WRAPPER_KEYS = {"name", "description", "strict"}  # the other keys of the object in which OpenAI wraps a schema
MAX_GBNF_LENGTH = 1 << 15  # it is translated in Python, which holds the GIL


class StructuredParameters(Parameters):
    """The parameters of a format that can constrain its reply."""

    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] = Field(default_factory=dict)
    # vLLM's older names for the entries of `structured_outputs`.
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    @property
    def ineffective_keys(self) -> list[str]:
        others = [key for key, value in self.structured_outputs.items() if value and key not in VLLM_RULES]
        return super().ineffective_keys + [f"structured_outputs.{key}" for key in others]

    def constraint(self, prefix: str = "") -> Constraint | None:
        """Return the one constraint that the request sets, if any. `prefix` says where in the body the keys were."""
        constraints = [Constraint(rule, field) for rule, field in self._rules(prefix) if rule is not None]
        if len(constraints) > 1:
            raise RequestError(f"{constraints[0].field} and {constraints[1].field}: only one can constrain the reply")
        return constraints[0] if constraints else None

    def compile_grammar(self, vocabulary: Vocabulary, prefix: str = "") -> Grammar | None:
        """Return the grammar that enforces the request's constraint, or None for free text."""
        constraint = self.constraint(prefix)
        if constraint is None:
            return None
        return vocabulary.grammars.compile(f"start: {constraint.rule}", constraint.field)

    def _rules(self, prefix: str) -> Iterator[tuple[str | None, str]]:
        """Yield a rule, or None for free text, and the name of each key that could constrain the reply."""
        yield response_format_rule(self.response_format, f"{prefix}response_format"), f"{prefix}response_format"
        for kind, build_rule in VLLM_RULES.items():
            spellings = {
                f"{prefix}structured_outputs.{kind}": self.structured_outputs.get(kind),
                f"{prefix}guided_{kind}": getattr(self, f"guided_{kind}", None),
            }
            for field, value in spellings.items():
                if value is not None:
                    yield build_rule(value, field), field


def response_format_rule(spec: Mapping[str, Any] | None, field: str) -> str | None:
    """Return the rule for OpenAI's or TGI's form, or None for free text. Clients mix the two, so either is taken."""
    if spec is None:
        return None
    kind = spec.get("type")
    value = next((spec[key] for key in ("value", "json_schema", "schema") if key in spec), None)
    if kind not in TYPES:
        raise RequestError(f"{field}.type: should be one of {', '.join(TYPES)}, got {reprlib.repr(kind)}")
    if kind == "text":
        return None
    if kind == "regex":
        return _regex_rule(value, f"{field}.value")
    if kind == "json_object" and value is None:
        return json_rule(ANY_OBJECT)
    if kind == "json_schema" and isinstance(value, dict):
        is_wrapped = "schema" in value or value.keys() <= WRAPPER_KEYS
        if is_wrapped:
            value = value.get("schema") or ANY_OBJECT
    return _schema_rule(value, field)


def _schema_rule(value: Any, field: str) -> str:
    """Accept a JSON schema as an object, or as a string that holds one."""
    try:
        schema = from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RequestError(f"{field}: the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError(f"{field}: should hold a JSON schema, got {reprlib.repr(value)}")
    with enforcing(field):
        return json_rule(schema)


def _any_object_rule(value: Any, field: str) -> str | None:
    if not isinstance(value, bool):
        raise RequestError(f"{field}: should be true or false, got {reprlib.repr(value)}")
    return json_rule(ANY_OBJECT) if value else None


def _regex_rule(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{field}: should be a regular expression, got {reprlib.repr(value)}")
    return f"/{regex_to_lark(value, 'dw')}/"  # \d and \w are ASCII, as in JSON Schema's patterns


def _choice_rule(value: Any, field: str) -> str:
    if not (isinstance(value, list) and value and all(isinstance(choice, str) for choice in value)):
        raise RequestError(f"{field}: should be a list of at least 1 string, got {reprlib.repr(value)}")
    return "(" + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value) + ")"


def _grammar_rule(value: Any, field: str) -> str:
    """Accept a grammar in Lark's notation, or in GBNF, which defines its rules with `::=`."""
    if not isinstance(value, str):
        raise RequestError(f"{field}: should be a grammar in GBNF or Lark, got {reprlib.repr(value)}")
    if "::=" not in value:
        return f"%lark {{\n{value}\n}}"
    if len(value) > MAX_GBNF_LENGTH:
        raise RequestError(f"{field}: the grammar has {len(value)} characters, and GBNF's limit is {MAX_GBNF_LENGTH}")
    try:
        return f"%lark {{\n{gbnf_to_lark(value)}\n}}"
    except Exception as error:  # the translator raises bare Exceptions
        raise RequestError(f"{field}: not valid GBNF: {one_line(error)[:MAX_REASON_LENGTH]}") from None


def _refuse_structural_tag(value: Any, field: str) -> str:
    raise RequestError(f"{field}: not supported. Use tools, or a grammar")


# By the keys of vLLM's `structured_outputs`.
VLLM_RULES: dict[str, Callable[[Any, str], str | None]] = {
    "json": _schema_rule,
    "json_object": _any_object_rule,
    "regex": _regex_rule,
    "choice": _choice_rule,
    "grammar": _grammar_rule,
    "structural_tag": _refuse_structural_tag,
}
