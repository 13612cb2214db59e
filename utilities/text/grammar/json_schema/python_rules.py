"""Values that are written as Python's literals, as JSON, or as a mixture of the two, and how they become JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial

from utilities.text.grammar.json_schema.characters import as_in_python
from utilities.text.grammar.json_schema.json_rules import JsonRules, Strings
from utilities.text.grammar.lark import Rules, either

QUOTES = ('"', "'")
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^xuU])"
ESCAPE_OR_TEXT = re.compile(rf"({ESCAPE})|\\|[^\\]+")
STRING_OR_CONSTANT = re.compile(r"""(["'])((?:\\.|(?!\1).)*)\1?|True|False|None""", re.DOTALL)


class PythonRules(JsonRules):
    """Adds the rules for values that may also have single quotes, Python's escapes, `True`, `False` and `None`."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._quoted_strings = {quote: Strings(rules, partial(as_in_python, quote=quote)) for quote in QUOTES}

    def _string(self, write: Callable[[Strings], str | None]) -> str | None:
        texts = {json.dumps(quote): write(strings) for quote, strings in self._quoted_strings.items()}
        return either(f"{quote} {text} {quote}" for quote, text in texts.items()) if all(texts.values()) else None

    def _spellings(self, value: object) -> list[str]:
        return [*super()._spellings(value), repr(value)]


def python_as_json(text: str) -> str:
    """Return a value with its strings and constants as JSON has them."""

    def convert(match: re.Match[str]) -> str:
        return f'"{escaped_as_json(match[2])}"' if match[1] else CONSTANTS[match[0]]

    return STRING_OR_CONSTANT.sub(convert, text)


def escaped_as_json(text: str) -> str:
    """Return what stands between a string's quotes as JSON has it. An unknown escape keeps its backslash."""

    def convert(match: re.Match[str]) -> str:
        part, letter = match[0], (match[1] or "")[1:2]
        if letter and letter in 'u"\\/bfnrt':
            return part
        meant = chr(int(part[2:], 16)) if letter in ("x", "U") else letter if letter == "'" else part
        return json.dumps(meant, ensure_ascii=False)[1:-1]

    return ESCAPE_OR_TEXT.sub(convert, text)
