"""From the bytes of a call to its body, and to the format that will read it."""

from __future__ import annotations

import codecs
import contextlib
import json
from email.message import Message
from typing import Any

from pydantic_core import from_json

from utilities.errors import RequestError
from utilities.formats.base import ParsedRequest
from utilities.formats.chat import ChatRequest
from utilities.formats.completions import CompletionRequest
from utilities.formats.jumpstart import DialogRequest, JumpStartRequest, holds_dialogs
from utilities.formats.lmi import LmiRequest
from utilities.formats.tgi import TgiRequest, is_from_its_client
from utilities.settings import Settings
from utilities.types import RawRequest, Route

MAX_COMMAS = 1 << 22
MAX_JSON_DEPTH = 200  # the parser's own
EXPECTED = (
    'Send a JSON object with "messages" or "prompt" (OpenAI), "inputs" (LMI, TGI) or "text_inputs" (JumpStart), or a '
    "prompt as application/x-text"
)
# Whose errors a route gives until the body shows its format.
ROUTE_FORMATS: dict[Route, type[ParsedRequest]] = {
    "invocations": LmiRequest,
    "openai": ChatRequest,
    "tgi": TgiRequest,
    "generate": TgiRequest,
    "generate_stream": TgiRequest,
}


def choose_format(body: str | dict[str, Any], route: Route, settings: Settings) -> type[ParsedRequest]:
    """The body's shape decides, since DJL does not say which route a request came by. A null key counts as absent."""
    if isinstance(body, str) or body.get("text_inputs") is not None:
        return JumpStartRequest
    if body.get("inputs") is not None:
        if holds_dialogs(body["inputs"]):
            return DialogRequest
        tgi = settings.tgi_compat or ROUTE_FORMATS[route] is TgiRequest or is_from_its_client(body.get("parameters"))
        return TgiRequest if tgi else LmiRequest
    if body.get("messages") is not None:
        return ChatRequest
    if body.get("prompt") is not None:
        return CompletionRequest
    raise RequestError(f"The body has no prompt. {EXPECTED}")


def read_body(call: RawRequest) -> str | dict[str, Any]:
    """A bare prompt, or a JSON object. Clients label JSON as all sorts of things, so that is the default."""
    if call.body is None:
        raise RequestError(
            "DJL splits a form body apart before we see it. Send the header Content-Type: application/json"
        )
    content_type = Message()
    content_type["content-type"] = call.headers.get("content-type") or "application/json"
    text = _decode(call.body, content_type.get_content_charset())
    media_type = content_type["content-type"].partition(";")[0].strip().lower()
    if media_type == "application/x-text" or (media_type == "text/plain" and not text.lstrip().startswith("{")):
        return text
    if not text.strip():
        raise RequestError(f"The body is empty. {EXPECTED}")
    # Parsing holds the GIL, and so every stream, for a time that goes by the count of values.
    if (commas := text.count(",")) > MAX_COMMAS:
        raise RequestError(f"The body has {commas} commas, and the limit is {MAX_COMMAS}", 413)
    try:
        body = from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise RequestError(
                f"The body's JSON is nested more than {MAX_JSON_DEPTH} deep, which is the limit"
            ) from None
        raise RequestError(f"The body is not valid JSON: {error}. {EXPECTED}") from None
    if not isinstance(body, dict):
        raise RequestError(f"The body is JSON, but not an object. {EXPECTED}")
    return body


def _decode(body: bytes, charset: str | None) -> str:
    """A byte order mark wins. Then valid UTF-8 does, since many clients claim Latin-1 by default."""
    has_mark = body.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    encodings = [json.detect_encoding(body)] if has_mark else ["utf-8", charset or "utf-8"]
    if not has_mark and charset and charset.startswith(("utf-16", "utf-32")):
        encodings = [charset]
    for encoding in encodings:
        with contextlib.suppress(ValueError, LookupError):
            text = body.decode(encoding)
            text.encode()  # lone surrogates would fail in the tokenizer
            return text
    raise RequestError(f"The body is not valid {encodings[-1]!r}. Send UTF-8, or name the charset in Content-Type")
