import json
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice

import pytest
from typer.testing import CliRunner

from handlers.bench.serving import Latency, distinct_prompts
from handlers.bench.worker import ContenderProcess
from handlers.bench.workloads import NO_SHORTCUTS, Timing, workloads
from handlers.cli import app
from handlers.cli.common import configure_logging
from tests.support import driving, hosts
from tests.support.checkpoints import write_mpt
from tests.support.tools import ROOT
from utilities.errors import LoadError


def bench(*arguments):
    command = [*hosts.DJL_LLM, "bench", *map(str, arguments), "--rounds", "1"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)


def test_json_has_rates_ratios_and_memory(tiny_mpt):
    report = json.loads(bench(tiny_mpt, "--json").stdout)
    assert list(report["workloads"]) == ["single", "concurrent", "prefill"]
    for result in report["workloads"].values():
        rates = result["tokens_per_second"]
        assert result["ratio"] == pytest.approx(rates["djl-llm"] / rates["transformers"])
    engine, peer = report["contenders"]["djl-llm"], report["contenders"]["transformers"]
    weights = peer["weight_bytes"] / 4  # it has fp32, and we have bf16 in 12 bits or in 16
    assert engine["weight_bytes"] == weights * driving.load(tiny_mpt).backend.float_weight_bytes
    assert engine["imports_bytes"] < engine["loading_peak_bytes"] <= engine["peak_bytes"]


def test_it_says_what_it_cannot_measure(tmp_path):
    result = bench(write_mpt(tmp_path, max_seq_len=200, attn_config={"attn_type": "multiquery_attention"}))
    assert "single" in result.stdout
    assert "without a peer" in result.stderr
    assert "Skipping prefill" in result.stderr


def test_rates_count_the_right_tokens():
    single, concurrent, prefill = workloads(vocab_size=100)
    timing = Timing(first_token=2, end=10)
    assert (single.rate(timing), prefill.rate(timing)) == (127 / 8, 512 / 2)
    assert concurrent.rate(timing) == sum(job.new_tokens for job in concurrent.jobs) / 10
    assert (len(concurrent.jobs), concurrent.in_flight) == (32, 16)


def test_a_model_is_measured_without_shortcuts_unless_they_are_asked_for(tiny_mpt, monkeypatch):
    def refuse(properties, *_):
        raise LoadError({key: properties[key] for key in NO_SHORTCUTS})

    monkeypatch.setattr("handlers.cli.bench.compare", refuse)
    result = invoke(tiny_mpt, "-o", "speculative_tokens=3")
    assert result.exception.args == ({"enable_prefix_caching": "false", "speculative_tokens": "3"},)


def invoke(*arguments, **variables):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], env=variables)


def load(url, *arguments, **variables):
    small = ["--concurrency", "2", "--requests", 4, "--prompt-tokens", 8, "--new-tokens", 6]
    return invoke("--url", url, *small, *arguments, **variables)


@pytest.fixture(scope="module")
def url(tiny_mpt):
    with hosts.start("thread", tiny_mpt) as server:
        yield server.url


@pytest.fixture
def scripted():
    """A server that answers with its `replies` in turn, and then with the last one again."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.received.append((self.path, self.headers["Authorization"], body))
            status, text = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


TOKEN, LAST_TOKEN = '{"token": {"text": "a"}}\n', '{"token": {"text": "b"}, "generated_text": "ab"}\n'


@pytest.mark.parametrize(
    "path", ["", "/v1/", "/v1/completions", "/v1/chat/completions", "/invocations", "/generate_stream"]
)
def test_every_streaming_route_is_measured(url, path):
    levels = json.loads(load(url + path, "--concurrency", "1,3", "--json").stdout)["levels"]
    assert [(level["concurrency"], level["failed"], level["output_tokens"]) for level in levels] == [
        (1, 0, 24),
        (3, 0, 24),
    ]
    for level in levels:
        assert level["output_tokens_per_second"] > 0
        for latency in (level["time_to_first_token_ms"], level["inter_token_latency_ms"]):
            assert 0 < latency["median"] <= latency["p99"]


def test_the_table_copes_with_replies_of_one_token(url):
    assert "0 of 4" in load(url, "--new-tokens", 1).stdout


def test_an_endpoint_that_cannot_be_measured_gets_one_line(url):
    reasons = {
        (f"127.0.0.1:{hosts.free_port()}",): "Connection refused",
        (f"{url}/nowhere",): "HTTP 404",
        (f"{url}/generate",): "not a stream",
        (url, "--prompt-tokens", 10_000): "/v1/completions: HTTP 400",
        ("ftp://127.0.0.1",): "should look like",
        ("http://127.0.0.1:port",): "should look like",
    }
    for arguments, reason in reasons.items():
        error = load(*arguments).exception
        assert isinstance(error, LoadError)
        assert reason in str(error)
        assert "\n" not in str(error)


def test_failed_requests_are_counted_and_left_out(scripted):
    whole = (200, TOKEN + LAST_TOKEN)
    scripted.replies = [whole, (429, "busy"), (200, TOKEN), (200, TOKEN + '{"error": "broken"}\n'), whole]
    (level,) = json.loads(load(f"{scripted.url}/invocations", "--json").stdout)["levels"]
    assert (level["failed"], len(level["errors"]), level["output_tokens"]) == (3, 3, 2)
    scripted.replies = [whole, (503, "gone")]
    assert load(f"{scripted.url}/invocations").exit_code == 1


def test_it_finds_the_route_and_the_body_that_a_server_takes(scripted):
    scripted.replies = [(404, ""), (422, "unknown field"), (200, LAST_TOKEN)]
    assert load(scripted.url, "name", LLM_HANDLERS_API_KEY="key,another").exit_code == 0
    (_, _, first), *_, (path, authorization, last) = scripted.received
    assert (first["model"], first["ignore_eos"]) == ("name", True)
    assert (path, authorization, last["parameters"]) == ("/invocations", "Bearer key", {"max_new_tokens": 6})


@pytest.mark.parametrize(
    "arguments",
    ["", "model --requests 3", "--url= --rounds 2", "--url= --concurrency 1,x", "--url= --requests 2"],
)
def test_arguments_that_do_not_go_together_are_refused(arguments):
    assert invoke(*arguments.split()).exit_code == 2


def test_prompts_differ_from_their_first_word():
    assert len({prompt.split()[0] for prompt in islice(distinct_prompts(8), 500)}) == 500


def test_latencies_are_a_median_and_a_nearest_rank():
    assert Latency.of(range(200, 0, -1)) == Latency(median=100_500, p99=198_000)


def test_its_processes_ignore_a_module_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "socket.py").write_text("raise SystemExit('the wrong socket was imported')")
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)
    with closing(ContenderProcess(configure_logging)) as process:
        assert process.peak_bytes() > 0
