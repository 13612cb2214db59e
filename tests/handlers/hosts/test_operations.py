"""What an operator relies on: the key, the addresses, the log, the metrics and the drain."""

import json
import re
import signal
import socket
from contextlib import closing
from http.client import HTTPConnection

import httpx
import openai
import pytest

from handlers.hosts.addresses import Address, bind_management, warn_if_exposed
from tests.support import hosts
from tests.support.tools import SUPPORT
from utilities.errors import LoadError
from utilities.system.api_key import KEY_VARIABLE

KEY, OTHER_KEY, SECRET = "k3y-0f-the-test", "an0ther k3y", "my-diagnosis"
PROMPT = f"{SECRET} " * 8
FIVE_TOKENS = {"prompt": PROMPT, "max_tokens": 5, "ignore_eos": True}
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module", params=["embedded", "engine", "serving"])
def server(request, tiny_mpt):
    options = {"metrics_interval": 0.2, "formatters": SUPPORT / "formatted_model.py"}
    with hosts.start(request.param, tiny_mpt, variables={KEY_VARIABLE: f"{KEY}, {OTHER_KEY}"}, **options) as started:
        yield started


def test_the_metrics_add_up(server):
    replies = [server.post(FIVE_TOKENS, headers=AUTHORIZED).json() for _ in range(2)]
    server.post({"inputs": ""}, headers=AUTHORIZED)
    prompt, cached = replies[1]["usage"]["prompt_tokens"], replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    expected = [
        ("djl_llm_requests_total", "Requests", 3),
        ("djl_llm_errors_total 400", "Errors 400", 1),
        ("djl_llm_prompt_tokens_total", "PromptTokens", 2 * prompt),
        ("djl_llm_cached_tokens_total", "CachedTokens", cached),
        ("djl_llm_generated_tokens_total", "GeneratedTokens", 10),
        ("djl_llm_kv_pages_kept", "KvPagesKept", (prompt + 4) // 32),
        ("djl_llm_kv_pages_used", "KvPagesUsed", 0),
        ("djl_llm_queued_sequences", "QueuedSequences", 0),
        ("djl_llm_running_sequences", "RunningSequences", 0),
    ]
    wanted = {names[server.host != "embedded"]: value for *names, value in expected}
    hosts.wait_until(lambda: wanted.items() <= hosts.metrics(server, AUTHORIZED).items(), seconds=10)
    metrics = hosts.metrics(server, AUTHORIZED)
    assert cached
    if server.host == "embedded":
        assert metrics["djl_llm_time_to_first_token_seconds_count"] == 2
        assert metrics["djl_llm_inter_token_latency_seconds_count"] == 8
    else:
        assert min(metrics["TimeToFirstToken"], metrics["InterTokenLatency"]) > 0


def test_only_the_key_gets_an_answer(server):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": KEY}):
        assert server.post(FIVE_TOKENS, headers=headers).status_code == 401
    assert server.client.get("/ping").status_code == 200
    assert KEY not in server.log
    if server.host == "embedded":
        assert {server.client.get(path).status_code for path in ("/metrics", "/info", "/v1/models")} == {401}
        assert openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).models.list().data


def test_each_key_has_a_prefix_cache_of_its_own(server):
    body = FIVE_TOKENS | {"prompt": f"Keys. {PROMPT}"}
    senders = [AUTHORIZED, {"x-api-key": OTHER_KEY}, {"Authorization": f"Bearer {OTHER_KEY}"}]
    usages = [server.post(body, headers=headers).json()["usage"] for headers in senders]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, False, True]


