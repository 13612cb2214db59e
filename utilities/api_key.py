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
    """Raise a 401 if a key is required, and the request has it neither as a bearer token nor as Anthropic sends it."""
    key = api_key()
    if not key:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # `compare_digest` accepts only ASCII strings.
    if not any(secrets.compare_digest(ascii(candidate.strip()), ascii(key)) for candidate in offered):
        raise RequestError("Authorization: should be Bearer, and then this server's API key. x-api-key works too", 401)
