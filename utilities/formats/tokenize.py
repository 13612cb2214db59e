"""Answer /tokenize: vLLM's form for a `prompt` or `messages`, and TGI's for `inputs`."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from utilities.errors import RequestError, validated
from utilities.formats.base import Query
from utilities.formats.chat import ChatParameters, ChatRenderer
from utilities.formats.request import ModelInfo, Prompt
from utilities.text.tokenizer import CHARACTERS_PER_POSITION, MIN_CHARACTER_LIMIT

MAX_LISTED_TOKENS = 1 << 17  # in TGI's form, which has an object for each. A longer context raises it.


class TokenizeBody(BaseModel):
    prompt: str | None = None
    inputs: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool | None = None


def tokenize(body: Any, model_info: ModelInfo) -> Any:
    given = {"prompt": body} if isinstance(body, str) else body
    options = validated(TokenizeBody, given)
    if options.inputs is not None:
        return _tokenize_as_tgi(options.inputs, options.add_special_tokens, model_info)
    if options.prompt is not None:
        tokens = tokenize_prompt(Prompt(options.prompt, not options.add_special_tokens), model_info, "prompt")
    elif given.get("messages") is not None:
        tokens = tokenize_prompt(ChatParameters.parse(given).to_turn().write_prompt(model_info), model_info, "messages")
    else:
        raise RequestError('The body has no text. Send a JSON object with "prompt", "messages" or "inputs"')
    spellings = list(map(model_info.vocabulary.backend.id_to_token, tokens)) if options.return_token_strs else None
    return {"count": len(tokens), "max_model_len": model_info.context_length, "tokens": tokens, "token_strs": spellings}


def tokenize_prompt(prompt: Prompt, model_info: ModelInfo, field: str) -> tuple[int, ...]:
    """Return all of a prompt's tokens, even if they are too many for the model."""
    nobody = secrets.token_bytes()  # a count is not told who asks, so it shares no cached image with anyone
    images = list(model_info.image_reader(field).read(prompt.images, nobody, field)) if prompt.images else []
    text = prompt.text_to_tokenize(images)
    _check_length(text, model_info, field)
    return model_info.vocabulary.encode(text, add_special_tokens=not prompt.has_special_tokens)


def _tokenize_as_tgi(text: str, add_special_tokens: bool, model_info: ModelInfo) -> list[Mapping[str, Any]]:
    _check_length(text, model_info, "inputs")
    (encoding,) = model_info.vocabulary.backend.encode_batch([text], add_special_tokens=add_special_tokens)
    limit = max(MAX_LISTED_TOKENS, model_info.context_length)
    if len(encoding) > limit:
        raise RequestError(f"inputs: the text has {len(encoding)} tokens, and the limit is {limit}")
    return [
        {"id": token_id, "text": text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    ]


def _check_length(text: str, model_info: ModelInfo, field: str) -> None:
    limit = max(MIN_CHARACTER_LIMIT, CHARACTERS_PER_POSITION * model_info.context_length)
    size = len(text.encode())  # the memory that tokenizing takes goes by bytes
    if size > limit:
        raise RequestError(f"{field}: the text has {size} bytes, and the limit is {limit}")


TOKENIZE = Query(tokenize, ChatRenderer)
