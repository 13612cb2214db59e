"""The optional API key."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping

from utilities.errors import RequestError

# Not an option, and not named DJL_*, because DJL writes both kinds to its log.
KEY_VARIABLE = "LLM_HANDLERS_API_KEY"


def api_key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def check_api_key(headers: Mapping[str, str]) -> None:
    if not (key := api_key()):
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(ascii(given.strip()), ascii(key)):
        raise RequestError("Authorization: should be Bearer, and then this server's API key", 401)
