"""The errors that users see, and how other exceptions are turned into them."""

from __future__ import annotations

import logging
import reprlib
import traceback
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

logger = logging.getLogger(__name__)


MAX_COMPLAINTS = 5
MAX_NAME_LENGTH = 64

Model = TypeVar("Model", bound=BaseModel)


class LoadError(ValueError):
    """The model cannot be served with this checkpoint, these options or this machine."""


class UnsupportedError(LoadError):
    """Our decoder does not implement this checkpoint. transformers may."""


class UnavailableError(RuntimeError):
    """A back end cannot be used here. The message gives the reason and the remedy."""


class RequestError(Exception):
    """One request failed. `status` is the HTTP status that says how."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def as_request_error(error: Exception, may_quote_a_prompt: bool = True) -> RequestError:
    """Anything unforeseen is our fault: a 500 for the client, and a traceback in the log."""
    if isinstance(error, RequestError):
        return error
    log_failure("A request failed" if may_quote_a_prompt else f"A step failed ({one_line(error)})", error)
    return RequestError(f"Internal error: {type(error).__name__}: {error}", 500)


def log_failure(what: str, error: BaseException) -> None:
    """With the traceback, but without the message: that may quote a prompt, and the client gets it."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s with %s:\n%s", what, type(error).__name__, frames.rstrip())


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def validated(model: type[Model], values: Any, prefix: str = "", spellings: Mapping[str, str] | None = None) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise RequestError(describe(error, prefix, spellings)) from None


def describe(error: ValidationError, prefix: str = "", spellings: Mapping[str, str] | None = None) -> str:
    """`spellings` gives the name that the sender used for a field, where it has several."""
    complaints = []
    for complaint in error.errors(include_url=False)[:MAX_COMPLAINTS]:
        name, *inner = (str(part)[:MAX_NAME_LENGTH] for part in complaint["loc"])
        field = prefix + ".".join([(spellings or {}).get(name, name), *inner])
        message = complaint["msg"].removeprefix("Value error, ").replace("Input should", "should", 1)
        too_long = complaint["type"] in ("too_long", "string_too_long")
        given = len(complaint["input"]) if too_long else reprlib.repr(complaint["input"])
        complaints.append(f"{field}: {message.partition(' after validation')[0]}, got {given}")
    return "; ".join(complaints)
