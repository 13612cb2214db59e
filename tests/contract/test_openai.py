"""OpenAI's chat and completions, through OpenAI's client."""

import json

import jsonschema
import openai
import pytest

from tests.support import clients, driving
from utilities.text.chat.conversation import Conversation

DAYS = "Monday, Tuesday,"
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say hello."}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Kraków"]}, "days": {"enum": [1, 2]}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.fixture
def client(server):
    with clients.openai_client(server) as opened:
        yield opened


def test_chat(client, reference):
    reply = client.chat.completions.create(model="prod-ep-7", messages=HELLO, max_tokens=6, temperature=0)
    (choice,) = type(reply).model_validate(reply.to_dict()).choices  # the client itself does not validate
    prompt = reference.model_info.chat_template.render(Conversation(HELLO))
    expected = driving.generate(reference, prompt, max_new_tokens=6)
    assert (choice.message.role, choice.message.content) == ("assistant", expected["generated_text"])
    assert choice.finish_reason == {"length": "length", "eos_token": "stop"}[expected["details"]["finish_reason"]]
    assert (reply.model, reply.id[:9]) == ("prod-ep-7", "chatcmpl-")
    usage = (len(reference.tokenizer.encode(prompt)), expected["details"]["generated_tokens"])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (*usage, sum(usage))


@pytest.mark.on_every_host
def test_a_chat_stream_adds_up_to_the_plain_reply(client):
    request = {"model": "m", "messages": HELLO, "n": 2, "seed": 3, "max_completion_tokens": 8, "logprobs": True}
    plain = client.chat.completions.create(**request, top_logprobs=2)
    with client.chat.completions.stream(**request, top_logprobs=2, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert {type(chunk).model_validate(chunk.to_dict()).id for chunk in chunks} == {streamed.id} != {plain.id}
    assert (streamed.usage.total_tokens, chunks[-1].choices) == (plain.usage.total_tokens, [])
    assert streamed.usage.prompt_tokens_details.cached_tokens == (plain.usage.prompt_tokens - 1) // 32 * 32
    assert plain.choices[0].logprobs != plain.choices[1].logprobs
    for ours, whole in zip(streamed.choices, plain.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (whole.message.content, whole.finish_reason)
        assert ours.logprobs.content == whole.logprobs.content
        assert {len(token.top_logprobs) for token in whole.logprobs.content} == {2}


@pytest.mark.on_every_host
def test_a_chat_stream_is_sse_that_ends_with_done(server):
    response = server.post({"messages": HELLO, "max_new_tokens": 2, "repetition_penalty": 1.1, "stream": True})
    assert response.headers["content-type"] == "text/event-stream"
    assert "x-ignored-parameters" not in response.headers
    assert response.text.startswith("data: {")
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")


@pytest.mark.needs_language
def test_a_chat_stop_is_removed_and_eos_is_stop(client):
    request = {"model": "m", "messages": [{"role": "user", "content": "Count: 1, 2, 3, 4, 5"}], "temperature": 0}
    (whole,) = client.chat.completions.create(**request, max_tokens=30).choices
    (cut,) = client.chat.completions.create(**request, stop="4").choices
    assert (cut.message.content, cut.finish_reason) == (whole.message.content.partition("4")[0], "stop")
    (ended,) = client.chat.completions.create(model="m", messages=HELLO, temperature=0).choices
    assert (ended.finish_reason, "<|" in ended.message.content) == ("stop", False)


def test_a_tool_is_called_streamed_and_answered(client):
    request = {"model": "m", "messages": HELLO, "tools": TOOLS, "temperature": 0, "parallel_tool_calls": False}
    (choice,) = client.chat.completions.create(**request, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), CITY)

    with client.chat.completions.stream(**request, tool_choice="required") as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("weather", call.function.arguments)
    assert streamed.id != call.id

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    (answer,) = client.chat.completions.create(
        **request | {"messages": history}, tool_choice="none", max_tokens=3
    ).choices
    assert answer.message.tool_calls is None


def test_a_reply_follows_its_schema(client):
    schema = CITY | {"additionalProperties": False}
    asked = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema, "strict": True}}
    (choice,) = client.chat.completions.create(model="m", messages=HELLO, response_format=asked).choices
    jsonschema.validate(json.loads(choice.message.content), schema)
    assert choice.finish_reason == "stop"


def test_completions(client, reference):
    request = {"model": "m", "prompt": [DAYS, "My garden is"], "max_tokens": 4, "temperature": 0}
    expected = [driving.generate(reference, prompt, max_new_tokens=4)["generated_text"] for prompt in request["prompt"]]
    reply = client.completions.create(**request)
    assert [choice.text for choice in type(reply).model_validate(reply.to_dict()).choices] == expected
    choices = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert ["".join(each.text for each in choices if each.index == index) for index in (0, 1)] == expected

    ids = reference.tokenizer.encode(DAYS)
    (echoed,) = client.completions.create(**request | {"prompt": ids}, echo=True, logprobs=1).choices
    assert echoed.text == DAYS + expected[0]
    assert [value is None for value in echoed.logprobs.token_logprobs] == [True] + [False] * (len(ids) + 3)


@pytest.mark.on_every_host
def test_a_bad_request_is_the_clients_own_error(client, server):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="m", messages=HELLO, top_p=7, stream=True)
    assert "top_p: should be less than or equal to 1" in str(raised.value.body)
    if not server.djl_writes_errors:
        assert raised.value.type == "invalid_request_error"
