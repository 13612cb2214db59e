"""Errors whose message is written for the person who will read it."""

import logging
import traceback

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
