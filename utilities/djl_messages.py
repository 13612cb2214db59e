"""DJL's `Input` and `Output`, to and from calls and chunks.

This is the only module that imports `djl_python`, and it waits until it must, so the rest runs where DJL is absent.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from utilities.errors import RequestError
from utilities.output_formatting import JSON, error_chunk
from utilities.types import ADAPTER_HEADER, Cancel, Chunk, RawRequest, Send, wait_for_chunks

if TYPE_CHECKING:
    from djl_python import Input, Output

Submit: TypeAlias = Callable[[RawRequest, Send], Cancel]

FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
MAX_REASON_LENGTH = 1000
# DJL kills a worker that sends it more than 20 MiB in one piece, and a character takes up to 4 bytes.
MAX_PIECE_LENGTH = 4 << 20


def new_output() -> Output:
    from djl_python import Output

    return Output()


def start(inputs: Input, send: Send, submit: Submit) -> Cancel:
    """Submit one DJL request."""
    headers = {str(name).lower(): str(value) for name, value in inputs.get_properties().items()}
    if headers.get("content-type", "").lower().startswith(FORM_TYPES):
        return submit(RawRequest(None, headers), send)
    if inputs.contains_key("adapter"):  # a query parameter, or a workflow's choice
        headers.setdefault(ADAPTER_HEADER, inputs.get_as_string("adapter"))
    return submit(RawRequest(bytes(inputs.get_as_bytes() or b""), headers), in_pieces(send))


def in_pieces(send: Send) -> Send:
    def send_in_pieces(chunk: Chunk) -> None:
        while len(chunk.data) > MAX_PIECE_LENGTH and not chunk.error:
            send(Chunk(chunk.data[:MAX_PIECE_LENGTH], last=False, headers=chunk.headers))
            chunk = Chunk(chunk.data[MAX_PIECE_LENGTH:], chunk.last)
        send(chunk)

    return send_in_pieces


def run_blocking(inputs: Input, submit: Submit) -> Output:
    """Plain mode: wait for the reply, or for the start of its stream."""
    # A client can set a batch_size property, but DJL puts its body under "data".
    if inputs.is_batch() and not inputs.contains_key("data"):
        # Everyone is submitted before anyone is awaited. The batch shares one status, so errors are only bodies.
        replies = [_chunks(item, submit) for item in inputs.get_batches()]
        output = new_output().add_property("Content-Type", JSON)
        for index, chunks in enumerate(replies):
            output.add(_whole(chunks), key="data", batch_index=index)
        return output

    chunks = _chunks(inputs, submit)
    first = next(chunks)
    if first.last:
        return whole_output(first)
    output = _with_headers(new_output(), first.headers)
    return output.add_stream_content(
        (chunk.data for part in ([first], chunks) for chunk in part), output_formatter=None
    )


def whole_output(chunk: Chunk) -> Output:
    output = _with_headers(new_output(), chunk.headers)
    if chunk.error:
        output.set_code(chunk.status).set_message(_reason_phrase(chunk.error))
    return output.add(chunk.data, key="data")


def add_frame(output: Output, chunk: Chunk, batch_index: int | None = None) -> Output:
    """Async and rolling modes. Given a code, DJL writes the error's body itself."""
    frame: dict[str, Any] = {"data": chunk.data, "last": chunk.last}
    if chunk.error:
        frame |= {"code": chunk.status, "error": _reason_phrase(chunk.error)}
    _with_headers(output, chunk.headers, prefix="" if batch_index is None else f"batch_{batch_index}_")
    return output.add(output.binary_encode(frame), key="data", batch_index=batch_index)


def chunks_of(output: Output | None) -> Iterator[Chunk]:
    """Take apart what someone else's `inference` returned in plain mode's form."""
    if output is None:
        yield Chunk("\n")
        return
    headers = dict(output.properties)
    if output.stream_content is None:
        body = "" if output.content.is_empty() else _text(output.content.value_at(0))
        error = RequestError(_error_in(body) or output.message, output.code) if output.code >= 300 else None
        yield Chunk(body or "\n", headers=headers, error=error)
        return
    formatter = output.stream_output_formatter or (lambda item: item)
    for item in output.stream_content:
        yield Chunk(_text(formatter(item)), last=False, headers=headers)
        headers = {}
    yield Chunk("", headers=headers)


def _chunks(inputs: Input, submit: Submit) -> Iterator[Chunk]:
    return wait_for_chunks(lambda send: start(inputs, send, submit))


def _whole(chunks: Iterator[Chunk]) -> str:
    data = "".join(chunk.data for chunk in chunks)
    if len(data) <= MAX_PIECE_LENGTH:
        return data
    message = (
        f"The reply has {len(data)} characters, and the limit in a dynamic batch is {MAX_PIECE_LENGTH}. Ask for less"
    )
    return error_chunk(RequestError(message)).data


def _with_headers(output: Output, headers: Mapping[str, str], prefix: str = "") -> Output:
    for name, value in headers.items():
        output.add_property(prefix + name, value)
    return output


def _reason_phrase(error: RequestError) -> str:
    """DJL also puts the message in the HTTP status line, where a line break would turn the reply into a 500."""
    return re.sub(r"[^ -~]", lambda match: ascii(match[0])[1:-1], str(error))[:MAX_REASON_LENGTH]


def _text(data: Any) -> str:
    if isinstance(data, bytes | bytearray):
        return data.decode()
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _error_in(body: str) -> str:
    try:
        return str(json.loads(body)["error"])
    except (ValueError, TypeError, KeyError):
        return body.strip()
