"""Requests in the shapes that Codex CLI 0.177 and Vercel's AI SDK 6 send with their defaults. The words are ours."""

import json

import httpx
import pytest

from tests.support import hosts
from tests.support.chat_formats import MAY_THINK, THINK_TOKENS
from tests.support.driving import chunks_for
from tests.support.scripted import events_in, load_chat_model, steer

CODEX = {"originator": "codex_exec", "authorization": "Bearer any"}
VERCEL = {"user-agent": "ai/6.0.0 ai-sdk/provider-utils/4.0.0", "authorization": "Bearer any"}
RULES = "Work in small steps. " * 30
RUN = {"type": "function", "name": "run", "strict": False, "parameters": {"properties": {"line": {"type": "string"}}}}
SCRIPT = {
    "type": "custom",
    "name": "script",
    "format": {"type": "grammar", "syntax": "lark", "definition": "\nstart: CODE\n\nCODE: /[\\s\\S]+/\n"},
}
TIMERS = {"type": "namespace", "name": "timers", "description": "Time.", "tools": [RUN]}
CODEX_BODY = {
    "model": "any",
    "stream": True,
    "store": False,
    "tool_choice": "auto",
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
    "client_metadata": {"thread_id": "thread-1"},
}


def message(role, text):
    return {"type": "message", "id": f"msg_{role}", "role": role, "content": [{"type": "input_text", "text": text}]}


# For the models that Codex knows, its tools are in the input, and the model writes a script that calls the others.
FOR_A_KNOWN_MODEL = CODEX_BODY | {
    "input": [
        {
            "type": "additional_tools",
            "id": "at_1",
            "role": "developer",
            "tools": [{"type": "namespace", "name": "functions", "description": "", "tools": [SCRIPT, RUN]}, TIMERS],
        },
        message("developer", RULES),
        message("user", "Count."),
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
    ],
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "context": "all_turns"},
    "text": {"verbosity": "low"},
}
FOR_ANOTHER_MODEL = CODEX_BODY | {
    "input": [message("developer", RULES), message("user", "Count.")],
    "tools": [RUN, TIMERS, {"type": "web_search", "external_web_access": False}],
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    return load_chat_model(tmp_path_factory.mktemp("clients"), MAY_THINK, added=THINK_TOKENS)


def turn(service, body, headers, reply):
    """Return the finished response, its events, and the keys that it reports as ignored."""
    steer(service, reply)
    chunks = chunks_for(service, body, headers)
    events = events_in(chunks)
    return events[-1]["response"], events, chunks[0].headers.get("X-Ignored-Parameters", "").split(", ")


def thought_and_call(name, arguments):
    return f"<think>Plan.</think><tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def assert_goes_on(second, first, added_text):
    assert second["output"][-1]["content"][0]["text"] == "Three."
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"] + len(added_text)  # a token is a byte
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > 0.8 * second["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("body", "written", "expected", "hosted"),
    [
        (
            FOR_A_KNOWN_MODEL,
            thought_and_call("script", {"input": 'say("1")\n'}),
            {"type": "custom_tool_call", "namespace": "functions", "name": "script", "input": 'say("1")\n'},
            [],
        ),
        (
            FOR_ANOTHER_MODEL,
            thought_and_call("timers__run", {"line": "1"}),
            {"type": "function_call", "namespace": "timers", "name": "run", "arguments": '{"line": "1"}'},
            ["tools.web_search"],
        ),
    ],
    ids=["a known model", "another model"],
)
def test_codexs_tool_loop(service, body, written, expected, hosted):
    first, _, ignored = turn(service, body, CODEX, written)
    thought, call = first["output"]
    assert call.items() >= expected.items()
    assert [key for key in ignored if key.startswith("tools.")] == hosted
    output = [{"type": "input_text", "text": "1 2 3"}]
    result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}
    returned = [thought | {"content": None}, call, result]
    second, _, _ = turn(service, body | {"input": [*body["input"], *returned]}, CODEX, "Three.")
    assert_goes_on(second, first, "Plan.1 2 3")


def test_vercels_tool_loop(service):
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": [{"type": "input_text", "text": "?"}]},
    ]
    body = {"model": "any", "input": messages, "tools": [RUN], "tool_choice": "auto", "stream": True}
    first, events, _ = turn(service, body, VERCEL, thought_and_call("run", {"line": "1"}))
    assert "".join(event["delta"] for event in events if event["type"].endswith("summary_text.delta")) == "Plan."
    thought, call = first["output"]
    returned = [
        {"type": "item_reference", "id": thought["id"]},
        {key: call[key] for key in ("type", "call_id", "name", "arguments")},
        {"type": "function_call_output", "call_id": call["call_id"], "output": "1 2 3"},
    ]
    second, _, _ = turn(service, body | {"input": [*messages, *returned]}, VERCEL, "Three.")
    assert_goes_on(second, first, "Plan.1 2 3")


def test_only_codex_gets_an_overflow_as_a_failed_response(service):
    body = FOR_ANOTHER_MODEL | {"input": "z" * 5000}
    (event,) = events_in(chunks_for(service, body, CODEX))
    assert (event["type"], event["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert chunks_for(service, body, VERCEL)[0].status == 400
    assert chunks_for(service, body | {"input": "z", "n": 2}, CODEX)[0].status == 400


def test_a_websocket_gets_the_status_that_turns_codex_to_http(service, caplog):
    upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
    assert chunks_for(service, b"", upgrade, route="models")[0].status == 426  # as DJL passes on any GET
    with hosts.embedded_in_thread(service) as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert [client.get("/v1/responses", headers=each).status_code for each in (upgrade, {})] == [426, 405]
    assert "pip install" not in caplog.text
