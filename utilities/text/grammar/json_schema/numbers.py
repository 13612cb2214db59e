"""Lark terminals for the numbers in an interval, with any trailing zeros, and with or without an exponent."""

from __future__ import annotations

import math
from decimal import Decimal

from utilities.text.grammar.json_schema.options import INFINITY, Interval
from utilities.text.grammar.lark import Rules

WHOLE = "/0|[1-9][0-9]*/"
DECIMAL = r"/(0|[1-9][0-9]*)(\.[0-9]+)?/"
MANTISSA = r"/[1-9](\.[0-9]+)?/"
UNSIGNED = r"/(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
MAX_EXPONENT = 99  # of a number that has a bound. A bound beyond it, such as the largest double, only gives a sign.
ZERO = Decimal(0)
MAGNITUDES = Interval(ZERO)


def number_terminal(rules: Rules, interval: Interval, is_integer: bool) -> str | None:
    """Return the terminal, or None if the interval has no such number. An integer has digits alone, as clients need."""
    negated = Interval(
        interval.high.copy_negate(), interval.includes_high, interval.low.copy_negate(), interval.includes_low
    )
    sides = {"": interval, '"-" ': negated} if interval.low < 0 else {"": interval}
    write = _integers if is_integer else _decimals
    terminals = {sign: write(rules, _without_extremes(side.intersection(MAGNITUDES))) for sign, side in sides.items()}
    body = " | ".join(f"{sign}({terminal})" for sign, terminal in terminals.items() if terminal)
    return rules.terminal(body) if body else None


def _without_extremes(magnitudes: Interval) -> Interval:
    if magnitudes.low > 0 and magnitudes.low.adjusted() < -MAX_EXPONENT:
        magnitudes = magnitudes._replace(low=ZERO, includes_low=False)
    if magnitudes.low.adjusted() > MAX_EXPONENT:
        magnitudes = magnitudes._replace(low=Decimal(10) ** MAX_EXPONENT)
    if magnitudes.high > 0 and magnitudes.high.adjusted() > MAX_EXPONENT:
        magnitudes = magnitudes._replace(high=INFINITY, includes_high=True)
    return magnitudes


def _integers(rules: Rules, magnitudes: Interval) -> str | None:
    if magnitudes.is_empty:
        return None
    lowest = math.ceil(magnitudes.low) if magnitudes.includes_low else math.floor(magnitudes.low) + 1
    return rules.terminal(_within(WHOLE, magnitudes)) if magnitudes.allows(Decimal(lowest)) else None


def _decimals(rules: Rules, magnitudes: Interval) -> str | None:
    if magnitudes.is_empty:
        return None
    if magnitudes.allows(ZERO) and magnitudes.high == INFINITY:
        return UNSIGNED
    choices = [f"({_within(DECIMAL, magnitudes)})"]
    # Between the exponents of the two bounds, any mantissa will do. At those two, only some.
    lowest = magnitudes.low.adjusted() if magnitudes.low else -MAX_EXPONENT
    highest = MAX_EXPONENT if magnitudes.high == INFINITY else magnitudes.high.adjusted()
    for first, last in dict.fromkeys([(lowest, lowest), (lowest + 1, highest - 1), (highest, highest)]):
        scaled = magnitudes._replace(low=magnitudes.low.scaleb(-first), high=magnitudes.high.scaleb(-first))
        mantissas = scaled.intersection(Interval(Decimal(1), True, Decimal(10), False))
        if first <= last and not mantissas.is_empty:
            mantissa, exponent = _within(MANTISSA, mantissas), _exponents(first, last)
            choices.append(f"{rules.terminal(mantissa)} /[eE]/ {rules.terminal(exponent)}")
    return " | ".join(choices)


def _exponents(first: int, last: int) -> str:
    sides = {r"/\+?0*/": (max(first, 0), last), "/-0*/": (max(-last, 0), -first)}
    intervals = {sign: Interval(Decimal(low), True, Decimal(high), True) for sign, (low, high) in sides.items()}
    return " | ".join(f"{sign} ({_within(WHOLE, side)})" for sign, side in intervals.items() if not side.is_empty)


def _within(numerals: str, magnitudes: Interval) -> str:
    """Narrow a terminal for numerals with no sign and no exponent to an interval."""
    terms = [numerals]
    if not magnitudes.allows(ZERO):
        terms.append(f"/{_above(magnitudes.low, magnitudes.includes_low)}/")
    if magnitudes.high != INFINITY:
        terms.append(f"~/{_above(magnitudes.high, not magnitudes.includes_high)}/")
    return " & ".join(terms)


def _above(bound: Decimal, or_equal: bool) -> str:
    """Return a regular expression that picks out the numerals above a bound, among those with no leading zero."""
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    any_fraction = r"(\.[0-9]*)?"
    # It has more digits, or it has a higher digit after some equal ones, or it begins with all of the bound's.
    choices = [f"[0-9]{{{len(whole) + 1},}}{any_fraction}"]
    for index, digit in enumerate(whole):
        if digit != "9":
            choices.append(f"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}{any_fraction}")
    for index, digit in enumerate(fraction):
        if digit != "9":
            choices.append(rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*")
    if or_equal and not fraction:
        choices.append(whole + any_fraction)
    else:
        choices.append(rf"{whole}\.{fraction}{'' if or_equal else '0*[1-9]'}[0-9]*")
    return "|".join(choices)
