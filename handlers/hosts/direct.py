"""Ask a service from its own process, and wait."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from handlers.families import service_for
from handlers.service import TextGenerationService
from utilities.errors import RequestError
from utilities.exchange import Chunk, wait_for_chunks
from utilities.formats.chat import ChatOrder
from utilities.formats.completions import CompletionOrder
from utilities.formats.openai import OpenAiOrder, OpenAiParameters
from utilities.formats.order import Order

DEFAULT_NEW_TOKENS = 256
# The caller is the only client, so there is nobody to turn away and nobody who can leave unnoticed.
UNLIMITED = {"max_queued_requests": 10**9, "request_timeout": 10**9}


def load(properties: Mapping[str, Any]) -> TextGenerationService:
    service = service_for(properties)
    service.initialize({**UNLIMITED, **properties})
    return service


def openai_order(service: TextGenerationService, body: Mapping[str, Any]) -> OpenAiOrder:
    """As in transformers, and unlike at OpenAI, decoding is greedy until a parameter asks for more."""
    body = {**body, "do_sample": OpenAiParameters.parse(body).samples}
    format_class: type[OpenAiOrder] = ChatOrder if "messages" in body else CompletionOrder
    order = format_class.parse(body, service.served, "openai")
    if order.ignored:
        raise RequestError(f"These parameters would have no effect: {', '.join(order.ignored)}")
    return replace(order, default_new_tokens=DEFAULT_NEW_TOKENS, framing="jsonlines" if body.get("stream") else "json")


def chunks(service: TextGenerationService, order: Order) -> Iterator[Chunk]:
    for chunk in wait_for_chunks(partial(service.start, order)):
        if chunk.error:
            raise chunk.error
        yield chunk


def records(service: TextGenerationService, order: OpenAiOrder) -> Iterator[dict[str, Any]]:
    for chunk in chunks(service, order):
        record = json.loads(chunk.data)
        if error := record.get("error"):
            raise RequestError(error["message"], error["code"])
        yield record


def text_of(choice: Mapping[str, Any]) -> str:
    """Of a choice in either of OpenAI's formats, whole or streamed."""
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
