"""Describe what a request asks for, in OpenTelemetry's GenAI conventions. None of the client's text is ever used."""

from __future__ import annotations

from typing import Any

from utilities.formats.pooling.base import PoolingBody
from utilities.formats.request import ParsedRequest
from utilities.types import Request

MAX_INTEGER = 2**63 - 1  # OTLP has no larger one
FINISH_REASONS = {"length": "length", "eos_token": "stop", "stop_sequence": "stop"}


def operation_name(parsed: ParsedRequest | PoolingBody) -> str:
    """Return the conventions' name for what a request does. They have none for reranking or classifying."""
    if isinstance(parsed, ParsedRequest):
        return "chat" if parsed.is_chat_turn else "text_completion"
    return "embeddings" if parsed.ACTION == "embed" else parsed.ACTION


def generation_attributes(parsed: ParsedRequest, first_sequence: Request) -> dict[str, Any]:
    """Return the parameters as the engine got them, with every default filled in."""
    sampling, seed = first_sequence.sampling, parsed.parameters.seed
    return {
        "gen_ai.request.stream": parsed.streams,
        "gen_ai.request.choice.count": parsed.parameters.num_return_sequences,
        "gen_ai.request.max_tokens": first_sequence.stopping.max_new_tokens,
        "gen_ai.request.temperature": float(sampling.temperature),
        "gen_ai.request.top_p": float(sampling.top_p),
        "gen_ai.request.top_k": float(min(sampling.top_k, MAX_INTEGER)) or None,
        "gen_ai.request.frequency_penalty": float(sampling.frequency_penalty) or None,
        "gen_ai.request.presence_penalty": float(sampling.presence_penalty) or None,
        "gen_ai.request.seed": seed if seed is not None and seed <= MAX_INTEGER else None,
        "djl_llm.adapter": next(iter(parsed.adapters), "") or None,
    }
