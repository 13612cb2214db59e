"""Do what SageMaker's runtime does between a client and a container, so that boto3 can call the embedded server.

Headers that SageMaker would drop are dropped here too, so a client that works locally relies on none of them.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

from handlers.hosts.streaming import HttpPart
from utilities.lora.registry import Adapters
from utilities.monitoring.request_log import ID_HEADER
from utilities.output_formatting import CUSTOM_ATTRIBUTES_HEADER, JSON
from utilities.serving.sessions import CLOSED_SESSION_HEADER, SESSION_HEADER
from utilities.types import ADAPTER_HEADER, COMPONENT_HEADER, Chunk

PATH_PREFIX = "/endpoints/"
EVENT_STREAM = "application/vnd.amazon.eventstream"
PAYLOAD_PART_HEADERS = {
    ":message-type": "event",
    ":event-type": "PayloadPart",
    ":content-type": "application/octet-stream",
}
STRING_TYPE = 7  # in an event's headers


def container_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers that a container would get for a client's request. All names are in lower case."""
    passed = {
        name: value
        for name, value in headers.items()
        if name in ("content-type", "accept", "authorization") or name.startswith("x-amzn-sagemaker-")
    }
    if "x-amzn-sagemaker-accept" in passed:  # the streaming call's spelling
        passed["accept"] = passed.pop("x-amzn-sagemaker-accept")
    # AWS's clients fill Authorization with a signature, so they carry our API key as their session token.
    if "x-amz-security-token" in headers and passed.get("authorization", "").startswith("AWS4-"):
        passed["authorization"] = f"Bearer {headers['x-amz-security-token']}"
    return passed


def component_headers(headers: Mapping[str, str], adapters: Adapters) -> dict[str, str]:
    """Return the header that selects a request's inference component. That names a model, as `model` does."""
    adapter = adapters.for_model(headers.get(COMPONENT_HEADER), "InferenceComponentName")
    return {ADAPTER_HEADER: adapter} if adapter else {}


def encode_reply(chunk: Chunk) -> HttpPart:
    """Return a chunk as InvokeEndpoint sends it."""
    if chunk.error:
        return _model_error(chunk)
    return HttpPart(200, _client_headers(chunk, "Content-Type"), chunk.data.encode())


def encode_stream(chunk: Chunk) -> HttpPart:
    """Return a chunk as InvokeEndpointWithResponseStream sends it, which is as one PayloadPart event."""
    if chunk.error:
        return _model_error(chunk)
    headers = _client_headers(chunk, "X-Amzn-SageMaker-Content-Type") | {"Content-Type": EVENT_STREAM}
    return HttpPart(200, headers, _event(PAYLOAD_PART_HEADERS, chunk.data.encode()))


def encode_refusal(chunk: Chunk) -> HttpPart:
    """Return the error for a request that never reached the model."""
    if chunk.status == 401:
        message = "The AWS session token should be this server's API key. Set AWS_SESSION_TOKEN to it"
        return _error(chunk, 403, "AccessDeniedException", {"Message": message})
    return _error(chunk, chunk.status, "ValidationError", {"Message": str(chunk.error)})


def _model_error(chunk: Chunk) -> HttpPart:
    """Return a container's 4xx or 5xx as SageMaker reports it: a 424 that holds the original status and body."""
    side = "client" if chunk.status < 500 else "server"
    original = chunk.data.rstrip("\n")
    fields = {
        "Message": f'Received {side} error ({chunk.status}) from primary with message "{original}"',
        "OriginalStatusCode": chunk.status,
        "OriginalMessage": original,
    }
    return _error(chunk, 424, "ModelError", fields)


def _error(chunk: Chunk, status: int, error_type: str, fields: Mapping[str, Any]) -> HttpPart:
    headers = _client_headers(chunk, "Content-Type") | {"Content-Type": JSON, "X-Amzn-ErrorType": error_type}
    return HttpPart(status, headers, json.dumps(fields).encode() + b"\n")


def _client_headers(chunk: Chunk, content_type_header: str) -> dict[str, str]:
    """Return those of a chunk's headers that reach the client, under the names that the client reads."""
    names = {
        "Content-Type": content_type_header,
        CUSTOM_ATTRIBUTES_HEADER: CUSTOM_ATTRIBUTES_HEADER,
        ID_HEADER: "X-Amzn-RequestId",
        SESSION_HEADER: "X-Amzn-SageMaker-New-Session-Id",
        CLOSED_SESSION_HEADER: CLOSED_SESSION_HEADER,
    }
    headers = {names[name]: value for name, value in chunk.headers.items() if name in names}
    return headers | {"X-Amzn-Invoked-Production-Variant": "AllTraffic"}


def _event(headers: Mapping[str, str], payload: bytes) -> bytes:
    """Return one message of AWS's event-stream encoding. botocore can only decode it.

    A message is its total length, its headers' length, a checksum, the headers, the payload and another checksum.
    """
    header_bytes = b"".join(
        struct.pack("B", len(name)) + name.encode() + struct.pack(">BH", STRING_TYPE, len(value)) + value.encode()
        for name, value in headers.items()
    )
    total_length = len(header_bytes) + len(payload) + 16  # the lengths and the checksums have four bytes each
    prelude = _with_checksum(struct.pack(">II", total_length, len(header_bytes)))
    return _with_checksum(prelude + header_bytes + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
