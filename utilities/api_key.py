"""Check requests against the optional API key."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping

from utilities.errors import RequestError

# DJL writes options and DJL_* variables to its log, so the key is neither.
KEY_VARIABLE = "LLM_HANDLERS_API_KEY"


def api_key() -> str:
    """Return the configured key, or an empty string if none is required."""
    return os.environ.get(KEY_VARIABLE, "").strip()


def check_api_key(headers: Mapping[str, str]) -> None:
    """Raise a 401 if a key is required and the request does not carry it as a bearer token."""
    key = api_key()
    if not key:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    matches = secrets.compare_digest(ascii(token.strip()), ascii(key))  # it accepts only ASCII strings
    if scheme.lower() != "bearer" or not matches:
        raise RequestError("Authorization: should be Bearer, and then this server's API key", 401)