def test_each_request_has_one_line_with_its_id_and_no_prompt(server):
    bodies = {
        "fine": FIVE_TOKENS,
        "wrong": {"inputs": "a", "parameters": {"top_p": SECRET}},
        "raises": {"inputs": "a", "raise": f"{SECRET} [METRICS]"},
    }
    replies = {name: server.post(body, headers={**AUTHORIZED, "X-Request-Id": name}) for name, body in bodies.items()}
    assert (replies["fine"].headers["x-request-id"], replies["fine"].json()["id"]) == ("fine", "cmpl-fine")
    made_up = server.post(FIVE_TOKENS, headers={**AUTHORIZED, "X-Request-Id": "a status=500"}).json()["id"][5:]
    hosts.wait_until(lambda: f"id={made_up} " in server.log, seconds=10)
    lines = re.findall(rf"request id=(fine|wrong|raises|{made_up}) status=(\d+) .*generated_tokens=(\d+)", server.log)
    assert lines == [("fine", "200", "5"), ("wrong", "400", "0"), ("raises", "424", "0"), (made_up, "200", "5")]
    assert SECRET not in server.log


def test_no_request_names_a_file_or_an_option(server, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    for parameters in [
        {"adapters": str(tmp_path)},
        {"grammar": {"type": "json", "value": {"$ref": (tmp_path / "schema.json").as_uri()}}},
    ]:
        assert server.post({"inputs": "a", "parameters": parameters}, headers=AUTHORIZED).status_code == 400
    template = {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"chat_template": "x"}}
    assert server.post(template, headers=AUTHORIZED).status_code == 400
    response = server.post({"inputs": "a", "parameters": {"log_prompts": True}}, headers=AUTHORIZED)
    assert response.headers["x-ignored-parameters"] == "log_prompts"


def test_prompts_are_logged_when_asked_for_and_cannot_pass_for_metrics(tiny_mpt):
    with hosts.start("engine", tiny_mpt, log_prompts="true") as server:
        for prompt in ("[METRICS]\x1b[2J\n", SECRET):
            server.generate(prompt)
        hosts.wait_until(lambda: SECRET in server.log, seconds=10)
        assert r'["[metrics]\u001b[2J\n"]' in server.log


@pytest.mark.parametrize(
    ("host", "has_key", "warns"),
    [("127.0.0.1", False, False), ("::1", True, False), ("0.0.0.0", False, True), ("::", True, False)],
)
def test_an_address_beyond_loopback_wants_a_key_and_none_gets_the_management_api(caplog, host, has_key, warns):
    address = Address(host, 1)  # never bound
    warn_if_exposed(address, has_key)
    assert (KEY_VARIABLE in caplog.text) == warns
    with bind_management(address, None) as listener:
        management = Address.of(listener)
    assert (management.port == address.port, management.is_loopback) == (False, True)


def test_the_management_api_cannot_be_put_on_the_inference_port():
    port = hosts.free_port()
    with pytest.raises(LoadError, match="should differ from --port"):
        bind_management(Address("127.0.0.1", port), port)


def test_the_flags_set_the_address_and_the_key_and_a_stalled_body_has_a_deadline(tiny_mpt):
    port = hosts.free_port()
    command = [*hosts.DJL_LLM, "serve", tiny_mpt, "--server=embedded", f"--port={port}", "--host=localhost"]
    keys = [f"--api-key={KEY}", f"--api-key={OTHER_KEY}"]
    with hosts.running([*command, *keys, "-orequest_timeout=0.5"], port) as server:
        assert server.post(FIVE_TOKENS).status_code == 401
        assert server.client.get("/info", headers={"x-api-key": OTHER_KEY}).status_code == 200
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("POST", "/invocations", b"{", {**AUTHORIZED, "Content-Length": "2"})
            assert connection.getresponse().status == 408


def test_sigterm_closes_the_port_and_lets_open_replies_finish(smollm):
    with hosts.start("embedded", smollm) as server:
        with server.open_stream("Once", max_new_tokens=100, ignore_eos_token=True, temperature=1) as stream:
            server.process.send_signal(signal.SIGTERM)
            hosts.wait_until(lambda: is_closed(server), seconds=10)
            assert "generated_text" in json.loads(stream.read().splitlines()[-1])
        assert server.process.wait(10) == 0


def is_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) != 0
