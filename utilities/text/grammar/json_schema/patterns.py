"""Parse a schema's `pattern`, so that a grammar can match it in any spelling of its characters."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias

import regex
from pydantic_core import SchemaError as PydanticSchemaError
from pydantic_core import SchemaValidator, core_schema

from utilities.errors import SchemaError
from utilities.text.grammar.json_schema.characters import ALL, Characters, as_written, characters, complement, union

sre = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")  # the parser behind `re`

MAX_PATTERN_LENGTH = 1 << 15  # with its Unicode properties written out
DIGITS = characters("0123456789")
LETTERS = union([(ord("a"), ord("z")), (ord("A"), ord("Z"))])
WORD = union([*DIGITS, *LETTERS, *characters("_")])
SPACES = union([*characters(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)])
CATEGORIES = {  # as in JavaScript, whose dialect JSON Schema uses
    sre.CATEGORY_DIGIT: DIGITS,
    sre.CATEGORY_WORD: WORD,
    sre.CATEGORY_SPACE: SPACES,
    sre.CATEGORY_NOT_DIGIT: complement(DIGITS),
    sre.CATEGORY_NOT_WORD: complement(WORD),
    sre.CATEGORY_NOT_SPACE: complement(SPACES),
}
STARTS = [(sre.AT, sre.AT_BEGINNING), (sre.AT, sre.AT_BEGINNING_STRING)]
ENDS = [(sre.AT, sre.AT_END), (sre.AT, sre.AT_END_STRING)]
# Unicode properties and code points in braces; POSIX classes; a hyphen beside \d or its like; all else that matters.
SYNTAX = re.compile(r"\\[pPux]\{[^}]*\}|\\[pP][A-Z]|\[:[a-z]+:]|\\[dswDSW]-|-\\[dswDSW]|(?s:\\.)|\(\?<(?=\w)|&&|\[|]")
END_OF_ALPHABETS = 0x600  # Latin, Greek, Cyrillic and Armenian, whose case (?i) ignores, come before it

Part: TypeAlias = "str | Characters"
# Where an item begins or ends: at that end of the pattern, without or with an anchor, or else between other items.
Edge: TypeAlias = Literal["open", "anchored", "inside"]
ANY_TEXT: list[Part] = [ALL, "*"]
NO_TEXT: list[Part] = [(), "?"]


@dataclass(frozen=True)
class Pattern:
    """A regular expression for a whole string, as sets of characters among the operators that Lark and Rust share."""

    source: str
    parts: Sequence[Part] = field(compare=False)

    def write(self, write_characters: Callable[[Characters], str]) -> str:
        return "".join(part if isinstance(part, str) else " " + write_characters(part) for part in self.parts)

    def matches(self, text: str) -> bool:
        return _validator(self).isinstance_python(text)


@lru_cache(maxsize=64)
def _validator(pattern: Pattern) -> SchemaValidator:
    """Compile a pattern for pydantic's engine. Unlike `re`, it takes linear time whatever the pattern."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=f"(?x)^({pattern.write(as_written)})$"))
    except PydanticSchemaError:
        raise SchemaError("one of its patterns is too large") from None


def parse_pattern(source: str) -> Pattern:
    """Parse a pattern, which may match anywhere in a string. A `SchemaError` says what is wrong with it."""
    try:
        tree = sre.parse(_in_python_syntax(source))
    except (re.error, regex.error, ValueError, OverflowError) as error:
        raise SchemaError(f"is not valid: {error}") from None
    return Pattern(source, _sequence(list(tree), tree.state.flags, start="open", end="open"))


