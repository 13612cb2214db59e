"""Put a JSON schema into the normal form of options.py.

A value often has to fit several schemas at once, as under `allOf`. `anyOf` and its kin are multiplied out into
branches, each a list of keywords that must all hold, and a branch has an option for each type that it allows.
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, combinations, filterfalse, product, starmap
from typing import Any, NamedTuple

from utilities.errors import SchemaError
from utilities.system.preparation import check_interrupted
from utilities.text.grammar.json_schema.keywords import TYPES, Keywords, read_keywords
from utilities.text.grammar.json_schema.options import (
    ANYTHING,
    NOTHING,
    Array,
    Constant,
    Count,
    Interval,
    Number,
    Object,
    Option,
    Schema,
    String,
    Unlisted,
    are_disjoint,
)
from utilities.text.grammar.json_schema.patterns import Pattern
from utilities.text.grammar.json_schema.references import References

# A short schema can multiply out to any size, so the work on one is limited in proportion to its own.
BASE_STEPS = 4000
STEPS_PER_OBJECT = 40
MAX_OVERLAPPING_PATTERNS = 4  # if an object has more `patternProperties`, a name may match only one
OLD_DRAFTS = re.compile(r"draft-0[3-7]")  # in which a `$ref` makes the keywords beside it void


class Branch(NamedTuple):
    parts: tuple[Keywords, ...] = ()
    choices: tuple[tuple[int, int], ...] = ()  # for each `oneOf` on the way to it: which one, and the entry taken

    def joined(self, other: Branch) -> Branch:
        return Branch(self.parts + other.parts, self.choices + other.choices)


def read_schema(document: Mapping[str, Any], strict: bool) -> Schema:
    """Return a schema in normal form. Its options raise `SchemaError` for what cannot be enforced, if `strict`."""
    return SchemaReader(document, strict).schema_for([document])


class SchemaReader:
    """Reads one document. It keeps what it has read by the ids of the document's objects, and so keeps those too."""

    def __init__(self, document: Mapping[str, Any], strict: bool) -> None:
        self._strict = strict
        self._references = References(document)
        self._ignores_siblings = bool(OLD_DRAFTS.search(str(document.get("$schema"))))
        self._steps_left = BASE_STEPS + STEPS_PER_OBJECT * self._references.object_count
        self._schemas: dict[frozenset[int], Schema] = {}
        self._options: dict[frozenset[int], list[Option]] = {}
        self._branches: dict[int, list[Branch]] = {}

    def schema_for(self, nodes: Iterable[Any]) -> Schema:
        """Return the schema of a value that must fit all of these."""
        distinct = {id(node): node for node in nodes if node is not True}
        if not distinct:
            return ANYTHING
        if any(node is False for node in distinct.values()):
            return NOTHING
        key = frozenset(distinct)
        if key not in self._schemas:
            self._spend(1)
            self._schemas[key] = Schema(partial(self._read_options, key, list(distinct.values())))
        return self._schemas[key]

    def _read_options(self, key: frozenset[int], nodes: Sequence[Any]) -> list[Option]:
        if key not in self._options:
            branches = self._multiply(map(self._branches_of, nodes))
            options = [(branch, option) for branch in branches for option in self._options_of(branch.parts)]
            self._options[key] = [option for _, option in options]  # first, since the check may come back here
            if self._strict:
                _check_one_of(options)
        return self._options[key]

    # From a schema to its branches.

    def _branches_of(self, node: Any) -> list[Branch]:
        if isinstance(node, bool):
            return [Branch()] if node else []
        if not isinstance(node, Mapping):
            if self._strict:
                raise SchemaError(f"{reprlib.repr(node)} is not a schema")
            return [Branch()]
        if id(node) not in self._branches:
            self._branches[id(node)] = self._expand(node)
        return self._branches[id(node)]

    def _expand(self, node: Mapping[str, Any]) -> list[Branch]:
        keywords = read_keywords(node, self._strict)
        factors = [[Branch((keywords,))] if keywords.enum is None else _enum_branches(keywords, keywords.enum)]
        factors += map(self._branches_of, keywords.all_of)
        if keywords.any_of is not None:
            factors.append([branch for inner in keywords.any_of for branch in self._branches_of(inner)])
        if keywords.one_of is not None:
            marks = [Branch(choices=((id(node), number),)) for number in range(len(keywords.one_of))]
            entries = zip(marks, keywords.one_of, strict=True)
            factors.append([mark.joined(branch) for mark, inner in entries for branch in self._branches_of(inner)])
        if keywords.reference is not None:
            target = self._branches_of(self._resolve(keywords.reference, node))
            factors = [target] if self._ignores_siblings else [*factors, target]
        null = [Branch((Keywords(types=frozenset({"null"})),))] if keywords.is_nullable else []
        return self._multiply(factors) + null

    def _resolve(self, reference: str, node: Mapping[str, Any]) -> Any:
        try:
            return self._references.resolve(reference, node)
        except SchemaError:
            if self._strict:
                raise
            return True

    def _multiply(self, factors: Iterable[list[Branch]]) -> list[Branch]:
        """Return a branch for each way to take one from every factor."""
        branches = [Branch()]
        for factor in factors:
            self._spend(len(branches) * len(factor))
            branches = [left.joined(right) for left, right in product(branches, factor)]
        return branches

    def _spend(self, steps: int) -> None:
        check_interrupted()
        self._steps_left -= steps
        if self._steps_left < 0:
            raise SchemaError("its anyOf, oneOf and allOf have too many combinations")

    # From a branch to its options.

    def _options_of(self, parts: Sequence[Keywords]) -> list[Option]:
        self._spend(len(parts))
        stated_types = [part.types for part in parts if part.types is not None]
        enums = [part.enum for part in parts if part.enum is not None]
        types = TYPES.intersection(*stated_types)
        if not (stated_types or enums) and any(part.properties is not None for part in parts):
            types = frozenset({"object"})  # strictly it allows every other type too, but nobody means that
        options = list(self._typed_options(types, parts))
        if not enums:
            return options
        self._spend(sum(map(len, enums)) // STEPS_PER_OBJECT)
        first, *others = ([Constant(value) for value in enum if not isinstance(value, list | dict)] for enum in enums)
        common = set(first).intersection(*others)
        return [each for each in first if each in common and any(option.accepts(each.value) for option in options)]

    def _typed_options(self, types: frozenset[str], parts: Sequence[Keywords]) -> Iterator[Option]:
        if "null" in types:
            yield Constant(None)
        if "boolean" in types:
            yield from (Constant(True), Constant(False))
        if "integer" in types:
            interval = reduce(Interval.intersection, [part.interval for part in parts], Interval())
            factors = tuple(part.multiple_of for part in parts if part.multiple_of)
            yield Number("number" not in types, interval, factors)
        if "string" in types:
            patterns = tuple(pattern for part in parts for pattern in part.patterns)
            yield String(_common_count(part.string_length for part in parts), patterns)
        if "array" in types:
            yield self._array(parts)
        if "object" in types:
            yield self._object(parts)

    def _array(self, parts: Sequence[Keywords]) -> Array:
        def item(index: int) -> Schema:
            return self.schema_for(
                part.first_items[index] if index < len(part.first_items) else part.other_items for part in parts
            )

        count = max((len(part.first_items) for part in parts), default=0)
        self._spend(count)
        return Array(list(map(item, range(count))), item(count), _common_count(part.array_length for part in parts))

    def _object(self, parts: Sequence[Keywords]) -> Object:
        required = [name for part in parts for name in part.required]
        names = dict.fromkeys([*(name for part in parts for name in part.properties or ()), *required])
        patterns = list(dict.fromkeys(pattern for part in parts for pattern in part.pattern_properties))
        self._spend(len(names) * (1 + len(patterns)) // 4)

        def schema_of(name: str | None, matched: Sequence[Pattern]) -> Schema:
            return self.schema_for(node for part in parts for node in _property_nodes(part, name, matched))

        def unlisted(matched: tuple[Pattern, ...]) -> Unlisted:
            self._spend(len(patterns))
            return Unlisted(schema_of(None, matched), matched, tuple(each for each in patterns if each not in matched))

        most_matched = len(patterns) if len(patterns) <= MAX_OVERLAPPING_PATTERNS else 1
        speaks_of_others = patterns or any(part.additional_properties is not None for part in parts)
        return Object(
            properties={name: schema_of(name, [each for each in patterns if each.matches(name)]) for name in names},
            unlisted=[unlisted(some) for count in range(most_matched + 1) for some in combinations(patterns, count)],
            required=frozenset(required),
            size=_common_count(part.object_size for part in parts),
            is_open_by_default=not speaks_of_others and any(part.properties is not None for part in parts),
        )


def _property_nodes(part: Keywords, name: str | None, matched: Sequence[Pattern]) -> list[Any]:
    """Return the schemas that one part has for a property, whose name matches these patterns."""
    nodes = [part.pattern_properties[pattern] for pattern in matched if pattern in part.pattern_properties]
    if name is not None and part.properties and name in part.properties:
        nodes.append(part.properties[name])
    return nodes or [part.additional_properties is None or part.additional_properties]


def _enum_branches(keywords: Keywords, values: Sequence[Any]) -> list[Branch]:
    """Return one branch for all of an enum's scalars, and one for each of its arrays and objects."""
    branches = [Branch((keywords,))]
    others = replace(keywords, enum=None)
    for value in values:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            exact = Keywords(types=frozenset({"array"}), first_items=items, array_length=Count(len(items), len(items)))
            branches.append(Branch((others, exact)))
        elif isinstance(value, dict):
            members = {name: {"const": inner} for name, inner in value.items()}
            types = frozenset({"object"})
            exact = Keywords(types=types, properties=members, required=list(members), additional_properties=False)
            branches.append(Branch((others, exact)))
    return branches


def _common_count(counts: Iterable[Count]) -> Count:
    minima, maxima = zip(Count(), *counts, strict=True)
    return Count(max(minima), min((maximum for maximum in maxima if maximum is not None), default=None))


def _check_one_of(options: Sequence[tuple[Branch, Option]]) -> None:
    """Refuse a `oneOf` if a value might fit two of its entries, since a grammar can only ask for at least one."""
    by_choices: dict[tuple[tuple[int, int], ...], list[Option]] = {}
    for branch, option in options:
        by_choices.setdefault(branch.choices, []).append(option)
    entries = [
        (dict(choices), {*filter(_is_constant, some)}, [*filterfalse(_is_constant, some)])
        for choices, some in by_choices.items()
    ]
    for (choices, constants, others), (rival_choices, rival_constants, rivals) in combinations(entries, 2):
        check_interrupted()
        if any(rival_choices.get(key, entry) != entry for key, entry in choices.items()):
            pairs = chain(product(others, [*rival_constants, *rivals] if others else ()), product(constants, rivals))
            if constants & rival_constants or not all(starmap(are_disjoint, pairs)):
                raise SchemaError("a value may fit several entries of a oneOf. Use anyOf")


def _is_constant(option: Option) -> bool:
    return isinstance(option, Constant)
