"""The rules for an object's members in any order, each at most once, whatever syntax they are written in.

A plain grammar would need a rule for each set of members that may have been written so far. llguidance's parametric
rules keep that set in a 64-bit parameter instead. With a required `a` and an optional `b`, they come to:

    member::_ : a after::set_bit(0) %if bit_clear(0)
              | b after::set_bit(1) %if bit_clear(1)
    after::_  : "," member::_       %if not(is_ones([0:2]))
              | "}"                 %if is_ones([0:1])
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from utilities.text.grammar.json_schema.options import Count
from utilities.text.grammar.lark import Rules, either

PARAMETER_BITS = 64


class Members(NamedTuple):
    """The terms for each of an object's members, name and value together."""

    required: Sequence[str]
    optional: Sequence[str]
    unlisted: Sequence[str]  # any number of each may come
    required_in_order: bool = False
    unlisted_last: bool = False  # whether those must wait until all the required ones have come


def members_rule(rules: Rules, members: Members, size: Count, separator: str, closing: str) -> str | None:
    """Return the terms for the members and what closes them, or None if no object can have such a size.

    `closing` must match some text, since llguidance misjudges when a parametric rule can match none.
    """
    required, optional, unlisted, *_ = members
    spare = size.after(len(required))  # the count of those that are not required
    if not spare.is_possible or (not unlisted and spare.minimum > len(optional)):
        return None
    choices = [closing] if size.allows(0) and not required else []
    if spare.maximum == 0:
        members, spare = members._replace(optional=(), unlisted=()), Count()
    if members.required or members.optional:
        choices.append(_listed_members(rules, members, spare, separator, closing))
    elif members.unlisted:  # a plain repetition costs less, and has no limit on its length
        member = rules.rule(either(unlisted))
        choices.append(f"{member} {repeated(f'{separator} {member}', spare.after(1))} {closing}")
    return either(choices)


def repeated(terms: str, count: Count) -> str:
    if count.maximum == 0:
        return ""
    return f"({terms}){{{count.minimum},{'' if count.maximum is None else count.maximum}}}"


def _listed_members(rules: Rules, members: Members, spare: Count, separator: str, closing: str) -> str:
    """Define the parametric rules. The parameter holds a bit for each member, and then two counters.

    Where the bits run out, the last required members come in their order, and the last optional ones may be repeated.
    """
    required, optional, unlisted, keeps_order, unlisted_last = members
    spare_bits = (spare.minimum if spare.maximum is None else spare.maximum).bit_length()
    queue_bits = len(required).bit_length() if keeps_order or len(required) + spare_bits > PARAMETER_BITS else 0
    flag_bits = PARAMETER_BITS - spare_bits - queue_bits
    queue_counter = f"[{flag_bits}:{flag_bits + queue_bits}]"
    spare_counter = f"[{flag_bits + queue_bits}:{PARAMETER_BITS}]"
    unordered = [] if keeps_order else required[:flag_bits]
    queued = required[len(unordered) :]
    flagged = optional[: flag_bits - len(unordered)]
    repeatable = [*optional[len(flagged) :], *unlisted]

    member, after = rules.new_name(), rules.new_name()
    after_spare = after
    if spare_bits and (flagged or repeatable):
        after_spare = rules.new_name()
        # `incr` stops at the highest count anyway, but llguidance forgets it in a rule with only one alternative.
        is_full = f"is_ones({spare_counter})"
        counting = f"{after}::incr({spare_counter}) %if not({is_full}) | {after}::_ %if {is_full}"
        rules.define(f"{after_spare}::_", counting)
    has_required = [f"is_ones([0:{len(unordered)}])"] if unordered else []
    has_required += [f"eq({queue_counter}, {len(queued)})"] if queued else []
    has_room = [] if spare.maximum is None else [f"lt({spare_counter}, {spare.maximum})"]
    lines = [f"{terms} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, terms in enumerate(unordered)]
    for place, terms in enumerate(queued):
        lines.append(f"{terms} {after}::incr({queue_counter}) %if eq({queue_counter}, {place})")
    for bit, terms in enumerate(flagged, len(unordered)):
        lines.append(f"{terms} {after_spare}::set_bit({bit}) %if {_all([f'bit_clear({bit})', *has_room])}")
    lines += [f"{terms} {after_spare}::_ %if {_all(has_room)}" for terms in optional[len(flagged) :]]
    may_add_unlisted = _all(has_room + has_required if unlisted_last else has_room)
    lines += [f"{terms} {after_spare}::_ %if {may_add_unlisted}" for terms in unlisted]
    rules.define(f"{member}::_", "\n | ".join(lines))

    has_spare = [] if repeatable else [f"not(is_ones([{len(unordered)}:{len(unordered) + len(flagged)}]))"]
    may_add_spare = _all([*has_spare, *has_room]) if flagged or repeatable else "not(true)"
    may_go_on = f"or(not({_all(has_required)}), {may_add_spare})"
    may_close = _all([*has_required, *([f"ge({spare_counter}, {spare.minimum})"] if spare.minimum else [])])
    rules.define(f"{after}::_", f"{separator} {member}::_ %if {may_go_on}\n | {closing} %if {may_close}")
    return f"{member}::0"


def _all(conditions: Sequence[str]) -> str:
    return reduce(lambda first, second: f"and({first}, {second})", conditions) if conditions else "true"
