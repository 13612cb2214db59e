"""Turn a Lark grammar that has no recursion into a regular expression.

A free-form tool's text is written inside a call, with the escapes of the model's format. We can match a regular
expression in any such spelling, but llguidance matches a grammar only against the text as it stands.
"""

from __future__ import annotations

import json
import re
from functools import cache

from utilities.errors import SchemaError
from utilities.text.grammar.json_schema.patterns import MAX_PATTERN_LENGTH

DEFINITION = re.compile(r"[?!]?(?P<name>\w+)(?:\.-?\d+)?\s*:(?P<body>.*)")
COMMON_IMPORT = re.compile(r"%import\s+common\.(?P<name>\w+)")
TOKEN = re.compile(
    r"""
    \s+ | //.* | \#.* | ->\s*\w+  # white space, comments and aliases do not change the language
    | (?P<string>"(?:[^"\\]|\\.)*")(?P<ignores_case>i\b)?
    | /(?P<regex>(?:[^/\\]|\\.)+)/(?P<flags>[is]*\b)?
    | (?P<name>[A-Za-z_]\w*)
    | (?P<mark>[][()|?*+]|\{\d+(?:,\d*)?\})
    | (?P<unknown>.)
    """,
    re.VERBOSE,
)
MARKS = {"(": "(?:", "[": "(?:", "]": ")?"}
UNICODE_CLASSES = {r"\w": r"\p{word}", r"\W": r"\P{word}", r"\d": r"\p{Nd}", r"\D": r"\P{Nd}"}
COMMON_TERMINALS = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
}


def with_unicode_classes(expression: str) -> str:
    r"""Rewrite \w and \d, which match any script in a grammar, but only ASCII in a schema's pattern."""
    return re.sub(r"\\.", lambda escape: UNICODE_CLASSES.get(escape[0], escape[0]), expression)


def lark_to_regex(grammar: str) -> str:
    """Return a regular expression for the grammar's sentences. A `SchemaError` says why there is none."""
    _check_length(len(grammar))
    bodies = _read_definitions(grammar)
    begun: set[str] = set()

    @cache
    def expand(name: str) -> str:
        if name in begun or name not in bodies:
            raise SchemaError(f"{name} is recursive, or is not defined")
        begun.add(name)
        expression = ""
        for token in TOKEN.finditer(bodies[name]):
            expression += expand(token["name"]) if token["name"] else _translate(token)
            _check_length(len(expression))
        return f"(?:{expression})"

    try:
        return expand("start")
    except RecursionError:
        raise SchemaError("its rules are nested too deeply") from None


def _read_definitions(grammar: str) -> dict[str, str]:
    """Return the body of each rule and terminal."""
    bodies: dict[str, str] = {}
    name = None
    for line in map(str.strip, grammar.split("\n")):
        if definition := DEFINITION.fullmatch(line):
            name = definition["name"]
            bodies[name] = definition["body"]
        elif line.startswith("|") and name:
            bodies[name] += f"\n{line}"
        elif (imported := COMMON_IMPORT.fullmatch(line)) and imported["name"] in COMMON_TERMINALS:
            bodies[imported["name"]] = f"/{COMMON_TERMINALS[imported['name']]}/"
        elif line and not line.startswith(("//", "#")):
            raise SchemaError(f"it has {line[:64]!r}")
    return bodies


def _translate(token: re.Match[str]) -> str:
    if token["unknown"]:
        raise SchemaError(f"it has {token[0]!r}")
    if token["string"]:
        try:
            return f"(?{token['ignores_case'] or ''}:{re.escape(json.loads(token['string']))})"
        except ValueError:
            raise SchemaError("one of its strings has an escape that JSON lacks") from None
    if token["regex"]:
        return f"(?{token['flags'] or ''}:{token['regex']})"
    return MARKS.get(token["mark"], token["mark"] or "")


def _check_length(length: int) -> None:
    if length > MAX_PATTERN_LENGTH:
        raise SchemaError(f"it comes to over {MAX_PATTERN_LENGTH} characters")
