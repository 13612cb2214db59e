"""Put a question to this checkout, as a user would. The recorder and the tests both do it through these."""

import json
import os
import re
import runpy
import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import httpx

from handlers import LLM
from handlers.hosts import sagemaker
from tests.compatibility.recordings import INPUTS, with_paths
from tests.support import driving, hosts
from tests.support.tools import djl_engine, djl_llm

ON_THE_CPU = {"OPTION_DEVICE_ID": "-1"}
OPTIONS = {"adapters": json.dumps({"blue": str(INPUTS / "adapter")}), "kv_cache_tokens": 4096, "device_id": -1}
HEADERS = ("content-type", "x-ignored-parameters", "x-request-id")
ID = re.compile(r"(chatcmpl-|cmpl-|rerank-|call_|fc_|msg_|resp_|rs_|toolu_)[\w-]+")
VARYING_NUMBERS = ("created", "created_at", "cached_tokens")  # the last depends on what was asked before


def start_server():
    return hosts.start("embedded", INPUTS / "checkpoint", **OPTIONS)


def ask_server(server, route="POST /invocations", body=None, headers=None, blames=None):
    """Send a request, and return the status, the headers and the body. `blames` is a word that its error must have."""
    content = body if isinstance(body, str | None) else json.dumps(body)
    headers = {"Content-Type": "application/json", **(headers or {})}
    response = server.client.request(*route.split(), content=content, headers=headers)
    kept = {name: response.headers.get(name) for name in HEADERS}  # None shows that nothing was ignored
    if "x-truncated-inputs" in response.headers:
        kept["x-truncated-inputs"] = response.headers["x-truncated-inputs"]
    if kept["x-request-id"] and "X-Request-Id" not in headers:
        kept["x-request-id"] = "<id>"
    return {"status": response.status_code, "headers": kept, "body": steady(_body_of(response), blames)}


def ask_configured(options, **request):
    """Send a request to a server with these options. It runs in this process, where it starts in no time."""
    service = _service(json.dumps(with_paths(options)))
    with hosts.embedded_in_thread(service) as url, httpx.Client(base_url=url, trust_env=False) as client:
        return ask_server(SimpleNamespace(client=client), **request)


@cache
def _service(options):
    return driving.load(INPUTS / "checkpoint", **json.loads(options))


def _body_of(response):
    kind = response.headers["content-type"]
    if kind.startswith("text/event-stream"):
        return [_read_event(event) for event in response.text.removesuffix("\n\n").split("\n\n")]
    if kind.startswith("application/jsonlines"):
        return [json.loads(line) for line in response.text.splitlines()]
    return response.json()


def _read_event(event):
    name, _, data = map(str.strip, event.partition("data:"))
    if data == "[DONE]":
        return data
    return {name: json.loads(data)} if name else json.loads(data)


@cache
def _llm():
    return LLM(INPUTS / "checkpoint", **OPTIONS)


def ask_llm(method, argument, parameters=None, blames=None):
    """Call a method of `LLM`, and return its texts with their attributes, or the error."""
    try:
        result = getattr(_llm(), method)(argument, **(parameters or {}))
    except ValueError as error:
        return steady({"error": str(error)}, blames)
    return list(result) if method == "stream" else steady(_with_attributes(result))


def _with_attributes(result):
    if isinstance(result, list):
        return [_with_attributes(each) for each in result]
    names = ("finish_reason", "logprobs", "tool_calls", "reasoning_content")
    return {"text": str(result)} | {name: getattr(result, name) for name in names}


def ask_toolkit(body, options=None, content_type="application/json", folder=INPUTS / "checkpoint"):
    """Call the hooks as SageMaker's toolkit does. A load takes no time here, so each question has its own options."""
    variables = {f"OPTION_{name.upper()}": value for name, value in with_paths(options or {}).items()}
    with mock.patch.dict(os.environ, ON_THE_CPU | variables):
        model = sagemaker.model_fn(str(folder))
    data = sagemaker.input_fn(body if isinstance(body, str) else json.dumps(body), content_type)
    return steady(json.loads(sagemaker.output_fn(sagemaker.predict_fn(data, model), "application/json")))


def ask_script(script, body, blames=None):
    """Call one of the scripts in `inputs` as DJL does, and return its status and its reply."""
    service = runpy.run_path(str(INPUTS / "script.py"))[script]()
    service.initialize({"model_id": str(INPUTS / "checkpoint"), "device_id": "-1"})
    with mock.patch.object(sys, "path", [*sys.path, str(djl_engine() / "python")]):
        from djl_python import Input
    inputs = Input()
    inputs.content.add("data", json.dumps(body).encode())
    output = service.inference(inputs)
    return {"status": output.code, "body": steady(json.loads(output.content.value_at(0)), blames)}


def ask_generate(arguments, model=INPUTS / "checkpoint", blames=None):
    """Run `djl-llm generate --json`, and return its exit status and its lines."""
    with mock.patch.dict(os.environ, ON_THE_CPU):
        result = djl_llm("generate", model, *with_paths(arguments), "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    return {"exit_status": result.exit_code, "lines": steady(lines, blames)}


def run(*arguments):
    """Run a `djl-llm` command that must succeed, and return what it printed."""
    result = djl_llm(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def steady(value, blames=None, key=None):
    """Replace what may differ between two right answers: ids, times, and an error's words around `blames`."""
    if isinstance(value, dict):
        return {name: steady(each, blames, name) for name, each in value.items()}
    if isinstance(value, list):
        return [steady(each, blames) for each in value]
    if isinstance(value, float):
        return round(value, 4)
    if key in VARYING_NUMBERS and isinstance(value, int):
        return "<integer>"
    if key == "created_at" and isinstance(value, str):
        return "<date>"
    if key in ("id", "call_id", "item_id") and isinstance(value, str):
        return ID.sub(r"\1<id>", value)
    if key == "param" and blames and (value is None or blames in value):
        return f"<null or {blames!r}>"
    if key in ("error", "message") and isinstance(value, str) and blames is not None and blames in value:
        return f"<a message with {blames!r}>" if blames else "<a message>"
    return value
