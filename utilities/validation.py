"""Turn pydantic's complaints into one line that names the field, the limit and the value."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from utilities.errors import RequestError

MOST_COMPLAINTS = 5
LONGEST_NAME = 64

Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], values: Any, prefix: str = "", spellings: Mapping[str, str] | None = None) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise RequestError(describe(error, prefix, spellings)) from None


def describe(error: ValidationError, prefix: str = "", spellings: Mapping[str, str] | None = None) -> str:
    """`spellings` gives the name that the sender used for a field, where it has several."""
    complaints = []
    for complaint in error.errors(include_url=False)[:MOST_COMPLAINTS]:
        name, *inner = (str(part)[:LONGEST_NAME] for part in complaint["loc"])
        field = prefix + ".".join([(spellings or {}).get(name, name), *inner])
        message = complaint["msg"].removeprefix("Value error, ").replace("Input should", "should", 1)
        too_long = complaint["type"] in ("too_long", "string_too_long")
        given = len(complaint["input"]) if too_long else reprlib.repr(complaint["input"])
        complaints.append(f"{field}: {message.partition(' after validation')[0]}, got {given}")
    return "; ".join(complaints)
