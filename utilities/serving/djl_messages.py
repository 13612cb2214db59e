"""Convert DJL's `Input` to a `RawRequest`, and reply chunks to and from DJL's `Output`.

This is the only module that imports `djl_python`. It does so on first use, so the rest runs where DJL is absent.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

from utilities.errors import RequestError
from utilities.formats.overflow import is_openai_overflow
from utilities.output_formatting import JSON, error_chunk
from utilities.types import ADAPTER_HEADER, Cancel, Chunk, RawRequest, Send, wait_for_chunks

if TYPE_CHECKING:
    from djl_python import Input, Output

Submit: TypeAlias = Callable[[RawRequest, Send], Cancel]

FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
MAX_REASON_LENGTH = 1000
# In characters. DJL kills a worker that sends it more than 20 MiB at once, and a character takes up to 4 bytes.
MAX_CHUNK_LENGTH = 4 << 20


def new_output() -> Output:
    from djl_python import Output

    return Output()


def to_raw_request(inputs: Input) -> RawRequest:
    headers = {str(name).lower(): str(value) for name, value in inputs.get_properties().items()}
    if headers.get("content-type", "").lower().startswith(FORM_TYPES):  # DJL has split the body into fields
        return RawRequest(None, headers)
    if inputs.contains_key("adapter"):  # a query parameter, or a workflow's choice
        headers.setdefault(ADAPTER_HEADER, inputs.get_as_string("adapter"))
    body = bytes(inputs.get_as_bytes() or b"")
    is_a_get = not body and "host" in headers and "content-type" not in headers  # DJL does not tell us the method
    return RawRequest(body, headers, "models" if is_a_get else "invocations")


def submit_input(inputs: Input, send: Send, submit: Submit) -> Cancel:
    """Submit one DJL request without waiting for it. `send` gets the reply's chunks."""
    return submit(to_raw_request(inputs), split_long_chunks(send))


def split_long_chunks(send: Send) -> Send:
    """Wrap `send` so that a chunk that is too long for DJL goes out as several."""

    def send_split(chunk: Chunk) -> None:
        while len(chunk.data) > MAX_CHUNK_LENGTH and not chunk.error:
            send(chunk._replace(data=chunk.data[:MAX_CHUNK_LENGTH], last=False))
            chunk = Chunk(chunk.data[MAX_CHUNK_LENGTH:], chunk.last)
        send(chunk)

    return send_split


def run_blocking(inputs: Input, submit: Submit) -> Output:
    """Serve a call in DJL's plain mode: wait for the whole reply, or for the start of its stream."""
    if is_dynamic_batch(inputs):
        # All are submitted before any is awaited, so that they run together.
        return dynamic_batch_output([_submit_and_iterate(request, submit) for request in inputs.get_batches()])

    chunks = _submit_and_iterate(inputs, submit)
    first = next(chunks)
    if first.last:
        return plain_output(first)
    output = new_output()
    _add_headers(output, first.headers)
    return output.add_stream_content((chunk.data for chunk in chain([first], chunks)), output_formatter=None)


def is_dynamic_batch(inputs: Input) -> bool:
    # A client can set a batch_size property too, but then DJL puts its body under "data".
    return bool(inputs.is_batch()) and not inputs.contains_key("data")


def dynamic_batch_output(replies: Iterable[Iterable[Chunk]]) -> Output:
    """Return one result for each request of a batch. They share one status, so an error can only be a body."""
    output = new_output().add_property("Content-Type", JSON)
    for index, chunks in enumerate(replies):
        body = "".join(chunk.data for chunk in chunks)
        if len(body) > MAX_CHUNK_LENGTH:
            message = f"The reply has {len(body)} characters, and the limit in a dynamic batch is {MAX_CHUNK_LENGTH}"
            body = error_chunk(RequestError(f"{message}. Ask for less")).data
        output.add(body, key="data", batch_index=index)
    return output


def _submit_and_iterate(inputs: Input, submit: Submit) -> Iterator[Chunk]:
    return wait_for_chunks(lambda send: submit_input(inputs, send, submit))


def plain_output(chunk: Chunk) -> Output:
    """Return a reply of one chunk in plain mode's form, which allows any status with any body."""
    output = new_output()
    _add_headers(output, chunk.headers)
    if chunk.error:
        output.set_code(chunk.status).set_message(_reason_phrase(chunk.error))
    return output.add(chunk.data, key="data")


def add_frame(output: Output, chunk: Chunk, batch_index: int | None = None) -> Output:
    """Add a chunk to `output` as the binary frame that the async and rolling-batch modes use.

    When a frame has a code, DJL discards its data and writes the error's body itself.
    """
    if chunk.error and batch_index is None and is_openai_overflow(chunk.data):
        # OpenAI's client leaves a frame's error out of its exception's text, which is where agents look for this one.
        # It does show the `message` that DJL writes for a failed async call. DJL logs that, but it holds only counts.
        return output.set_code(chunk.status).set_message(_reason_phrase(chunk.error))
    frame: dict[str, Any] = {"data": chunk.data, "last": chunk.last}
    if chunk.error:
        frame |= {"code": chunk.status, "error": _reason_phrase(chunk.error)}
    _add_headers(output, chunk.headers, prefix="" if batch_index is None else f"batch_{batch_index}_")
    return output.add(output.binary_encode(frame), key="data", batch_index=batch_index)


def _add_headers(output: Output, headers: Mapping[str, str], prefix: str = "") -> None:
    for name, value in headers.items():
        output.add_property(prefix + name, value)


def _reason_phrase(error: RequestError) -> str:
    """Return the error's message with all but printable ASCII escaped.

    DJL also puts it in the HTTP status line, where a line break would turn the reply into a 500.
    """
    escaped = re.sub(r"[^ -~]", lambda match: ascii(match[0])[1:-1], str(error))
    return escaped[:MAX_REASON_LENGTH]


def output_to_chunks(output: Output | None) -> Iterator[Chunk]:
    """Convert the plain-mode `Output` that a user's own `inference` returned into chunks, for any mode."""
    if output is None:
        yield Chunk("\n")
        return

    headers = dict(output.properties)
    if output.stream_content is None:
        body = "" if output.content.is_empty() else _to_text(output.content.value_at(0))
        error = None
        if output.code >= 300:
            error = RequestError(_error_message(body) or output.message, output.code)
        yield Chunk(body or "\n", headers=headers, error=error)
        return

    formatter = output.stream_output_formatter
    for item in output.stream_content:
        yield Chunk(_to_text(formatter(item) if formatter else item), last=False, headers=headers)
        headers = {}  # only the first chunk has them
    yield Chunk("", headers=headers)


def _to_text(data: Any) -> str:
    """Serialise an item of an `Output`, which may be bytes, a string or any JSON value."""
    if isinstance(data, bytes | bytearray):
        return data.decode()
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _error_message(body: str) -> str:
    """Return the `error` field of an error's body, or the whole body if it has none."""
    try:
        return str(json.loads(body)["error"])
    except (ValueError, TypeError, KeyError):
        return body.strip()
