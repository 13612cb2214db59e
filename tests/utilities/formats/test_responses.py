"""OpenAI's Responses format, checked against the types and the stream reader of OpenAI's client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support import hosts
from tests.support.chat_formats import CALLS, HERMES, MAY_THINK, THINK_TOKENS, TOOLS
from tests.support.driving import ask, chunks_for, fail_at_step
from tests.support.scripted import events_in, load_chat_model, steer
from utilities.formats.chat import CHAT
from utilities.formats.responses import RESPONSES

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
EVERYTHING = f"<think>\nHm.\n</think>\n\nWait.\n{HERMES.written}"
ASK = {"model": "m", "input": "Hi", "temperature": 0}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    return load_chat_model(tmp_path_factory.mktemp("responses"), MAY_THINK, added=THINK_TOKENS)


@pytest.fixture(scope="module")
def client(service):
    with (
        hosts.embedded_in_thread(service) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as opened,
    ):
        yield opened


def texts_of(response):
    return [
        (item.type, item.status, (item.name, item.arguments) if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_a_reply_has_an_item_for_each_part(service):
    steer(service, EVERYTHING)
    response = Response.model_validate(ask(service, ASK | {"tools": FUNCTIONS, "metadata": {"a": "b"}}))
    calls = [("function_call", "completed", call) for call in CALLS]
    assert texts_of(response) == [("reasoning", "completed", "Hm."), ("message", "completed", "Wait."), *calls]
    assert (response.status, response.model, response.metadata) == ("completed", "m", {"a": "b"})
    assert response.output[2].call_id != response.output[3].call_id
    assert response.usage.output_tokens == len(service.vocabulary.encode(EVERYTHING)) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == len(
        service.vocabulary.encode("<think>\nHm.\n</think>")
    )


@pytest.mark.parametrize("length", [1, 4, 12, 50, 400])
def test_the_events_build_the_plain_reply(service, length):
    body = ASK | {"tools": FUNCTIONS, "max_output_tokens": length}
    steer(service, EVERYTHING)
    plain = Response.model_validate(ask(service, body))
    steer(service, EVERYTHING)
    events = [EVENT.validate_python(event) for event in events_in(chunks_for(service, body | {"stream": True}))]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{plain.status}")
    assert plain.status == ("completed" if length == 400 else "incomplete")
    assert texts_of(events[-1].response) == texts_of(plain)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for item, (_, _, expected) in zip(events[-1].response.output, texts_of(plain), strict=True):
        joined = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        assert joined == (expected[1] if item.type == "function_call" else expected)


def test_the_client_reads_a_stream_and_a_schema(service, client):
    class Answer(BaseModel):
        dry: bool

    steer(service, '<think>Hm.</think>\n\n{"dry": true}')
    with client.responses.stream(**ASK, text_format=Answer) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == Answer(dry=True)
    assert snapshots[-1] == '{"dry": true}'


def test_items_make_the_prompt_that_chat_messages_do(service):
    steer(service, EVERYTHING)
    output = ask(service, ASK | {"tools": FUNCTIONS})["output"]
    items = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        *output,
        *({"type": "function_call_output", "call_id": call["call_id"], "output": call["name"]} for call in output[2:]),
    ]
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "content": name} for name, _ in CALLS),
    ]
    ours = RESPONSES.parse(
        {"input": items, "instructions": "Be brief.", "tools": FUNCTIONS}, service.model_info, "responses"
    )
    assert ours.prompts == CHAT.parse({"messages": messages, "tools": TOOLS}, service.model_info, "openai").prompts


@pytest.mark.parametrize(
    "choice",
    [{"type": "function", "name": "time"}, {"type": "allowed_tools", "mode": "required", "tools": FUNCTIONS[1:]}],
)
def test_a_tool_choice_is_enforced(service, choice):
    steer(service, "No.")
    body = ASK | {
        "tools": FUNCTIONS,
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "reasoning": {"effort": "none"},
    }
    assert texts_of(Response.model_validate(ask(service, body))) == [("function_call", "completed", CALLS[1])]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
        ({"conversation": "conv_1"}, "conversation: this server stores nothing"),
        ({"background": True}, "background: this server stores nothing"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt: this server stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "should have only text parts"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: should be 'function'"),
        ({"max_output_tokens": 0}, "max_output_tokens: should be"),
        ({"n": 2}, "holds 1 sequence"),
    ],
)
def test_what_cannot_be_done_is_refused(service, change, complaint):
    (chunk,) = chunks_for(service, ASK | change)
    assert chunk.status == 400
    assert complaint in json.loads(chunk.data)["error"]["message"]


def test_a_stored_response_cannot_be_fetched_and_storing_is_reported(service, client):
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        client.responses.retrieve("resp_1")
    body = ASK | {"max_output_tokens": 1, "store": True, "truncation": "disabled", "reasoning": {"summary": "auto"}}
    assert chunks_for(service, body)[0].headers["X-Ignored-Parameters"] == "store, reasoning.summary"


def test_the_client_raises_for_a_failure_in_a_stream(tmp_path):
    service = load_chat_model(tmp_path, MAY_THINK)
    fail_at_step(service, 3)
    with hosts.embedded_in_thread(service) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        stream = client.responses.create(**ASK, stream=True, extra_body={"ignore_eos": True})
        with pytest.raises(openai.APIError, match="injected"):
            list(stream)