def _in_python_syntax(source: str) -> str:
    r"""Rewrite what other dialects have and Python's lacks: \p{L}, [:alpha:], [\w-.], \u{1F98A}, \z and (?<name>."""
    is_in_class = False
    length = len(source)

    def check_length() -> None:
        if length > MAX_PATTERN_LENGTH:
            raise ValueError(f"it has over {MAX_PATTERN_LENGTH} characters")

    def rewrite(match: re.Match[str]) -> str:
        nonlocal is_in_class, length
        text = match[0]
        if text.startswith((r"\p", r"\P")):
            text = _unicode_property(text) if is_in_class else f"[{_unicode_property(text)}]"
        elif text.startswith("[:") and is_in_class:
            text = _unicode_property(f"(?a:[{text}])")
        elif text == "&&" and is_in_class:
            raise ValueError("a class cannot have &&")
        elif text.startswith((r"\u{", r"\x{")):
            text = rf"\U{int(text[3:-1], 16):08x}"
        elif is_in_class:
            is_in_class = text != "]"
            text = re.sub(r"(?<!\\)[\[-]", r"\\\g<0>", text)  # Python reserves both
        else:
            is_in_class = text == "["
            text = {r"\z": r"\Z", "(?<": "(?P<"}.get(text, text)
        length += len(text) - len(match[0])
        check_length()
        return text

    check_length()
    flags_first = re.sub(r"^\^(\(\?[a-z]+\))", r"\1^", source)  # Python takes (?i) only at the very start
    return SYNTAX.sub(rewrite, flags_first)


@lru_cache(maxsize=64)
def _unicode_property(escape: str) -> str:
    r"""Return the characters of an escape such as \p{L}, as the inside of a class."""
    runs = regex.finditer(f"{escape}+", _every_character(), concurrent=True)
    return "".join(f"{re.escape(run[0][0])}-{re.escape(run[0][-1])}" for run in runs)


@cache
def _every_character() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


def _sequence(items: list[Any], flags: int, start: Edge, end: Edge) -> list[Part]:
    """Translate a run of parsed items. An anchor is understood only where it is first or last in the whole pattern."""
    while items and items[0] in STARTS and start != "inside":
        items, start = items[1:], "anchored"
    while items and items[-1] in ENDS and end != "inside":
        items, end = items[:-1], "anchored"
    if not items:
        return ANY_TEXT if "open" in (start, end) else NO_TEXT
    parts: list[Part] = []
    for number, (kind, value) in enumerate(items, 1):
        parts += _item(
            kind, value, flags, start if number == 1 else "inside", end if number == len(items) else "inside"
        )
    return parts


def _item(kind: Any, value: Any, flags: int, start: Edge, end: Edge) -> list[Part]:
    if kind is sre.SUBPATTERN:
        _, added_flags, removed_flags, inner = value
        return _sequence(list(inner), (flags | added_flags) & ~removed_flags, start, end)
    if kind is sre.BRANCH:
        first, *others = (_sequence(list(inner), flags, start, end) for inner in value[1])
        return ["(", *first, *(part for other in others for part in ["|", *other]), ")"]
    if kind in (sre.MAX_REPEAT, sre.MIN_REPEAT):
        minimum, maximum, inner = value
        count = f"{{{minimum},{'' if maximum is sre.MAXREPEAT else maximum}}}"
        parts = ["(", *_sequence(list(inner), flags, "inside", "inside"), ")", count] if maximum else NO_TEXT
    else:
        parts = [_one_character(kind, value, flags)]
    return [*(ANY_TEXT if start == "open" else ()), *parts, *(ANY_TEXT if end == "open" else ())]


def _one_character(kind: Any, value: Any, flags: int) -> Characters:
    if kind is sre.ANY:
        return ALL if flags & re.DOTALL else complement(characters("\n"))
    if kind not in (sre.LITERAL, sre.NOT_LITERAL, sre.IN):
        raise SchemaError("has a lookaround, a backreference or an anchor in its middle")
    members = value if kind is sre.IN else [(sre.LITERAL, value)]
    ranges: list[tuple[int, int]] = []
    for member_kind, member in members:
        if member_kind is sre.CATEGORY:
            ranges += CATEGORIES[member]
        elif member_kind is not sre.NEGATE:
            ranges.append(member if member_kind is sre.RANGE else (member, member))
    if flags & re.IGNORECASE:
        ranges += _other_case(union(ranges))
    is_negated = kind is sre.NOT_LITERAL or members[0][0] is sre.NEGATE
    return complement(ranges) if is_negated else complement(complement(ranges))  # which drops any surrogates


def _other_case(some: Characters) -> Characters:
    r"""Return these letters in their other case. As in JavaScript, ß gives no S, or (?i)[^\W] would forbid it."""
    letters = "".join(_every_character()[first : min(last + 1, END_OF_ALPHABETS)] for first, last in some)
    pairs = ((letter, letter.swapcase()) for letter in letters)
    return characters("".join(new for old, new in pairs if len(new) == 1 and new.isascii() == old.isascii()))
