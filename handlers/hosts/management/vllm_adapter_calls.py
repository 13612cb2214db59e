"""Answer the bodies of vLLM's /v1/load_lora_adapter and /v1/unload_lora_adapter, with its statuses and replies."""

from __future__ import annotations

import json
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from handlers.hosts.management.adapter_manager import AdapterManager
from utilities.errors import RequestError, validated
from utilities.formats.registry import ROUTE_RENDERERS
from utilities.lora.registry import MissingFolderError
from utilities.output_formatting import error_chunk
from utilities.types import Chunk

MAX_BODY_BYTES = 64 << 10
# `is_3d_lora_weight` and `lora_int_id` are not needed: an adapter's tensors show their layout, and its name is unique.
KEYS_OF_A_LOAD = {"lora_path", "load_inplace", "is_3d_lora_weight"}
KEYS = {"lora_name", "lora_int_id", "model", "base_model_name", *KEYS_OF_A_LOAD}


class _Call(BaseModel):
    lora_name: str
    model: str | None = Field(None, validation_alias=AliasChoices("model", "base_model_name"))


class _Load(_Call):
    lora_path: str
    load_inplace: bool = False


def load_adapter(manager: AdapterManager, body: Any) -> Chunk:
    call = validated(_Load, body)
    try:
        manager.load(call.lora_name, manager.folder_for(call.lora_path), call.model, replace=call.load_inplace)
    except RequestError as error:
        if error.status == 409:
            raise RequestError(f"{error}. It has already been loaded, so set load_inplace to update it") from None
        if isinstance(error.__cause__, MissingFolderError):
            raise RequestError(str(error), 404) from None
        raise
    return _success(call.lora_name, "added")


def unload_adapter(manager: AdapterManager, body: Any) -> Chunk:
    call = validated(_Call, body)
    manager.remove(call.lora_name, call.model)
    return _success(call.lora_name, "removed")


def render_error(error: RequestError) -> Chunk:
    return error_chunk(error, ROUTE_RENDERERS["openai"])


def read_object(body: bytes) -> dict[str, Any]:
    """Parse the body of a call that manages adapters."""
    if len(body) > MAX_BODY_BYTES:
        raise RequestError(f"The body has {len(body)} bytes, and the limit here is {MAX_BODY_BYTES}", 413)
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError("The body should be a JSON object")
    return parsed


def recognise(body: bytes) -> dict[str, Any] | None:
    """Return a body if it is one of these calls and nothing else, for a host that does not tell us the path."""
    if len(body) > MAX_BODY_BYTES or b'"lora_name"' not in body:
        return None
    try:
        parsed = read_object(body)
    except RequestError:
        return None
    return parsed if "lora_name" in parsed and parsed.keys() <= KEYS else None


def _success(name: str, verb: str) -> Chunk:
    text = f"Success: LoRA adapter '{name}' {verb} successfully."
    return Chunk(text, headers={"Content-Type": "text/plain; charset=utf-8"})
