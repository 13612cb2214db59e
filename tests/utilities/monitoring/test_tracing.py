"""Spans, from OpenTelemetry's real SDK and exporter to a collector."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from handlers import LLM
from tests.support import driving, hosts
from tests.support.checkpoints import write_encoder, write_reranker
from tests.support.collector import PARENT_ID, attributes_of, collecting, traceparent
from tests.support.tools import ROOT, SUPPORT, djl_llm, lmi_python
from utilities.monitoring.tracing import load_tracer

SECRET = "my-diagnosis"
CHAT = {"messages": [{"role": "user", "content": SECRET * 6}], "max_tokens": 3, "ignore_eos": True}
CONVENTIONS = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}


@pytest.fixture(scope="module")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(autouse=True)
def _forget_the_tracer():
    load_tracer.cache_clear()
    yield
    load_tracer.cache_clear()


@pytest.fixture(scope="module")
def service(collector, tiny_mpt, tmp_path_factory):
    models = {
        "embedder": {"model_id": str(write_encoder(tmp_path_factory.mktemp("embedder"))), "task": "embed"},
        "reranker": str(write_reranker(tmp_path_factory.mktemp("reranker"))),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in collector.variables.items():
            patch.setenv(name, value)
        load_tracer.cache_clear()
        loaded = driving.load(tiny_mpt, served_model_name="main", models=json.dumps(models))
    with closing(loaded):
        yield loaded


def span_for(service, collector, number, body, route="invocations"):
    driving.chunks_for(service, body, {"traceparent": traceparent(number)}, route)
    (span,) = collector.wait_for(number)
    return span


def test_a_request_is_a_span_of_its_callers_trace(service, collector):
    body = CHAT | {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "seed": 3, "stop": [SECRET], "user": SECRET}
    driving.ask(service, body)  # for the prefix cache
    headers = {"traceparent": traceparent(1), "tracestate": "mine=1", "X-Request-Id": "first"}
    with hosts.embedded_in_thread(service) as url:
        usage = httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, trust_env=False).json()["usage"]
    (span,) = collector.wait_for(1)
    assert (span.name, span.kind, span.status.code) == ("chat main", Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    assert (span.parent_span_id.hex(), span.trace_state) == (PARENT_ID, "mine=1")
    attributes = attributes_of(span)
    assert (
        0 < attributes.pop("djl_llm.request.queue_time") < (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    )
    assert attributes == {
        "gen_ai.provider.name": "djl_llm",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "main",
        "gen_ai.request.stream": False,
        "gen_ai.request.choice.count": 1,
        "gen_ai.request.max_tokens": 3,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.75,
        "gen_ai.request.top_k": 7,
        "gen_ai.request.seed": 3,
        "gen_ai.response.model": "main",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": usage["prompt_tokens_details"]["cached_tokens"] or "none were cached",
        "gen_ai.usage.output_tokens": 3,
        "djl_llm.request.id": "first",
    }
    assert attributes.keys() - CONVENTIONS == {"djl_llm.request.id"}
    assert collector.resource["service.name"] == "djl-llm"
    assert SECRET.encode() not in b"".join(collector.bodies)


def test_a_stream_of_several_sequences_with_numbers_that_otlp_cannot_hold(service, collector):
    body = {"prompt": "a", "max_tokens": 2, "ignore_eos": True, "n": 2, "stream": True, "seed": 2**63, "top_k": 10**30}
    span = span_for(service, collector, 2, body)
    attributes = attributes_of(span)
    assert (span.name, attributes["gen_ai.response.finish_reasons"]) == ("text_completion main", ["length"] * 2)
    assert attributes["gen_ai.response.time_to_first_chunk"] > attributes["djl_llm.request.queue_time"]
    assert "gen_ai.request.seed" not in attributes


def test_a_text_that_is_pooled_has_its_own_models_span(service, collector):
    embedded = span_for(service, collector, 3, {"input": [SECRET, SECRET]}, "embeddings")
    reranked = span_for(service, collector, 4, {"query": SECRET, "documents": [SECRET]}, "rerank")
    assert (embedded.name, reranked.name) == ("embeddings embedder", "rerank reranker")
    tokens = driving.ask(service, {"model": "embedder", "input": [SECRET, SECRET]})["usage"]["prompt_tokens"]
    assert attributes_of(embedded)["gen_ai.usage.input_tokens"] == tokens
    assert SECRET.encode() not in b"".join(collector.bodies)


@pytest.mark.parametrize(
    ("number", "change", "name"), [(5, {"top_p": SECRET}, "request main"), (6, {"max_tokens": 10**6}, "chat main")]
)
def test_an_error_has_its_status_and_not_its_message(service, collector, number, change, name):
    span = span_for(service, collector, number, CHAT | change)
    assert (span.name, span.status.code) == (name, Status.STATUS_CODE_ERROR)
    assert attributes_of(span)["error.type"] == "400"
    assert SECRET.encode() not in b"".join(collector.bodies)


def test_a_batch_transforms_records_join_the_trace_in_sagemakers_header(service, collector):
    headers = {
        "content-type": "application/jsonlines",
        "x-amzn-sagemaker-custom-attributes": f"accept_eula=true; traceparent={traceparent(7)}",
        "x-request-id": "batch",
    }
    driving.chunks_for(service, f"{json.dumps(CHAT)}\n".encode() * 2, headers)
    assert len({attributes_of(span)["djl_llm.request.id"] for span in collector.wait_for(7, count=2)} - {"batch"}) == 2


def test_a_caller_that_does_not_sample_gets_no_span_and_a_broken_header_starts_a_trace(service, collector):
    for name, parent in [("unsampled", traceparent(8, flags="00")), ("broken", "00-nonsense")]:
        assert driving.chunks_for(service, CHAT, {"traceparent": parent, "x-request-id": name})[0].status == 200
    span_for(service, collector, 9, CHAT)  # spans are sent in order
    parents = {attributes_of(span)["djl_llm.request.id"]: span.parent_span_id for span in collector.spans}
    assert (parents.get("unsampled"), parents["broken"]) == (None, b"")


def test_in_a_program_a_call_joins_the_current_span_and_uses_the_programs_provider(tiny_mpt, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # the real one can be set only once
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    llm = LLM(tiny_mpt, device_id=-1)
    with provider.get_tracer("program").start_as_current_span("outer"):
        llm.generate("a", max_tokens=2)
    ours, outer = exporter.get_finished_spans()
    assert (ours.parent.span_id, ours.attributes["gen_ai.operation.name"]) == (outer.context.span_id, "text_completion")


@pytest.mark.variation  # each part has a quicker test, and test_metrics_port.py has a process that sends spans
def test_a_package_for_the_toolkit_sends_spans(collector, tiny_mpt, tmp_path):
    djl_llm("package", tiny_mpt, tmp_path / "out", "--target=sagemaker-hf", "--tracing")
    assert list(tmp_path.glob("out/code/wheels/opentelemetry_sdk-*.whl"))
    calls = [["application/json", CHAT, {"X-Amzn-SageMaker-Custom-Attributes": f"traceparent={traceparent(10)}"}]]
    command = [lmi_python(), shutil.copy(SUPPORT / "toolkit.py", tmp_path), tmp_path / "out", json.dumps(calls)]
    subprocess.run(command, cwd="/", env=os.environ | collector.variables, check=True)
    assert collector.wait_for(10)[0].parent_span_id.hex() == PARENT_ID


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_unless_it_is_asked_for_nothing_is_imported(collector, variables):
    script = "import sys, utilities.monitoring.tracing as it; print(it.load_tracer(), 'opentelemetry' in sys.modules)"
    assert run_python(script, collector.variables | variables) == "None False\n"


def test_a_wrong_propagator_turns_tracing_off_before_it_can_fail_a_request(collector):
    script = "import utilities.monitoring.tracing as it; print(it.load_tracer())"
    assert run_python(script, collector.variables | {"OTEL_PROPAGATORS": "nonsense"}) == "None\n"


def run_python(script, variables):
    return subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=variables, text=True)


@pytest.mark.parametrize(
    ("variables", "missing_module", "advice"),
    [
        ({}, "opentelemetry.sdk.trace", 'pip install ".[tracing]"'),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "", "pip install opentelemetry-exporter-otlp-proto-grpc"),
        ({"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "", "should be http/protobuf or grpc, got http/json"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "", "names zipkin, which is not installed"),
    ],
)
def test_what_cannot_be_set_up_is_one_warning(collector, monkeypatch, caplog, variables, missing_module, advice):
    for name, value in (collector.variables | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, missing_module, None)
    assert (load_tracer(), load_tracer()) == (None, None)
    assert caplog.text.count(advice) == 1
