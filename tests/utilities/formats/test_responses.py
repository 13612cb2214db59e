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
from utilities.formats.responses import RESPONSES, ResponsesParameters
from utilities.formats.responses.items import to_messages

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
EVERYTHING = f"<think>\nHm.\n</think>\n\nWait.\n{HERMES.written}"
ASK = {"model": "m", "input": "Hi", "temperature": 0}
USER = {"role": "user", "content": "Hi"}
NOTES = {"type": "namespace", "name": "notes", "description": "About notes.", "tools": FUNCTIONS}
SCRIPT = {"type": "custom", "name": "script"}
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


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompt_of(service, body):
    return RESPONSES.parse(body, service.model_info, "responses").prompts[0].text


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
        ({"conversation": "conv_1"}, "conversation: this server stores no conversations"),
        ({"background": True}, "background: this server runs no response in the background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt: this server stores no prompts"),
        ({"input": [{"type": "item_reference"}]}, "input: an item_reference should have an id"),
        ({"input": [{"type": "additional_tools", "tools": []}]}, "input: should have a message"),
        ({"input": [{"type": "compaction", "encrypted_content": "gAAA"}]}, "cannot read another provider's"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "should have only text parts"),
        ({"tools": [{"type": "function"}]}, "tools.0.function.name: Field required"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice: should be none"),
        ({"tools": [NOTES, {"type": "custom", "name": "notes__time"}]}, "two tools would both be called notes__time"),
        ({"tools": [NOTES | {"name": "n" * 128}]}, "with its namespace, and the limit is 128"),
        ({"tools": [NOTES | {"name": f"n{number}"} for number in range(257)]}, "tools: should have at most 512"),
        ({"max_output_tokens": 0}, "max_output_tokens: should be"),
        ({"n": 2}, "holds 1 sequence"),
    ],
)
def test_what_cannot_be_done_is_refused(service, change, complaint):
    (chunk,) = chunks_for(service, ASK | change)
    assert chunk.status == 400
    assert complaint in json.loads(chunk.data)["error"]["message"]


def test_what_has_no_effect_is_named(service):
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "(" start? ")"'}
    body = ASK | {
        "max_output_tokens": 1,
        "truncation": "disabled",
        "tools": [{"type": "web_search"}, {"type": "mcp", "authorization": "secret"}, SCRIPT | {"format": lark}],
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content", "message.output_text.logprobs"],
    }
    (chunk,) = chunks_for(service, body)
    assert chunk.headers["X-Ignored-Parameters"].split(", ") == [
        "tools.web_search",
        "tools.mcp",
        "tools.script.format",
        "text.verbosity",
        "include.message.output_text.logprobs",
    ]
    assert [tool["name"] for tool in json.loads(chunk.data)["tools"]] == ["script"]
    assert "start? " in prompt_of(service, body)


def test_a_call_of_a_tool_in_a_namespace_has_both_names(service):
    body = ASK | {"tools": [*FUNCTIONS, NOTES]}
    steer(service, call_of("notes__time") + call_of("time"))
    output = Response.model_validate(ask(service, body)).output
    assert [(call.namespace, call.name) for call in output] == [("notes", "time"), (None, "time")]
    assert prompt_of(service, body).count("About notes.") == 1
    steer(service, "No.")
    choice = {"type": "function", "namespace": "notes", "name": "time"}
    (call,) = ask(service, body | {"tool_choice": choice, "reasoning": {"effort": "none"}})["output"]
    assert (call["namespace"], call["name"]) == ("notes", "time")


@pytest.mark.parametrize("length", [400, 63, 75])
def test_a_free_form_tool_gets_its_text_as_it_streams(service, length):
    text = 'a\n"é🦊\\u0041" 🦊'
    body = ASK | {"tools": [SCRIPT], "max_output_tokens": length, "stream": True}
    steer(service, call_of("script", input=text))
    events = [EVENT.validate_python(event) for event in events_in(chunks_for(service, body))]
    (call,) = events[-1].response.output
    assert (call.type, call.name) == ("custom_tool_call", "script")
    assert call.input == {400: text, 63: text[:4], 75: text[:11]}[length]  # 63 ends inside a surrogate pair
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == call.input
    assert [event.input for event in events if event.type == "response.custom_tool_call_input.done"] == [call.input]


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", 'no|"[0-9]{2}"'), ("lark", 'start: Q /[0-9]/{2} Q\nQ: "\\""')]
)
def test_a_free_form_tools_grammar_is_enforced(service, syntax, definition):
    tool = SCRIPT | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    for text in ('"12"', '"123"'):
        steer(service, call_of("script", input=text))
        (chunk,) = chunks_for(service, ASK | {"tools": [tool], "parallel_tool_calls": False})
        assert json.loads(chunk.data)["output"][0]["input"] == '"12"'
        assert "X-Ignored-Parameters" not in chunk.headers


