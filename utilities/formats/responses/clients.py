"""Recognise the clients that need something of the Responses format which their bodies do not ask for."""

from __future__ import annotations

from collections.abc import Mapping

from utilities.errors import RequestError


def reads_only_summaries(headers: Mapping[str, str]) -> bool:
    """Whether the client is Vercel's AI SDK. It drops a thought's text, and asks only OpenAI's models for a summary."""
    return "ai-sdk/" in headers.get("user-agent", "")


def reads_overflow_from_stream(headers: Mapping[str, str]) -> bool:
    """Whether the client is Codex. It knows an overflow by its code, which DJL would drop from an error's body."""
    return "originator" in headers


def refuse_websocket(headers: Mapping[str, str]) -> None:
    """Raise the one status after which Codex turns to HTTP at once, instead of trying again five times."""
    if headers.get("upgrade", "").lower() == "websocket":
        raise RequestError("This server has no WebSocket API. Post the request over HTTP", 426)
