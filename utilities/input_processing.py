"""From the bytes of a call to the engine's requests: decode, pick the format, validate, tokenize."""

from __future__ import annotations

import codecs
import contextlib
import json
from email.message import Message
from typing import Any

from pydantic_core import from_json

from utilities.errors import RequestError
from utilities.exchange import Call
from utilities.formats import jumpstart, lmi
from utilities.formats.order import Order
from utilities.formats.parameters import Parameters
from utilities.generation import Request, Stopping
from utilities.model.vocabulary import Vocabulary
from utilities.settings import Settings

DEFAULT_NEW_TOKENS = 30
ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"
EXPECTED = 'Send a JSON object with "inputs" (LMI) or "text_inputs" (JumpStart), or a prompt as application/x-text'


def parse_call(call: Call, settings: Settings) -> Order:
    if adapter := call.headers.get(ADAPTER_HEADER):
        raise RequestError(f"{ADAPTER_HEADER}: adapters are not supported, got {adapter!r}")
    body = _read_body(call)
    if isinstance(body, str) or "text_inputs" in body:
        return jumpstart.parse(body, settings)
    if "inputs" in body:
        return lmi.parse(body)
    raise RequestError(f"The body has no prompt. {EXPECTED}")


def build_requests(order: Order, vocabulary: Vocabulary, context: int) -> list[Request]:
    """The sequences of the first prompt, then those of the second, and so on."""
    parameters = order.parameters
    _check_token_ids("logit_bias", list(parameters.logit_bias), vocabulary)
    _check_token_ids("stop_token_ids", parameters.stop_token_ids, vocabulary)
    model_ends = frozenset() if parameters.ignore_eos_token else vocabulary.end_ids
    requests = []
    for index, text in enumerate(order.prompts):
        field = order.prompt_field if len(order.prompts) == 1 else f"{order.prompt_field}[{index}]"
        if vocabulary.far_exceeds(text, context):
            raise RequestError(f"{field}: the prompt has over {2 * context} tokens, and the limit is {context}")
        prompt = vocabulary.encode(text)
        if not prompt:
            raise RequestError(f"{field}: the prompt should have at least 1 token")
        _check_token_ids(field, [max(prompt)], vocabulary)
        fewest, most = _new_token_range(parameters, len(prompt), context, field)
        stopping = Stopping(
            max_new_tokens=most,
            min_new_tokens=fewest,
            end_tokens=model_ends.union(parameters.stop_token_ids),
            stop_strings=tuple(parameters.stop_sequences),
            keep_stop_string=order.keep_stop_string,
            max_time=parameters.max_time,
        )
        requests += [
            Request(prompt, stopping, parameters.sampling(number), order.logprobs, parameters.skip_special_tokens)
            for number in range(parameters.num_return_sequences)
        ]
    return requests


def _read_body(call: Call) -> str | dict[str, Any]:
    """A bare prompt, or a JSON object. Clients label JSON as all sorts of things, so that is the default."""
    content_type = Message()
    content_type["content-type"] = call.headers.get("content-type") or "application/json"
    text = _decode(call.body, content_type.get_content_charset())
    media_type = content_type["content-type"].partition(";")[0].strip().lower()
    if media_type == "application/x-text" or (media_type == "text/plain" and not text.lstrip().startswith("{")):
        return text
    if not text.strip():
        raise RequestError(f"The body is empty. {EXPECTED}")
    try:
        body = from_json(text)
    except ValueError as error:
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


def _check_token_ids(field: str, token_ids: list[int], vocabulary: Vocabulary) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocabulary.size:
            raise RequestError(f"{field}: token id {token_id} is outside the model's 0 to {vocabulary.size - 1}")


def _new_token_range(parameters: Parameters, prompt: int, context: int, field: str) -> tuple[int, int]:
    """`max_length` and `min_length` count the prompt. As in transformers, `max_new_tokens` beats `max_length`."""
    room = context - prompt
    limit = f"the limit is {context} for the prompt and the new tokens together"
    if room < 1:
        raise RequestError(f"{field}: the prompt has {prompt} tokens, and {limit}")
    fewest = max(parameters.min_new_tokens, parameters.min_length - prompt)
    if parameters.max_new_tokens:
        most, source = parameters.max_new_tokens, f"max_new_tokens is {parameters.max_new_tokens}"
    elif parameters.max_length:
        most, source = parameters.max_length - prompt, f"max_length is {parameters.max_length}"
    else:
        most, source = min(max(DEFAULT_NEW_TOKENS, fewest), room), limit
    if most < 1:
        raise RequestError(f"{source}, which counts the prompt, and {field} already has {prompt} tokens")
    if most > room:
        raise RequestError(f"{source} and {field} has {prompt} tokens, but {limit}")
    if fewest > most:
        raise RequestError(f"min_new_tokens or min_length asks for {fewest} new tokens, but {source}")
    return fewest, most
