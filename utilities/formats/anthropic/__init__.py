"""Anthropic's Messages format: `messages` of content blocks, answered by a message or its events."""

from __future__ import annotations

from utilities.formats.anthropic.parsing import MessagesParameters, count_tokens, parse_messages
from utilities.formats.anthropic.rendering import MessagesRenderer
from utilities.formats.base import Format, Query

__all__ = ["COUNT_TOKENS", "MESSAGES", "VERSION_HEADER", "VERSION_KEY", "MessagesParameters", "count_tokens"]

VERSION_HEADER = "anthropic-version"
VERSION_KEY = "anthropic_version"  # for the body, as on Bedrock, since SageMaker passes on no such header

MESSAGES = Format(parse_messages, MessagesRenderer)
COUNT_TOKENS = Query(count_tokens, MessagesRenderer)
