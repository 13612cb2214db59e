"""Check requests against the optional API keys."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping

from utilities.errors import RequestError

# DJL writes options and DJL_* variables to its log, so the keys are neither.
KEY_VARIABLE = "LLM_HANDLERS_API_KEY"


def split_keys(text: str) -> list[str]:
    """Return the keys in a list that commas separate. A bearer token has none of its own."""
    return [key.strip() for key in text.split(",") if key.strip()]


def requires_key() -> bool:
    return bool(os.environ.get(KEY_VARIABLE, "").strip())


def offered_keys(headers: Mapping[str, str]) -> list[str]:
    """Return the keys that a request has, as a bearer token or as Anthropic's clients send one."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    candidates = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [candidate.strip() for candidate in candidates if candidate.strip()]


def check_api_key(headers: Mapping[str, str]) -> None:
    """Raise a 401 if a key is required, and the request has none of the server's."""
    if not requires_key():
        return
    keys = split_keys(os.environ[KEY_VARIABLE])
    # `compare_digest` accepts only ASCII strings.
    if not any(secrets.compare_digest(ascii(offered), ascii(key)) for offered in offered_keys(headers) for key in keys):
        raise RequestError("Authorization: should be Bearer, and then this server's API key. x-api-key works too", 401)
