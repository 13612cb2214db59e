"""What the metrics say of each model, and what the dashboard asks of them."""

import json
import re
import threading
import time
from contextlib import closing, contextmanager
from queue import SimpleQueue
from unittest.mock import Mock

import promql_parser as promql
import pytest

from handlers.hosts.djl.metrics import MetricConverter
from tests.support import driving
from tests.support.checkpoints import write_encoder
from tests.support.runners import ObservedRunner
from tests.support.tools import ROOT
from utilities.errors import RequestError
from utilities.types import RawRequest

EMBEDDER = "my:e5|small"  # DJL's lines cannot hold these marks
GENERATE, EMBED = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}, {"model": EMBEDDER, "input": ["a", "b"]}
HOLD_SECONDS = 0.05
DASHBOARD = json.loads((ROOT / "docs/grafana-dashboard.json").read_text())
TARGETS = {f"{panel['title']} {each['refId']}": each for panel in DASHBOARD["panels"] for each in panel["targets"]}


@pytest.fixture(scope="module")
def service(tiny_mpt, tmp_path_factory):
    embedder = write_encoder(tmp_path_factory.mktemp("embedder"))
    models = json.dumps({EMBEDDER: {"model_id": str(embedder), "task": "embed"}})
    with closing(driving.load(tiny_mpt, served_model_name="main", models=models)) as loaded:
        yield loaded


def read(service, name, model="main"):
    return service.registry.get_sample_value(f"djl_llm_{name}", {"model_name": model})


def latencies(service, model="main"):
    """The count and the sum of the queue's times, and then of the whole requests'."""
    names = ("request_queue_time_seconds", "e2e_request_latency_seconds")
    return [read(service, f"{name}_{part}", model) for name in names for part in ("count", "sum")]


def increases(service, model, before):
    return [now - then for now, then in zip(latencies(service, model), before, strict=True)]


def submit(service, body):
    replies = SimpleQueue()
    return replies, service.submit(RawRequest(json.dumps(body).encode()), replies.put)


@contextmanager
def held_in_a_step(service):
    """Keep the main model in the first step of a request, until the block ends and that is answered."""
    engine, entered, released = service.services[0].engine, threading.Event(), threading.Event()
    runner = engine.runner
    engine.runner = ObservedRunner(runner, lambda _: (entered.set(), released.wait(60)))
    replies, _ = submit(service, GENERATE)
    assert entered.wait(60)
    try:
        yield
    finally:
        released.set()
        replies.get(timeout=60)
        engine.runner = runner


def test_the_wait_for_another_models_step_is_queue_time_and_a_slow_step_is_not(service):
    before = {model: latencies(service, model) for model in ("main", EMBEDDER)}
    with held_in_a_step(service):
        replies, _ = submit(service, EMBED)
        time.sleep(HOLD_SECONDS)
    assert replies.get(timeout=60).status == 200
    waits, waited, requests, took = increases(service, "main", before["main"])
    assert (waits, requests) == (1, 1)
    assert 0 < waited < took - HOLD_SECONDS
    waits, waited, requests, took = increases(service, EMBEDDER, before[EMBEDDER])
    assert (waits, requests) == (1, 1)
    assert HOLD_SECONDS < waited < took


def test_a_request_that_gives_up_in_the_queue_has_waited_until_then(service):
    with held_in_a_step(service):
        before = latencies(service)
        _, cancel = submit(service, GENERATE | {"n": 2})
        time.sleep(HOLD_SECONDS)
        cancel()
        waits, waited, requests, _ = increases(service, "main", before)
    assert (waits, requests, waited > HOLD_SECONDS) == (1, 1, True)


def test_a_request_that_never_reaches_the_model_has_no_latency(service, monkeypatch):
    before, requests = latencies(service), read(service, "requests_total")
    driving.chunks_for(service, {"inputs": ""})
    driving.chunks_for(service, b"", route="models")
    # Others may fill the queue while a request is being prepared.
    monkeypatch.setattr(service.services[0].engine_thread, "submit", Mock(side_effect=RequestError("full", 429)))
    assert driving.chunks_for(service, GENERATE)[0].status == 429
    assert (latencies(service), read(service, "requests_total")) == (before, requests + 3)


