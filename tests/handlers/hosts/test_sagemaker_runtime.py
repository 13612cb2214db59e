"""SageMaker's runtime routes on the embedded server, through boto3 with nothing but `endpoint_url`."""

import json
from datetime import datetime, timezone

import pytest
from botocore.exceptions import ClientError
from prometheus_client import generate_latest

from handlers.hosts import uploads
from tests.support import driving, hosts
from tests.support.adapters import write_adapter
from tests.support.clients import sagemaker_client
from utilities.system.api_key import KEY_VARIABLE

BODY = {"inputs": "Monday", "parameters": {"max_new_tokens": 9}}
STREAMED = BODY | {"stream": True}
NEW = {"requestType": "NEW_SESSION"}
OPERATIONS = ["invoke_endpoint", "invoke_endpoint_with_response_stream"]
each_operation = pytest.mark.parametrize("operation", OPERATIONS)


@pytest.fixture(scope="module")
def service(tiny_mpt, tmp_path_factory):
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), tiny_mpt)
    return driving.load(tiny_mpt, adapters=json.dumps({"support": str(adapter)}))


@pytest.fixture(scope="module")
def url(service):
    with hosts.embedded_in_thread(service) as served:
        yield served


@pytest.fixture(scope="module")
def client(url):
    return sagemaker_client(url)


def call(client, operation, body, **arguments):
    invoke = getattr(client, operation)
    return invoke(EndpointName="any-name", ContentType="application/json", Body=json.dumps(body), **arguments)


def parts(reply):
    return [event["PayloadPart"]["Bytes"].decode() for event in reply["Body"]]


def test_a_plain_reply_is_that_of_invocations(client, service):
    reply = call(client, "invoke_endpoint", BODY)
    assert json.load(reply["Body"]) == driving.ask(service, BODY)
    assert (reply["ContentType"], reply["InvokedProductionVariant"]) == ("application/json", "AllTraffic")
    assert reply["ResponseMetadata"]["RequestId"]


@pytest.mark.parametrize(
    ("body", "content_type", "count"),
    [
        (STREAMED, "application/jsonlines", 9),
        (BODY, "application/json", 1),
        ({"inputs": "🦊 é" * 9, "parameters": {"max_new_tokens": 1, "return_full_text": True}}, "application/json", 1),
    ],
)
def test_each_record_is_one_payload_part(client, service, body, content_type, count):
    reply = call(client, "invoke_endpoint_with_response_stream", body)
    received = parts(reply)
    assert received == [chunk.data for chunk in driving.chunks_for(service, body)]
    assert (reply["ContentType"], len(received)) == (content_type, count)


def test_a_stream_asked_of_the_plain_call_is_not_framed(client, service):
    expected = "".join(chunk.data for chunk in driving.chunks_for(service, STREAMED))
    assert call(client, "invoke_endpoint", STREAMED)["Body"].read().decode() == expected


@each_operation
def test_a_bad_request_is_a_model_error(client, service, operation):
    body = {"inputs": "Monday", "parameters": {"top_p": 7}, "stream": True}
    with pytest.raises(client.exceptions.ModelError, match=r"client error \(400\).*top_p") as raised:
        call(client, operation, body)
    response = raised.value.response
    assert (response["ResponseMetadata"]["HTTPStatusCode"], response["OriginalStatusCode"]) == (424, 400)
    assert json.loads(response["OriginalMessage"]) == json.loads(driving.chunks_for(service, body)[0].data)


def test_a_fault_is_a_model_error_or_a_streams_last_record(client, service, monkeypatch):
    monkeypatch.setattr(service.engine, "runner", service.engine.runner)
    driving.fail_at_step(service, 3)
    with pytest.raises(client.exceptions.ModelError, match=r"server error \(500\).*injected"):
        call(client, "invoke_endpoint", BODY)
    driving.fail_at_step(service, 3)
    *tokens, last = map(json.loads, parts(call(client, "invoke_endpoint_with_response_stream", STREAMED)))
    assert (hosts.joined(tokens) != "", last["code"]) == (True, 500)


@each_operation
def test_custom_attributes_pass_both_ways_and_other_headers_do_not(client, service, operation, monkeypatch):
    submit, seen = service.submit, {}

    def submit_and_add_headers(raw_request, send):
        seen.update(raw_request.headers)
        added = {"X-Amzn-SageMaker-Custom-Attributes": "trace=out", "X-Other": "1"}
        return submit(raw_request, lambda chunk: send(chunk._replace(headers={**chunk.headers, **added})))

    monkeypatch.setattr(service, "submit", submit_and_add_headers)
    reply = call(client, operation, BODY, CustomAttributes="trace=in", Accept="text/x-mine")
    assert (seen["x-amzn-sagemaker-custom-attributes"], seen["accept"]) == ("trace=in", "text/x-mine")
    assert "user-agent" not in seen
    assert reply["CustomAttributes"] == "trace=out"
    assert "x-other" not in reply["ResponseMetadata"]["HTTPHeaders"]


def test_an_inference_component_selects_the_adapter_of_its_name(client, service):
    adapted, base = (
        json.load(call(client, "invoke_endpoint", BODY, InferenceComponentName=name)["Body"])
        for name in ("support", service.settings.model_name)
    )
    with pytest.raises(client.exceptions.ValidationError, match=r"no model 'suport'. The models are mpt\d+, support"):
        call(client, "invoke_endpoint", BODY, InferenceComponentName="suport")
    assert adapted == driving.ask(service, BODY | {"adapters": "support"}) != base == driving.ask(service, BODY)


@each_operation
def test_the_api_key_is_the_session_token(url, operation, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    assert call(sagemaker_client(url, "secret"), operation, BODY)["ContentType"] == "application/json"
    for token in (None, "wrong"):
        with pytest.raises(ClientError, match=r"AccessDeniedException.*AWS_SESSION_TOKEN"):
            call(sagemaker_client(url, token), operation, BODY)


def test_what_never_reaches_the_model_is_not_a_model_error(client, monkeypatch):
    with pytest.raises(client.exceptions.ValidationError, match=r"The routes are .*invocations-response-stream"):
        client.invoke_endpoint_async(EndpointName="any-name", InputLocation="s3://bucket/key")
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 10)
    with pytest.raises(client.exceptions.ValidationError, match="the limit is 10"):
        call(client, "invoke_endpoint", BODY)


def test_closing_a_stream_cancels_its_request(client, service):
    endless = STREAMED | {"parameters": {"max_new_tokens": 2000, "ignore_eos_token": True}}
    stream = call(client, "invoke_endpoint_with_response_stream", endless)["Body"]
    next(iter(stream))
    stream.close()
    hosts.wait_until(lambda: b'"499"' in generate_latest(service.metrics.registry), seconds=20)


def test_a_sticky_session(client):
    session_id, _, expiry = call(client, "invoke_endpoint", NEW, SessionId="NEW_SESSION")["NewSessionId"].partition(
        "; "
    )
    lifetime = datetime.strptime(expiry, "Expires=%Y-%m-%dT%H:%M:%S%z") - datetime.now(timezone.utc)
    assert 1100 < lifetime.total_seconds() <= 1200
    assert len(parts(call(client, "invoke_endpoint_with_response_stream", STREAMED, SessionId=session_id))) == 9
    closed = call(client, "invoke_endpoint", {"requestType": "CLOSE"}, SessionId=session_id)
    assert closed["ClosedSessionId"] == session_id
    with pytest.raises(client.exceptions.ModelError, match="session not found"):
        call(client, "invoke_endpoint", BODY, SessionId=session_id)
