"""Collect the rules of a grammar in llguidance's Lark."""

from __future__ import annotations

from collections.abc import Iterable

from utilities.errors import SchemaError
from utilities.system.preparation import check_interrupted

MAX_GRAMMAR_LENGTH = 1 << 20
ANY_TEXT = r"/(.|\n)*/"
# Any bytes, as the end of what `~` excludes. After ANY_TEXT there, the lexer would search for invalid UTF-8 to allow.
ANY_REST = r"(~/[^\s\S]/)"


def check_grammar_length(length: int) -> None:
    if length > MAX_GRAMMAR_LENGTH:
        raise SchemaError(f"the grammar has at least {length} characters, and the limit is {MAX_GRAMMAR_LENGTH}")


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Rules:
    """A growing grammar. It is kept to its limit as it grows, since a short schema can make a long grammar."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._length = 0
        self._name_count = 0
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def terminal(self, body: str) -> str:
        """Return the name of a terminal, which the lexer matches in one piece."""
        return self._shared("T", body)

    def rule(self, body: str) -> str:
        return self._shared("r", body)

    def lazy(self, body: str) -> str:
        """Return the name of a terminal that ends at its first match, and not at its longest."""
        return self._shared("lazy", body, attributes="[lazy]")

    def new_name(self, prefix: str = "r") -> str:
        """Return a name for a rule that must be used before it is defined."""
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def define(self, name: str, body: str) -> None:
        check_interrupted()
        self._lines.append(f"{name}: {body}")
        self._length += len(self._lines[-1])
        check_grammar_length(self._length)

    def _shared(self, prefix: str, body: str, attributes: str = "") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.new_name(prefix)
            self.define(name + attributes, body)
        return self._names[prefix, body]
