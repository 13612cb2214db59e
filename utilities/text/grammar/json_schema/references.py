"""Find what a `$ref` names in its own document. Nothing is ever fetched."""

from __future__ import annotations

import reprlib
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from utilities.errors import SchemaError

DEFAULT_ADDRESS = "file:///schema"  # for a document with no `$id`


class References:
    """An index of one document's `$id`s and anchors."""

    def __init__(self, document: Any) -> None:
        self._named: dict[str, Any] = {DEFAULT_ADDRESS: document}
        self._addresses: dict[int, str] = {}  # against which each object's `$ref` is resolved, by the object's id
        self._add(document, DEFAULT_ADDRESS)

    @property
    def object_count(self) -> int:
        return len(self._addresses)

    def resolve(self, reference: str, referrer: Any) -> Any:
        """Return what a reference names. Authors also point from the document's top where an `$id` is in the way."""
        for base in (self._addresses[id(referrer)], DEFAULT_ADDRESS):
            with suppress(LookupError, TypeError, ValueError):
                return self._find(_join(base, reference))
        raise SchemaError(f"the $ref {reprlib.repr(reference)} names nothing in the schema")

    def _find(self, name: str) -> Any:
        address, _, fragment = name.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named[name]
        target = self._named[address]
        for step in unquote(fragment).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return target

    def _add(self, value: Any, address: str) -> None:
        if isinstance(value, list):
            for inner in value:
                self._add(inner, address)
        elif isinstance(value, dict):
            if isinstance(identifier := value.get("$id", value.get("id")), str):
                name = _join(address, identifier).removesuffix("#")
                self._named.setdefault(name, value)
                address = name.partition("#")[0]
            if isinstance(anchor := value.get("$anchor"), str):
                self._named[f"{address}#{anchor}"] = value
            self._addresses[id(value)] = address
            for inner in value.values():
                self._add(inner, address)


def _join(address: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin drops an address such as urn:a
        return address + reference
    try:
        return urljoin(address, reference)
    except ValueError:
        return reference