def test_djls_lines_keep_the_main_models_name_and_tell_the_others_apart(service):
    converter = MetricConverter(service.registry)
    converter.collect()
    for body in (GENERATE, EMBED, EMBED, EMBED | {"input": 1}):
        driving.chunks_for(service, body)
    lines = converter.collect()
    assert {
        "Requests.Count:1|#Model:model|c",
        "Requests.Count:3|#Model:my_e5_small|c",
        "Errors.Count:1|#Model:my_e5_small,Status:400|c",
        "RunningSequences.Count:0|#Model:my_e5_small|g",
    } <= set(lines)
    assert set(re.findall(r"(\w+)\.Milliseconds:[\d.]+\|#Model:(\w+)\|g", "\n".join(lines))) == {
        ("TimeToFirstToken", "model"),
        ("InterTokenLatency", "model"),
        *(
            (name, model)
            for name in ("Preparation", "RequestQueueTime", "E2ERequestLatency")
            for model in ("model", "my_e5_small")
        ),
    }


@pytest.fixture(scope="module")
def published(service):
    """The type and the labels of each series, as Prometheus stores it."""
    driving.chunks_for(service, {})  # errors have no series until there is one
    return {
        sample.name: (metric.type, {*sample.labels, "instance", "job"})
        for metric in service.registry.collect()
        for sample in metric.samples
    }


def check(node, published):
    """Check a parsed query against the published series. Return the type of what it gives, and the labels."""
    match node:
        case promql.VectorSelector():
            assert node.name in published, f"{node.name} is not published"
            kind, labels = published[node.name]
            assert {matcher.name for matcher in node.matchers.matchers} <= labels, "no such label"
            return kind, labels
        case promql.Call() if node.func.name == "rate":
            kind, labels = check(node.args[0].vector_selector, published)
            assert kind in ("counter", "histogram"), "a gauge has no rate"
            return f"rate of a {kind}", labels
        case promql.Call() if node.func.name == "histogram_quantile":
            kind, labels = check(node.args[1], published)
            assert (kind, "le" in labels) == ("rate of a histogram", True), "a quantile needs buckets"
            return "gauge", labels - {"le"}
        case promql.AggregateExpr() if node.modifier.type == promql.AggModifierType.By:
            kind, labels = check(node.expr, published)
            assert kind not in ("counter", "histogram"), "a running total needs a rate"
            assert set(node.modifier.labels) <= labels, "no such label"
            return kind, set(node.modifier.labels)
        case promql.BinaryExpr():
            left, right = check(node.lhs, published), check(node.rhs, published)
            assert left == right, "the sides differ"
            return left
    raise NotImplementedError(node)


@pytest.mark.parametrize("name", TARGETS)
def test_a_query_of_the_dashboard_fits_what_is_published(published, name):
    query = TARGETS[name]["expr"].replace("$__rate_interval", "1m")
    _, labels = check(promql.parse(query), published)
    assert labels == set(re.findall(r"{{(\w+)}}", TARGETS[name]["legendFormat"]))
    assert set(re.findall(r"\$(\w+)", query)) <= {variable["name"] for variable in DASHBOARD["templating"]["list"]}


def test_the_dashboards_variables_fit_what_is_published(published):
    variables = [variable for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    assert variables
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert label in check(promql.parse(selector), published)[1]


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("djl_llm_requests", "not published"),
        ('djl_llm_kv_pages{model="a"}', "no such label"),
        ("sum by (status) (rate(djl_llm_requests_total[1m]))", "no such label"),
        ("rate(djl_llm_kv_pages[1m])", "no rate"),
        ("sum by (job) (djl_llm_requests_total)", "needs a rate"),
        ("histogram_quantile(0.5, sum by (job) (rate(djl_llm_preparation_seconds_bucket[1m])))", "needs buckets"),
        ("rate(djl_llm_errors_total[1m]) / rate(djl_llm_requests_total[1m])", "sides differ"),
    ],
)
def test_a_wrong_query_would_be_caught(published, query, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(promql.parse(query), published)
