"""The port that serves only /metrics, and a DJL worker's spans."""

import socket
from contextlib import closing

import httpx
import pytest

from handlers.hosts.addresses import Address
from handlers.hosts.management.metrics_port import bind_metrics_port, serve_metrics
from tests.support import hosts
from tests.support.collector import PARENT_ID, collecting, traceparent
from tests.support.tools import variation
from utilities.errors import LoadError
from utilities.settings import Settings
from utilities.system.api_key import KEY_VARIABLE


def scrape(port, path="/metrics", **headers):
    return httpx.get(f"http://127.0.0.1:{port}{path}", headers=headers, trust_env=False)


@pytest.mark.parametrize(
    ("host", "mode"),
    [
        ("engine", "async"),
        ("serving", "async"),
        variation("engine", "rolling"),
        variation("engine", "plain"),
        variation("embedded", "async"),
    ],
)
def test_a_server_can_be_scraped_and_sends_spans(tiny_mpt, host, mode):
    port = hosts.free_port()
    with (
        collecting() as collector,
        hosts.start(host, tiny_mpt, mode, variables=collector.variables, metrics_port=port) as server,
    ):
        body = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
        name = server.post(body, headers={"Traceparent": traceparent(1)}).json()["model"]
        server.post(body, headers={"X-Amzn-SageMaker-Custom-Attributes": f"traceparent={traceparent(2)}"})
        text = scrape(port).text
        assert f'djl_llm_generated_tokens_total{{model_name="{name}"}} 6.0' in text
        assert hosts.read_scrape(text)["djl_llm_request_queue_time_seconds_bucket +Inf"] == 2
        assert [collector.wait_for(number)[0].parent_span_id.hex() for number in (1, 2)] == [PARENT_ID] * 2


def test_it_has_one_route_on_loopback_which_needs_the_key(mpt_service, monkeypatch):
    assert serve_metrics(mpt_service.registry, Settings()) is None
    with serve_metrics(mpt_service.registry, Settings(metrics_port=0)) as server:
        host, port = Address.of(server.socket)
        monkeypatch.setenv(KEY_VARIABLE, "k3y")
        replies = [
            scrape(port),
            scrape(port, "/"),
            scrape(port, "/metrics?name[]=djl_llm_kv_pages", **{"x-api-key": "k3y"}),
        ]
        server.shutdown()
    assert (host, [reply.status_code for reply in replies]) == ("127.0.0.1", [401, 404, 200])
    assert list(hosts.read_scrape(replies[2].text)) == ["djl_llm_kv_pages"]


def test_a_port_in_use_is_refused_unless_workers_share_the_option(caplog):
    port = hosts.free_port()
    with closing(socket.create_server(("127.0.0.1", port))):
        with pytest.raises(LoadError, match=rf"Port {port} .* option\.metrics_port"):
            bind_metrics_port(Settings(metrics_port=port))
        with bind_metrics_port(Settings(metrics_port=port), ports=8) as second:
            assert port < Address.of(second.socket).port < port + 8
    assert f"Port {port} is in use" in caplog.text
