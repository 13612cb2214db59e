"""Identify a request's caller: its API key, its `cache_salt` and its end user.

Only requests from the same caller share pages of the prefix cache. Otherwise `cached_tokens`, or the time to the first
token, would let one caller confirm a guess at another's prompt.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from pydantic_core import from_json

from utilities.system.api_key import offered_keys

CALLER_KEYS = ("cache_salt", "user", "safety_identifier")  # `metadata.user_id` is one too


def identify_caller(body: object, headers: Mapping[str, str] | None = None) -> bytes:
    """Return a digest of who sent a request. The keys may be at the top of its body, or in LMI's `parameters`.

    An API key counts even if we require none, since a proxy may have checked it.
    """
    top = _as_object(body)
    places = [top, _as_object(top.get("parameters"))]
    salts = [place.get("cache_salt") for place in places]
    users = [place.get(key) for place in places for key in ("user", "safety_identifier")]
    users += [_without_session(_as_object(place.get("metadata")).get("user_id")) for place in places]
    identity = [_distinct(offered_keys(headers or {})), _distinct(salts), _distinct(users)]
    return sha256(json.dumps(identity).encode()).digest()


def combine_callers(first: bytes, second: bytes) -> bytes:
    """Return a caller that equals another only if both of their parts are equal."""
    return sha256(first + second).digest()


def without_caller_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that `identify_caller` does not read. Those beside `metadata.user_id` get such a name too."""
    others = {key: value for key, value in values.items() if key not in CALLER_KEYS}
    if "user_id" in _as_object(others.get("metadata")):
        metadata = others.pop("metadata")
        others |= {f"metadata.{key}": value for key, value in metadata.items() if key != "user_id"}
    return others


def _without_session(user_id: object) -> object:
    """Return a `metadata.user_id` that is the same in all of a user's sessions, so that they share a system prompt.

    Claude Code's is the JSON of an object that names its installation, its account and its session.
    """
    try:
        fields = _as_object(from_json(user_id)) if isinstance(user_id, str) else {}
    except ValueError:
        return user_id
    if not fields.get("device_id"):
        return user_id
    return {key: value for key, value in fields.items() if key not in ("session_id", "parent_session_id")}


def _as_object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _distinct(values: list[Any]) -> list[str]:
    """Return the values that are set, in a form that does not depend on where each was given."""
    return sorted({repr(value) for value in values if value is not None})
