"""The errors that users see, and how other exceptions are turned into them."""

from __future__ import annotations

import logging
import reprlib
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

logger = logging.getLogger(__name__)

MAX_REPORTED_PROBLEMS = 5
MAX_NAME_LENGTH = 64
CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left

Model = TypeVar("Model", bound=BaseModel)


class LoadError(ValueError):
    """The model cannot be served with this checkpoint, these options or this machine."""


class UnsupportedError(LoadError):
    """Our decoder does not implement this checkpoint. transformers may."""


class DoesNotFitError(LoadError):
    """The model's weights or its KV cache need more memory than there is."""


class CannotSplitError(LoadError):
    """The model cannot be split over this many ranks. It may load on one."""


class UnavailableError(RuntimeError):
    """A back end cannot be used here. The message gives the reason and the remedy."""


class SchemaError(Exception):
    """A grammar cannot be made of a schema. The message says why, and whoever catches it knows the request's field."""


class RequestError(Exception):
    """One request failed. `status` is the HTTP status that says how."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class ContextOverflowError(RequestError):
    """A prompt does not fit the model's context, alone or with the new tokens that the request asks for.

    Agents recover from this by shortening the conversation or the reply. Each looks for its own provider's code or
    words, so the counts are kept for the formats to write them in that way.
    """

    def __init__(self, message: str, context_length: int, prompt_tokens: int, new_tokens: int | None = None) -> None:
        super().__init__(message)
        self.context_length = context_length
        self.prompt_tokens = prompt_tokens  # a lower bound, for a prompt that is too long to be read to its end
        self.new_tokens = new_tokens  # None if the prompt alone leaves no room

    def __reduce__(self) -> tuple[Any, ...]:
        """Let it be pickled, as when it is raised in a worker process."""
        return type(self), (str(self), self.context_length, self.prompt_tokens, self.new_tokens)


@contextmanager
def naming_model(name: str) -> Iterator[None]:
    """Have a `LoadError` say which of a server's models it is about."""
    try:
        yield
    except LoadError as error:
        raise type(error)(f"{name}: {error}") from error


def as_request_error(error: Exception, summary: str = "A request failed") -> RequestError:
    """Return the error to send to a client. Anything unforeseen is our fault, so it is a 500, and is logged."""
    if isinstance(error, RequestError):
        return error
    log_failure(summary, error)
    return RequestError(f"Internal error: {type(error).__name__}: {error}", 500)


def timeout_error(timeout: float) -> RequestError:
    return RequestError(f"Not finished within option.request_timeout, {timeout:g} s", 504)


def as_step_error(error: Exception) -> RequestError:
    """Return the error for the requests of a failed step. Its message is logged too, since it holds no prompt text."""
    return as_request_error(error, summary=f"A step failed ({one_line(error)})")


def as_fatal_error(error: Exception) -> RequestError:
    """Return the error for every request to a model that fails even a trivial step."""
    return RequestError(f"The model fails at every step ({one_line(error)}), so it must be loaded again", 503)


def log_failure(summary: str, error: BaseException) -> None:
    """Log an exception's type and traceback, but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s with %s:\n%s", summary, type(error).__name__, frames.rstrip())


def one_line(error: Exception) -> str:
    """Return an exception's message on a single line."""
    return " ".join(str(error).split())


def validated(model: type[Model], values: Any, prefix: str = "", spellings: Mapping[str, str] | None = None) -> Model:
    """Return a client's values as a pydantic model, or raise a 400 that says what is wrong with them."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise RequestError(describe_validation_error(error, prefix, spellings)) from None


def describe_validation_error(
    error: ValidationError, prefix: str = "", spellings: Mapping[str, str] | None = None
) -> str:
    """Return pydantic's first few problems on one line, each as "field: should be ..., got ...".

    `prefix` goes before each field's name. For a field with synonyms, `spellings` has the name that the sender used.
    """
    spellings = spellings or {}
    descriptions = []
    for problem in error.errors(include_url=False)[:MAX_REPORTED_PROBLEMS]:
        name, *inner_names = (str(part)[:MAX_NAME_LENGTH] for part in problem["loc"])
        field = prefix + ".".join([spellings.get(name, name), *inner_names])
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should", 1)
        message, _, _ = message.partition(" after validation")
        is_too_long = problem["type"] in ("too_long", "string_too_long")
        given = len(problem["input"]) if is_too_long else reprlib.repr(problem["input"])
        descriptions.append(f"{field}: {message}, got {given}")
    return "; ".join(descriptions)
