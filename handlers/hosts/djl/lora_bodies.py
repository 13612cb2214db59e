"""Serve vLLM's adapter routes under DJL, which passes on any path below /invocations but does not say which.

So the body decides: one with a path loads an adapter, and one with only a name unloads it. To DJL these are ordinary
requests, so unlike its own calls they get their true status in async mode, and are safe in a busy rolling batch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from handlers.hosts.djl.submission import SubmitInput
from handlers.hosts.management import vllm_adapter_calls as vllm
from handlers.hosts.management.adapter_manager import AdapterManager
from utilities.errors import as_request_error
from utilities.serving.djl_messages import to_raw_request
from utilities.types import Cancel, Send

if TYPE_CHECKING:
    from djl_python import Input


def adapter_call_in(inputs: Input) -> dict[str, Any] | None:
    """Return one request's body if it is such a call."""
    return vllm.recognise(inputs.get_as_bytes("data") or b"") if inputs.contains_key("data") else None


def submit_or_manage(manager: AdapterManager, submit: SubmitInput, inputs: Input, send: Send) -> Cancel:
    """Answer such a call, once it is done, or else pass the request to `submit`."""
    body = adapter_call_in(inputs)
    if body is None:
        return submit(inputs, send)
    try:
        manager.check_caller(to_raw_request(inputs).headers, on_inference_port=True)
        call = vllm.load_adapter if body.keys() & vllm.KEYS_OF_A_LOAD else vllm.unload_adapter
        reply = call(manager, body)
    except Exception as error:
        reply = vllm.render_error(as_request_error(error))
    send(reply)
    return lambda: None
