"""Every wire format of a model that generates text, and how a request is matched to one.

To add a format, write a module that has a parser, a `Renderer` and a `Format` that pairs them. Then give it a rule in
`detect_format`. If it has a URL of its own, add that to `Route`, `POST_ROUTES` and `ROUTE_RENDERERS`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from utilities.errors import RequestError
from utilities.formats.anthropic import COUNT_TOKENS, MESSAGES, VERSION_HEADER, VERSION_KEY
from utilities.formats.base import Body, Format, Query, Renderer
from utilities.formats.chat import CHAT
from utilities.formats.completions import COMPLETIONS
from utilities.formats.jumpstart import BARE_PROMPT, DIALOGS, JUMPSTART, holds_dialogs
from utilities.formats.lmi import LMI
from utilities.formats.responses import RESPONSES
from utilities.formats.tgi import TGI, is_from_tgi_client
from utilities.formats.tokenize import TOKENIZE
from utilities.settings import Settings
from utilities.types import POOLING_ROUTES, RawRequest, Route

EXPECTED_BODIES = (
    'Send a JSON object with "messages", "prompt" or "input" (OpenAI), "inputs" (LMI, TGI) or "text_inputs" '
    "(JumpStart), or a prompt as application/x-text"
)
POST_ROUTES: dict[str, Route] = {
    "/invocations": "invocations",
    "/v1/chat/completions": "openai",
    "/v1/completions": "openai",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "count_tokens",
    "/v1/embeddings": "embeddings",
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
    "/rerank": "rerank",
    "/embed": "embed",
    "/similarity": "similarity",
    "/predict": "predict",
    "/classify": "classify",
    "/tokenize": "tokenize",
    "/": "tgi",
    "/generate": "generate",
    "/generate_stream": "generate_stream",
}
TGI_ROUTES: tuple[Route, ...] = ("tgi", "generate", "generate_stream")
# What writes a route's errors that come before the body has shown its own format.
ROUTE_RENDERERS: dict[Route, type[Renderer]] = {
    **dict.fromkeys(("invocations", "embed", "similarity", "predict"), LMI.renderer),
    **dict.fromkeys(("openai", "responses", "tokenize", "embeddings", "rerank", "classify", "models"), CHAT.renderer),
    **dict.fromkeys(("anthropic", "messages", "count_tokens"), MESSAGES.renderer),
    **dict.fromkeys(TGI_ROUTES, TGI.renderer),
}
# The routes whose bodies could be mistaken for another format's.
FIXED_FORMATS: dict[Route, Format | Query] = {
    "responses": RESPONSES,
    "messages": MESSAGES,
    "count_tokens": COUNT_TOKENS,
}
PROMPT_KEYS = ("text_inputs", "inputs", "messages", "prompt")


def route_from_headers(raw_request: RawRequest) -> Route:
    """Return as much of the route as the headers show. DJL passes on any path below /invocations, but not the path."""
    is_from_anthropic_client = raw_request.route == "invocations" and VERSION_HEADER in raw_request.headers
    return "anthropic" if is_from_anthropic_client else raw_request.route


def find_request_type(body: Body) -> str:
    """Return the `requestType` of a body that is for the server itself, or "". As in LMI, a prompt goes before it."""
    if isinstance(body, str) or any(body.get(key) is not None for key in (*PROMPT_KEYS, "input")):
        return ""
    request_type = body.get("requestType")
    return request_type if isinstance(request_type, str) else ""


def detect_format(body: Body, route: Route, settings: Settings) -> Format | Query:
    """Return the format that a body is written in. A key whose value is null counts as absent.

    On most routes the shape of the body decides, because DJL does not tell us which URL a request was sent to.
    """
    if route == "tokenize":
        return TOKENIZE
    if route in POOLING_ROUTES or (isinstance(body, dict) and _is_for_embedding_model(body, route)):
        raise RequestError(
            f"{settings.model_name} generates text, so it cannot embed, rerank or classify. Serve an "
            "embedding model, a reranker or a classifier for that"
        )
    if isinstance(body, str):
        if route in FIXED_FORMATS:
            raise RequestError("The body should be a JSON object, with Content-Type: application/json")
        return BARE_PROMPT
    if route in FIXED_FORMATS:
        return FIXED_FORMATS[route]
    if body.get("text_inputs") is not None:
        return JUMPSTART
    if body.get("inputs") is not None:
        if holds_dialogs(body["inputs"]):
            return DIALOGS
        if settings.tgi_compat or route in TGI_ROUTES or is_from_tgi_client(body.get("parameters")):
            return TGI
        return LMI
    if body.get("messages") is not None:
        if route == "anthropic" or (route == "invocations" and body.get(VERSION_KEY)):
            return COUNT_TOKENS if body.get("max_tokens") is None else MESSAGES  # only the second requires it
        return CHAT
    if body.get("prompt") is not None and not isinstance(body["prompt"], dict):
        return COMPLETIONS
    if any(body.get(key) is not None for key in ("input", "prompt", "previous_response_id")):
        return RESPONSES
    raise RequestError(f"The body has no prompt. {EXPECTED_BODIES}")


def _is_for_embedding_model(body: Mapping[str, Any], route: Route) -> bool:
    if route in FIXED_FORMATS or any(body.get(key) is not None for key in PROMPT_KEYS):
        return False
    given = body.get("input")
    lists_texts = isinstance(given, list) and bool(given) and not isinstance(given[0], dict)
    return lists_texts or any(key in body for key in ("encoding_format", "dimensions", "documents", "texts"))
