"""OpenAI's Responses format: `input` items, answered by output items or their events.

Stored responses are not part of it. `serving/stored_responses.py` puts their items into a body before it is parsed.
"""

from __future__ import annotations

from utilities.formats.base import Format
from utilities.formats.responses.parsing import ResponsesParameters, parse_responses
from utilities.formats.responses.rendering import ResponsesRenderer

__all__ = ["RESPONSES", "ResponsesParameters"]

RESPONSES = Format(parse_responses, ResponsesRenderer)
