"""What SageMaker's users send, through boto3."""

import botocore.exceptions
import pytest

from tests.support import driving
from tests.support.clients import invoke_endpoint

DAYS = "Monday, Tuesday,"
SESSION = "X-Amzn-SageMaker-Session-Id"
DIALOG = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]


@pytest.mark.on_every_host
def test_each_format(server, reference):
    text = driving.generate(reference, DAYS, max_new_tokens=3)["generated_text"]
    assert invoke_endpoint(server, {"inputs": DAYS, "parameters": {"max_new_tokens": 3}}) == {"generated_text": text}
    assert invoke_endpoint(server, {"text_inputs": DAYS, "max_new_tokens": 3}) == [[{"generated_text": text}]]
    assert invoke_endpoint(server, {"prompt": DAYS, "max_tokens": 3, "temperature": 0})["choices"][0]["text"] == text
    assert invoke_endpoint(server, DAYS, "application/x-text")[0]["generated_text"].startswith(text)


def test_dialogs_get_what_chat_gets(server):
    chat = invoke_endpoint(server, {"messages": DIALOG, "max_tokens": 5, "seed": 2})
    expected = {"generation": {"role": "assistant", "content": chat["choices"][0]["message"]["content"]}}
    for inputs, replies in [([DIALOG], 1), (DIALOG, 1), ([DIALOG, DIALOG], 2)]:
        body = {"inputs": inputs, "parameters": {"max_new_tokens": 5, "seed": 2}}
        assert invoke_endpoint(server, body, CustomAttributes="accept_eula=true") == [expected] * replies


def test_jumpstarts_beam_search_payload(server, reference):
    body = {"text_inputs": DAYS, "max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 2, "early_stopping": True}
    ((best, second),) = reply = invoke_endpoint(server, body)
    assert reply == driving.ask(reference, body)
    assert best != second


@pytest.mark.on_every_host
def test_a_session_is_opened_used_and_closed_with_lmis_headers(server):
    if server.mode == "dynamic":
        pytest.skip("the replies of a dynamic batch share their headers")
    opened = server.post({"requestType": "NEW_SESSION"}, headers={SESSION: "NEW_SESSION"})
    session_id = opened.headers[SESSION].partition("; Expires=")[0]
    assert opened.json() == {"result": f"Session {session_id} created"}
    body, in_session = {"inputs": DAYS, "parameters": {"max_new_tokens": 1}}, {SESSION: session_id}
    assert server.post(body, headers=in_session).json() == server.ask(body)
    closed = server.post({"requestType": "CLOSE"}, headers=in_session)
    assert closed.headers["X-Amzn-SageMaker-Closed-Session-Id"] == session_id
    refused = server.post(body, headers=in_session)
    assert refused.status_code == 400
    assert f"session not found: {session_id}" in refused.text


@pytest.mark.on_every_host
def test_a_stored_response_is_continued_retrieved_and_deleted_by_bodies_alone(server):
    ask = {"input": DAYS, "max_output_tokens": 2}
    first = invoke_endpoint(server, ask)
    second = invoke_endpoint(server, ask | {"previous_response_id": first["id"]})
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    assert invoke_endpoint(server, {"requestType": "GET_RESPONSE", "response_id": first["id"]}) == first
    assert invoke_endpoint(server, {"requestType": "DELETE_RESPONSE", "response_id": first["id"]})["deleted"]
    assert "previous_response_not_found" in server.post(ask | {"previous_response_id": first["id"]}).text


@pytest.mark.on_every_host
def test_an_error_has_its_status(server):
    with pytest.raises(botocore.exceptions.ClientError) as raised:
        invoke_endpoint(server, {"inputs": [[{"role": "robot", "content": "Hi"}]]})
    response = raised.value.response  # only the embedded server wraps it in a ModelError, as SageMaker would
    assert response.get("OriginalStatusCode", response["ResponseMetadata"]["HTTPStatusCode"]) == 400
