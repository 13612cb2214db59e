"""Errors whose message is written for the person who will read it."""

import logging

logger = logging.getLogger(__name__)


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


def as_request_error(error: Exception) -> RequestError:
    """Anything unforeseen is our fault: a 500 for the client, and a traceback in the log."""
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed", exc_info=error)
    return RequestError(f"Internal error: {type(error).__name__}: {error}", 500)
