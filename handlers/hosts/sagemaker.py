"""The hooks of SageMaker's Hugging Face toolkit. It turns any exception of theirs into a 400 with its message."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from handlers.hosts import llm
from handlers.hosts.model_directory import options_in_environment, read_options
from handlers.service import TextGenerationService
from utilities.errors import RequestError
from utilities.formats.chat import ChatRequest
from utilities.input_processing import choose_format, read_body
from utilities.machine import default_threads
from utilities.output_formatting import JSON
from utilities.types import RawRequest

__all__ = ["input_fn", "model_fn", "output_fn", "predict_fn"]

CHAT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}
CHAT_NEW_TOKENS = 512
SEQUENCES = 4  # a worker gets one request at a time, and a larger KV cache would crowd out the other workers


def model_fn(model_dir: str, context: Any = None) -> TextGenerationService:
    workers = os.environ.get("SAGEMAKER_MODEL_SERVER_WORKERS", "")
    properties = {
        "max_rolling_batch_size": SEQUENCES,
        "num_threads": max(default_threads() // (int(workers) if workers.isdecimal() and int(workers) else 1), 1),
        "device_id": context.system_properties.get("gpu_id") if context and torch.cuda.is_available() else None,
        **read_options(Path(model_dir, "code", "serving.properties")),
        **options_in_environment(),
        "model_dir": model_dir,
    }
    # One at a time, so that each sizes its cache from what the others left. The lock dies with its holder.
    with FileLock(Path(tempfile.gettempdir(), f"djl-llm-loading-{os.getuid()}.lock")):
        return llm.load(properties)


def input_fn(input_data: str | bytes | bytearray, content_type: str | None) -> Any:
    if isinstance(input_data, str):  # the toolkit has decoded it
        input_data = input_data.encode()
    return read_body(RawRequest(bytes(input_data), {"content-type": content_type or JSON}))


def predict_fn(data: Any, model: TextGenerationService) -> Any:
    body = model.formatters.format_input(data, model.tokenizer)
    format_class = choose_format(body, "invocations", model.settings)
    is_chat = format_class is ChatRequest
    if is_chat and not body.get("num_beams"):
        body = {**body, **{key: value for key, value in CHAT_SAMPLING.items() if body.get(key) is None}}
    parsed = format_class.parse(body, model.model_info, "invocations")
    if parsed.framing != "json":
        raise RequestError("stream: SageMaker's Hugging Face toolkit cannot stream. Use a DJL package for that")
    (chunk,) = llm.chunks(model, replace(parsed, default_new_tokens=CHAT_NEW_TOKENS) if is_chat else parsed)
    with contextlib.suppress(ValueError):  # an output formatter may have returned other text
        return json.loads(chunk.data)
    return chunk.data


def output_fn(prediction: Any, accept: str | None) -> str:
    """The toolkit labels the reply with `accept`, whatever it holds."""
    if isinstance(prediction, str):
        return prediction
    if not any(kind in (accept or JSON).lower() for kind in (JSON, "*/*", "application/*")):
        raise RequestError(f"Accept: the reply is {JSON}, got {accept!r}")
    return json.dumps(prediction, ensure_ascii=False) + "\n"