@pytest.mark.parametrize(
    ("change", "headers"), [({"reasoning": {"summary": "auto"}}, {}), ({}, {"user-agent": "ai-sdk/openai/3"})]
)
def test_a_thought_is_repeated_as_its_summary_for_a_client_that_reads_those(service, change, headers):
    steer(service, "<think>Hm.</think>No.")
    chunks = chunks_for(service, ASK | change | {"stream": True}, headers)
    events = [EVENT.validate_python(event) for event in events_in(chunks)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.reasoning_summary_text.delta") == "Hm."
    assert [part.text for part in events[-1].response.output[0].summary] == ["Hm."]


def test_a_thought_comes_back_in_any_of_its_forms(service):
    steer(service, "<think>Hm é.</think>No.")
    thought, answer = ask(service, ASK | {"store": False, "reasoning": {"summary": "auto"}})["output"]

    def returned(item):
        (message,) = to_messages(ResponsesParameters.parse({"input": [{"type": "reasoning", **item}, answer]}).input)
        return message.reasoning_content

    assert [returned({key: thought[key]}) for key in ("content", "summary", "encrypted_content")] == ["Hm é."] * 3
    assert returned({"summary": thought["summary"], "encrypted_content": "another provider's"}) == "Hm é."


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_is_compacted_into_one_item_that_brings_its_summary_back(service, stream):
    steer(service, "They said hello.")
    body = ASK | {"input": [USER, {"type": "compaction_trigger"}], "tools": FUNCTIONS, "stream": stream}
    chunks = chunks_for(service, body)
    done = [event["item"] for event in events_in(chunks) if event["type"].endswith("item.done")] if stream else None
    (item,) = done or json.loads(chunks[0].data)["output"]
    assert item["type"] == "compaction"
    assert "They said hello." in prompt_of(service, {"input": [item, USER]})


def test_a_conversation_that_has_overflowed_is_compacted_without_its_longest_results(service):
    call = {"type": "function_call", "call_id": "id", "name": "time", "arguments": "{}"}
    items = [USER, call, {"type": "function_call_output", "call_id": "id", "output": "ID=42"}]
    for letter in "xyz":
        call = {"type": "function_call", "call_id": letter, "name": "time", "arguments": "{}"}
        items += [call, {"type": "function_call_output", "call_id": letter, "output": letter * 1400}]
    assert chunks_for(service, {"input": items})[0].status == 400
    prompt = prompt_of(service, {"input": [*items, {"type": "compaction_trigger"}]})
    assert [letter * 1400 in prompt for letter in "xyz"] == [False, True, True]
    assert "ID=42" in prompt


def test_an_update_in_the_input_wins_over_the_requests_settings(service):
    steer(service, "<think>Hm.</think>No.")
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    response = ask(service, ASK | {"input": [USER, update], "reasoning": {"effort": "high"}, "max_output_tokens": 9})
    assert response["reasoning"]["effort"] == "none"
    assert "reasoning" not in [item["type"] for item in response["output"]]


def test_another_agents_message_reaches_the_prompt(service):
    parts = [{"type": "input_text", "text": "From a:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    assert "From a:\nCount." in prompt_of(service, {"input": [{"type": "agent_message", "content": parts}]})


def test_the_client_raises_for_a_failure_in_a_stream(tmp_path):
    service = load_chat_model(tmp_path, MAY_THINK)
    fail_at_step(service, 3)
    with hosts.embedded_in_thread(service) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        stream = client.responses.create(**ASK, stream=True, extra_body={"ignore_eos": True})
        with pytest.raises(openai.APIError, match="injected"):
            list(stream)
