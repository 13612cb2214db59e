"""The hooks of SageMaker's Hugging Face toolkit. It turns any exception of theirs into a 400 with its message."""

from __future__ import annotations

import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from handlers.hosts import llm
from handlers.hosts.management.metrics_port import serve_metrics
from handlers.hosts.model_directory import options_in_environment, read_options
from handlers.services.base import BaseService
from handlers.services.families import service_for
from utilities.errors import RequestError
from utilities.formats.base import Body, Format, Parser
from utilities.formats.chat import CHAT
from utilities.formats.request import ModelInfo, ParsedRequest
from utilities.input_processing import Records, read_body
from utilities.output_formatting import JSON
from utilities.system.machine import default_threads
from utilities.types import RawRequest, Route, wait_for_chunks

__all__ = ["input_fn", "model_fn", "output_fn", "predict_fn"]

CHAT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}
CHAT_NEW_TOKENS = 512
MAX_BATCH_SIZE = 4  # a worker gets one request at a time, and a larger KV cache would crowd out the other workers
JSON_ACCEPT_TYPES = (JSON, "*/*", "application/*")


def model_fn(model_dir: str, context: Any = None) -> BaseService:
    """Load the model in one of the toolkit's workers."""
    properties = {
        "max_rolling_batch_size": MAX_BATCH_SIZE,
        "num_threads": max(default_threads() // _count_workers(), 1),
        "device_id": context.system_properties.get("gpu_id") if context and torch.cuda.is_available() else None,
        **read_options(Path(model_dir, "code", "serving.properties")),
        **options_in_environment(),
        "model_dir": model_dir,
    }
    # Workers load one at a time, so that each sizes its cache from what the others left. A dead one's lock is freed.
    with FileLock(Path(tempfile.gettempdir(), f"djl-llm-loading-{os.getuid()}.lock")):
        service = service_for(properties)
        service.initialize({**llm.UNLIMITED, **properties})
        serve_metrics(service.registry, service.settings, ports=_count_workers())
        return service


def input_fn(input_data: str | bytes | bytearray, content_type: str | None) -> Any:
    """Return the request's body as a bare prompt, a JSON object, or a batch transform's records."""
    if isinstance(input_data, str):  # the toolkit has already decoded it
        input_data = input_data.encode()
    return read_body(RawRequest(bytes(input_data), {"content-type": content_type or JSON}))


def predict_fn(data: Any, model: BaseService, context: Any = None) -> Any:
    """Return the reply that any other host would send, decoded from its JSON."""
    sent = context.request_processor[0].get_request_properties() if context else {}
    headers = {name.lower(): value for name, value in sent.items()}
    chunks = wait_for_chunks(partial(model.submit_body, data, adapt_format=_for_toolkit, headers=headers))
    if isinstance(data, Records):
        return "".join(line.data for line in chunks)
    (chunk,) = chunks
    if chunk.error:
        raise chunk.error
    try:
        return json.loads(chunk.data)
    except ValueError:  # an output formatter may return any text
        return chunk.data


def output_fn(prediction: Any, accept: str | None) -> str:
    """Return the reply's text. The toolkit labels it as `accept` whatever it holds, so a wrong label is refused."""
    if isinstance(prediction, str):
        return prediction
    if not any(media_type in (accept or JSON).lower() for media_type in JSON_ACCEPT_TYPES):
        raise RequestError(f"Accept: the reply is {JSON}, got {accept!r}")
    return json.dumps(prediction, ensure_ascii=False) + "\n"


def _count_workers() -> int:
    workers = os.environ.get("SAGEMAKER_MODEL_SERVER_WORKERS", "")
    return max(int(workers), 1) if workers.isdecimal() else 1


def _for_toolkit(wire_format: Format) -> Format:
    """Return a format that refuses a stream, and that has this host's defaults if it is the one for chat."""
    if wire_format.renderer is CHAT.renderer:
        wire_format = wire_format.wrapped(_with_chat_defaults)
    return wire_format.wrapped(_refuse_stream)


def _with_chat_defaults(parse: Parser, body: dict[str, Any], model_info: ModelInfo, route: Route) -> ParsedRequest:
    if body.get("num_beams") in (None, 1):
        defaults = {key: model_info.sampling_defaults.get(key, value) for key, value in CHAT_SAMPLING.items()}
        body = body | {key: value for key, value in defaults.items() if body.get(key) is None}
    return replace(parse(body, model_info, route), default_new_tokens=CHAT_NEW_TOKENS)


def _refuse_stream(parse: Parser, body: Body, model_info: ModelInfo, route: Route) -> ParsedRequest:
    parsed = parse(body, model_info, route)
    if parsed.streams:
        raise RequestError("stream: SageMaker's Hugging Face toolkit cannot stream. Use a DJL package for that")
    return parsed
