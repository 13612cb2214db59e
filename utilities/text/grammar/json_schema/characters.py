"""Sets of characters, and the regular expressions for one of them: as it is, or as JSON or Python can spell it."""

from __future__ import annotations

import string
from collections.abc import Iterable, Iterator
from typing import TypeAlias

Characters: TypeAlias = tuple[tuple[int, int], ...]  # ranges of code points, with both ends included, in order

ALL: Characters = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # surrogates are not characters
MUST_BE_ESCAPED: Characters = ((0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\")))
SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# No encoder escapes these. Where nothing else may come, as in a name, an escape would only be a way for a model that
# wants to write something else to fill the reply with six characters for each one.
PLAIN = string.ascii_letters + string.digits + " !#$%()*,-.:;?@[]^_{|}~"
FIRST_PAIRED = 0x10000  # JSON escapes this and all later characters as two surrogates
HEX_DIGITS = "0123456789abcdef"


def characters(text: str) -> Characters:
    return union((ord(character), ord(character)) for character in text)


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return tuple(merged)


_PLAIN = characters(PLAIN)


def complement(ranges: Iterable[tuple[int, int]]) -> Characters:
    taken = union([*ranges, (0xD800, 0xDFFF)])
    firsts, lasts = [0, *(last + 1 for _, last in taken)], [*(first - 1 for first, _ in taken), 0x10FFFF]
    return tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last)


def difference(kept: Characters, removed: Characters) -> Characters:
    return complement([*complement(kept), *removed])


def as_written(some: Characters) -> str:
    """Return a regular expression for one of these characters."""
    if not some:
        return r"[^\s\S]"
    ranges = (rf"\x{{{first:x}}}" + (rf"-\x{{{last:x}}}" if last > first else "") for first, last in some)
    return f"[{''.join(ranges)}]"


def as_in_json(some: Characters) -> str:
    """Return a regular expression for one of these characters inside a JSON string."""
    if not difference(some, _PLAIN):
        return as_written(some)
    return _plain_or_escaped(difference(some, MUST_BE_ESCAPED), _json_escapes(some))


def as_in_python(some: Characters, quote: str) -> str:
    """Return a regular expression for one of these characters between two of a quote, with JSON's escapes too."""
    if not difference(some, _PLAIN):
        return as_written(some)
    escapes = _json_escapes(some) + ([] if difference(characters("'"), some) else ["'"])
    escapes += ["x" + _hex_range(*ends, width=2) for ends in difference(some, ((0x100, 0x10FFFF),))]
    escapes += ["U" + _hex_range(*ends, width=8) for ends in difference(some, ((0, FIRST_PAIRED - 1),))]
    return _plain_or_escaped(difference(some, characters(quote + "\\")), escapes)


def _plain_or_escaped(plain: Characters, escapes: list[str]) -> str:
    return rf"{as_written(plain)}|\\({'|'.join(escapes)})" if escapes else as_written(plain)


def _json_escapes(some: Characters) -> list[str]:
    """Return regular expressions for what may follow a backslash."""
    escapes = []
    if letters := [
        letter for character, letter in SHORT_ESCAPES.items() if not difference(characters(character), some)
    ]:
        escapes.append(as_written(characters("".join(letters))))
    for first, last in difference(some, ((FIRST_PAIRED, 0x10FFFF),)):
        escapes.append("u" + _hex_range(first, last))
    for first, last in difference(some, ((0, FIRST_PAIRED - 1),)):
        for highs, lows in _split_range(first - FIRST_PAIRED, last - FIRST_PAIRED, 0x400):
            high, low = _hex_range(*(0xD800 + end for end in highs)), _hex_range(*(0xDC00 + end for end in lows))
            escapes.append(rf"u{high}\\u{low}")
    return escapes


def _hex_range(first: int, last: int, width: int = 4) -> str:
    """Return a regular expression for the numbers from `first` to `last`, in so many hexadecimal digits."""
    if width == 0:
        return ""
    if (first, last) == (0, 16**width - 1):
        return f"[0-9a-fA-F]{{{width}}}"
    choices = []
    for (lowest, highest), rest in _split_range(first, last, 16 ** (width - 1)):
        digits = HEX_DIGITS[lowest : highest + 1]
        spellings = digits + digits.upper().lstrip("0123456789")
        choices.append((f"[{spellings}]" if len(spellings) > 1 else spellings) + _hex_range(*rest, width - 1))
    return f"({'|'.join(choices)})" if len(choices) > 1 else choices[0]


def _split_range(first: int, last: int, unit: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Split a range into at most three, each given as a range of quotients by `unit` and a range of remainders."""
    while first <= last:
        quotient, remainder = divmod(first, unit)
        whole_units = 0 if remainder else (last + 1 - first) // unit
        if whole_units:
            yield (quotient, quotient + whole_units - 1), (0, unit - 1)
        else:
            yield (quotient, quotient), (remainder, min(last - quotient * unit, unit - 1))
        first = (quotient + max(whole_units, 1)) * unit
