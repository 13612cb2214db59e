"""What SageMaker's users send, through boto3."""

import botocore.exceptions
import pytest

from tests.support import driving
from tests.support.clients import invoke_endpoint

DAYS = "Monday, Tuesday,"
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
def test_an_error_has_its_status(server):
    with pytest.raises(botocore.exceptions.ClientError) as raised:
        invoke_endpoint(server, {"inputs": [[{"role": "robot", "content": "Hi"}]]})
    response = raised.value.response  # only the embedded server wraps it in a ModelError, as SageMaker would
    assert response.get("OriginalStatusCode", response["ResponseMetadata"]["HTTPStatusCode"]) == 400
