"""A schema in normal form: a list of options, each for one type of value, with no `$ref`, `allOf` or `anyOf` left."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from utilities.text.grammar.json_schema.patterns import Pattern

INFINITY = Decimal("Infinity")


class Schema:
    """The options for one value. They are read when they are first needed, since a schema may contain itself."""

    def __init__(self, read_options: Callable[[], Sequence[Option]]) -> None:
        self._read_options = read_options
        self._verdicts: dict[int, tuple[Any, bool]] = {}  # by the id of a value, which is kept so that no other gets it

    @property
    def options(self) -> Sequence[Option]:
        return self._read_options()

    def accepts(self, value: Any) -> bool:
        """Whether a value fits. Verdicts are kept, or options within options would take exponential time."""
        if self in (ANYTHING, NOTHING):
            return self is ANYTHING
        if id(value) not in self._verdicts:
            self._verdicts[id(value)] = value, any(option.accepts(value) for option in self.options)
        return self._verdicts[id(value)][1]


class Count(NamedTuple):
    """How many characters, items or properties a value may have."""

    minimum: int = 0
    maximum: int | None = None

    @property
    def is_possible(self) -> bool:
        return self.allows(self.minimum)

    def allows(self, count: int) -> bool:
        return count >= self.minimum and (self.maximum is None or count <= self.maximum)

    def after(self, count: int) -> Count:
        """Return how many may follow the first `count`."""
        return Count(max(self.minimum - count, 0), None if self.maximum is None else self.maximum - count)


class Interval(NamedTuple):
    low: Decimal = -INFINITY
    includes_low: bool = True
    high: Decimal = INFINITY
    includes_high: bool = True

    @property
    def is_empty(self) -> bool:
        return self.low > self.high or (self.low == self.high and not (self.includes_low and self.includes_high))

    def allows(self, number: Decimal) -> bool:
        return not self.intersection(Interval(number, True, number, True)).is_empty

    def intersection(self, other: Interval) -> Interval:
        low, excludes_low = max((self.low, not self.includes_low), (other.low, not other.includes_low))
        high, includes_high = min((self.high, self.includes_high), (other.high, other.includes_high))
        return Interval(low, not excludes_low, high, includes_high)


@dataclass(frozen=True)
class Constant:
    value: bool | int | float | str | None
    is_boolean: bool = field(init=False)  # to Python, but not to JSON, true equals 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_boolean", isinstance(self.value, bool))

    def accepts(self, value: Any) -> bool:
        return bool(value == self.value) and isinstance(value, bool) == self.is_boolean


@dataclass(frozen=True)
class Number:
    is_integer: bool = False
    interval: Interval = field(default_factory=Interval)
    factors: tuple[Decimal, ...] = ()  # it is a multiple of each

    def accepts(self, value: Any) -> bool:
        if type(value) not in (int, float):
            return False
        number = Decimal(str(value))
        factors = (*self.factors, Decimal(1)) if self.is_integer else self.factors
        is_multiple = number.is_finite() and all(Fraction(number) % Fraction(factor) == 0 for factor in factors)
        return is_multiple and self.interval.allows(number)


@dataclass(frozen=True)
class String:
    length: Count = field(default_factory=Count)
    patterns: tuple[Pattern, ...] = ()

    def accepts(self, value: Any) -> bool:
        has_length = isinstance(value, str) and self.length.allows(len(value))
        return has_length and all(pattern.matches(value) for pattern in self.patterns)


@dataclass(frozen=True)
class Array:
    first_items: Sequence[Schema]
    other_items: Schema
    length: Count = field(default_factory=Count)

    def item(self, index: int) -> Schema:
        return self.first_items[index] if index < len(self.first_items) else self.other_items

    def accepts(self, value: Any) -> bool:
        has_length = isinstance(value, list) and self.length.allows(len(value))
        return has_length and all(self.item(index).accepts(item) for index, item in enumerate(value))


class Unlisted(NamedTuple):
    """The properties that an object does not list, and whose names match some patterns and not others."""

    schema: Schema
    matched: tuple[Pattern, ...] = ()
    unmatched: tuple[Pattern, ...] = ()

    def covers(self, name: str) -> bool:
        has_all = all(pattern.matches(name) for pattern in self.matched)
        return has_all and not any(pattern.matches(name) for pattern in self.unmatched)


@dataclass(frozen=True)
class Object:
    properties: Mapping[str, Schema]  # with all the required ones
    unlisted: Sequence[Unlisted]
    required: frozenset[str] = frozenset()
    size: Count = field(default_factory=Count)
    is_open_by_default: bool = False  # whether its schema lists properties, and says nothing about any others

    def property(self, name: str) -> Schema:
        if name in self.properties:
            return self.properties[name]
        return next((group.schema for group in self.unlisted if group.covers(name)), NOTHING)

    def accepts(self, value: Any) -> bool:
        has_keys = isinstance(value, dict) and self.size.allows(len(value)) and self.required <= value.keys()
        return has_keys and all(self.property(name).accepts(inner) for name, inner in value.items())


Option: TypeAlias = Constant | Number | String | Array | Object

NOTHING = Schema(lambda: ())
ANYTHING: Schema = Schema(lambda: _ANY_VALUE)
ANY_OBJECT = Object({}, [Unlisted(ANYTHING)])
_ANY_VALUE: Sequence[Option] = (
    Constant(None),
    Constant(True),
    Constant(False),
    Number(),
    String(),
    Array([], ANYTHING),
    ANY_OBJECT,
)


def are_disjoint(first: Option, second: Option, depth: int = 2) -> bool:
    """Whether no value fits both options, as far as their types, constants and required properties show."""
    if isinstance(first, Constant):
        return not second.accepts(first.value)
    if isinstance(second, Constant):
        return not first.accepts(second.value)
    if isinstance(first, Number) and isinstance(second, Number):
        return first.interval.intersection(second.interval).is_empty
    if isinstance(first, Object) and isinstance(second, Object) and depth:
        rivals = ((first.property(name), second.property(name)) for name in first.required | second.required)
        return any(
            all(are_disjoint(one, other, depth - 1) for one in ones.options for other in others.options)
            for ones, others in rivals
        )
    return type(first) is not type(second)
