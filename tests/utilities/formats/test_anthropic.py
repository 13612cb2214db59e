"""Anthropic's Messages format, through Anthropic's client."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support import hosts
from tests.support.chat_formats import CALLS, HERMES, MAY_THINK, THINK_TOKENS, THOUGHT_SAMPLES, TOOLS, WEATHER
from tests.support.driving import ask, chunks_for, fail_at_step
from tests.support.scripted import events_in, load_chat_model, steer
from utilities.formats.anthropic import MESSAGES
from utilities.formats.chat import CHAT
from utilities.system.api_key import KEY_VARIABLE

OUR_TOOLS = [
    {"name": "weather", "input_schema": WEATHER["parameters"]},
    {"name": "time", "input_schema": {"type": "object", "properties": {}}},
]
HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": "m", "messages": HI, "max_tokens": 400}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 100}}
EVERYTHING = f"<think>\nHm.\n</think>\n\nWait.\n{HERMES.written}"
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
DEFERRED_TOOLS = [OUR_TOOLS[0], OUR_TOOLS[1] | {"description": "Tells the hour.", "defer_loading": True}]
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "time"}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    return load_chat_model(tmp_path_factory.mktemp("anthropic"), MAY_THINK, added=THINK_TOKENS)


@pytest.fixture(scope="module")
def client(service):
    with (
        hosts.embedded_in_thread(service) as url,
        anthropic.Anthropic(base_url=url, api_key="a-key", max_retries=0) as opened,
    ):
        yield opened


def reply_to(service, client, text, **changes):
    """Return the blocks, the stop reason and the stop string, which the client must also get from the stream."""
    steer(service, text)
    plain = Message.model_validate(client.messages.create(**ASK | changes).to_dict())
    steer(service, text)
    with client.messages.stream(**ASK | changes) as stream:
        streamed = stream.get_final_message()
    assert streamed.usage.output_tokens == plain.usage.output_tokens
    assert parts_of(streamed) == parts_of(plain)
    return parts_of(plain)


def parts_of(message):
    keys = {"thinking": ["thinking"], "text": ["text"], "tool_use": ["name", "input"]}
    blocks = [(block.type, *(getattr(block, key) for key in keys[block.type])) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def result_of(content):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": content}]}


def parse(service, **changes):
    return MESSAGES.parse(ASK | changes, service.model_info, "messages")


def test_a_reply_has_a_block_for_each_part(service, client):
    calls = [("tool_use", name, json.loads(arguments)) for name, arguments in CALLS]
    expected = [("thinking", "Hm."), ("text", "Wait."), *calls], "tool_use", None
    assert reply_to(service, client, EVERYTHING, tools=OUR_TOOLS, **THINKING) == expected


def test_the_events_have_anthropics_types(service):
    steer(service, EVERYTHING)
    events = events_in(chunks_for(service, ASK | THINKING | {"tools": OUR_TOOLS, "stream": True}, route="messages"))
    kinds = [TypeAdapter(RawMessageStreamEvent).validate_python(event).type for event in events]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        "message_start",
        *blocks,
        "message_delta",
        "message_stop",
    ]


def test_a_thought_has_one_signature_plain_and_streamed(service, client):
    steer(service, EVERYTHING)
    plain = client.messages.create(**ASK, **THINKING).content[0]
    steer(service, EVERYTHING)
    with client.messages.stream(**ASK, **THINKING) as stream:
        signatures = [event.signature for event in stream if event.type == "signature"]
    assert plain.signature
    assert signatures == [plain.signature]


def test_each_reason_to_stop(service, client):
    assert reply_to(service, client, "One. Two!") == ([("text", "One. Two!")], "end_turn", None)
    assert reply_to(service, client, "One. Two!", stop_sequences=["!", "."]) == (
        [("text", "One")],
        "stop_sequence",
        ".",
    )
    assert reply_to(service, client, "One. Two!", max_tokens=2) == ([("text", "On")], "max_tokens", None)
    length = len(service.vocabulary.encode(HERMES.written.partition("days")[0]))
    steer(service, HERMES.written)
    city = {"city": json.loads(CALLS[0][1])["city"]}
    assert parts_of(client.messages.create(**ASK | {"max_tokens": length}, tools=OUR_TOOLS)) == (
        [("tool_use", "weather", city)],
        "max_tokens",
        None,
    )


def test_the_model_thinks_only_when_asked_and_within_its_budget(tmp_path):
    service = load_chat_model(tmp_path, THOUGHT_SAMPLES["opened by the template"].template, added=THINK_TOKENS)
    for thinking, expected in (({}, []), ({"thinking": {"type": "enabled", "budget_tokens": 2}}, [("thinking", "ab")])):
        steer(service, "abcd")
        message = Message.model_validate(ask(service, ASK | thinking | {"anthropic_version": "bedrock-2023-05-31"}))
        assert parts_of(message)[0] == [*expected, ("text", "cd" if thinking else "abcd")]


def test_a_tool_choice_and_a_schema_are_enforced(service, client):
    called = [("tool_use", "time", {})], "tool_use", None
    assert reply_to(service, client, "No.", tools=OUR_TOOLS, tool_choice={"type": "tool", "name": "time"}) == called
    any_one = {"type": "any", "disable_parallel_tool_use": True}
    assert reply_to(service, client, "No.", tools=OUR_TOOLS[1:], tool_choice=any_one) == called
    config = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    assert reply_to(service, client, "No.", output_config=config)[0] == [("text", "7")]


def test_blocks_make_the_prompt_that_chat_messages_do(service, client):
    steer(service, EVERYTHING)
    content = client.messages.create(**ASK, **THINKING, tools=OUR_TOOLS).to_dict()["content"]
    results = [
        {"type": "tool_result", "tool_use_id": content[2]["id"], "content": [{"type": "text", "text": "Dry"}]},
        {"type": "tool_result", "tool_use_id": content[3]["id"], "content": "No clock", "is_error": True},
        {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [*HI, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    body = {
        "model": "m",
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": turns,
        "tools": OUR_TOOLS,
        **THINKING,
    }
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    messages = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Dry"},
        {"role": "tool", "content": "Error: No clock"},
        {"role": "user", "content": "Well?"},
    ]
    expected = CHAT.parse({"messages": messages, "tools": TOOLS}, service.model_info, "openai").prompts
    assert MESSAGES.parse(body, service.model_info, "messages").prompts == expected

    counted = client.messages.count_tokens(**body).input_tokens
    usage = client.messages.create(**body, max_tokens=1).usage
    assert usage.cache_read_input_tokens > 0
    assert (
        counted
        == usage.input_tokens + usage.cache_read_input_tokens
        == len(service.vocabulary.encode(expected[0].text))
    )


def test_a_deferred_tool_is_described_once_where_it_is_loaded_and_the_prompt_keeps_its_start(service):
    before = parse(service, tools=DEFERRED_TOOLS, **THINKING)
    assert "Tells the hour." not in before.prompts[0].text
    assert list(before.tool_parser.functions) == ["weather"]

    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}]}
    references = [{"type": "tool_reference", "tool_name": name} for name in ("time", "time", "gone")]
    after = parse(service, tools=DEFERRED_TOOLS, messages=[*HI, call, result_of(references)], **THINKING)
    assert after.prompts[0].text.startswith(before.prompts[0].text)
    assert after.prompts[0].text.count("Tells the hour.") == 1
    assert "gone is not available" in after.prompts[0].text
    assert list(after.tool_parser.functions) == ["weather", "time"]


@pytest.mark.parametrize(
    "changes",
    [
        {"tools": [*DEFERRED_TOOLS, {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}]},
        {"tools": DEFERRED_TOOLS, "tool_choice": {"type": "tool", "name": "time"}},
    ],
)
def test_a_deferred_tool_is_listed_if_it_cannot_wait(service, changes):
    parsed = parse(service, **changes)
    assert "Tells the hour." in parsed.prompts[0].text
    assert "time" in parsed.tool_parser.functions


@pytest.mark.parametrize(
    ("tools", "added"),
    [
        (DEFERRED_TOOLS, {"type": "tool_reference", "name": "time"}),
        (DEFERRED_TOOLS[:1], {"type": "tool_definition", "definition": DEFERRED_TOOLS[1]}),
    ],
)
def test_the_system_adds_and_removes_a_tool(service, tools, added):
    messages = [*HI, {"role": "system", "content": [{"type": "tool_addition", "tool": added}]}]
    parsed = parse(service, tools=tools, messages=messages)
    assert "Tells the hour." in parsed.prompts[0].text.partition("user:Hi")[2]
    assert list(parsed.tool_parser.functions) == ["weather", "time"]
    parsed = parse(service, tools=tools, messages=[*messages, {"role": "system", "content": [REMOVAL]}])
    assert list(parsed.tool_parser.functions) == ["weather"]


def test_anthropics_own_tools_are_skipped_and_named(service, client):
    reply = client.messages.with_raw_response.create(**ASK | {"max_tokens": 1}, tools=[WEB_SEARCH, *OUR_TOOLS])
    assert reply.headers["X-Ignored-Parameters"] == "tools.web_search_20250305"
    assert parse(service, tools=[WEB_SEARCH, *OUR_TOOLS]).prompts == parse(service, tools=OUR_TOOLS).prompts


def test_only_a_billing_line_at_the_very_start_is_dropped(service):
    line = "x-anthropic-billing-header: version=1;"
    assert parse(service, system=f"{line}\nBe brief.").prompts == parse(service, system="Be brief.").prompts
    assert line in parse(service, system=f"Explain this:\n{line}").prompts[0].text


def test_a_turn_of_the_system_sets_the_effort_or_lasts_until_the_users_next(service):
    effort = {"role": "system", "output_config": {"effort": "low"}}
    parsed = parse(service, messages=[*HI, effort], thinking={"type": "adaptive"}, output_config={"effort": "high"})
    assert parsed.reasoning.budget == 1024
    assert parsed.prompts == parse(service, **THINKING).prompts

    messages = [*HI, {"role": "system", "content": "Whisper.", "clear_at": "next_user_message"}]
    assert "Whisper." in parse(service, messages=messages).prompts[0].text
    later = [*messages, {"role": "assistant", "content": "Hello"}, *HI]
    assert "Whisper." not in parse(service, messages=later).prompts[0].text


def test_a_last_message_from_the_assistant_is_continued(service):
    body = ASK | {"messages": [*HI, {"role": "assistant", "content": "One,"}]}
    assert MESSAGES.parse(body, service.model_info, "messages").prompts[0].text.endswith("assistant:One,")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0.content.0"),
        ({"tools": [WEB_SEARCH]}, "has only Anthropic's own tools"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "Anthropic's own tools"),
        ({"tools": [{"name": "weather"}]}, "tools.0.custom.input_schema"),
        ({"messages": [result_of([{"type": "tool_reference"}])]}, "tool_result.content.tool_name"),
        ({"messages": [{"role": "assistant", "content": [REMOVAL]}]}, "from the system"),
        ({"messages": [{"role": "system", "content": []}]}, "a message with content"),
        ({"tools": OUR_TOOLS, "tool_choice": {"type": "tool", "name": "nuke"}}, "tool_choice"),
        ({"extra_body": {"thread": {"type": "continue", "previous_message_id": "msg_1"}}}, "stores nothing"),
        ({"max_tokens": 5000}, r"\d+ \+ 5000 > 4096"),
    ],
)
def test_a_bad_request_is_the_clients_own_error(client, change, complaint):
    with pytest.raises(anthropic.BadRequestError, match=complaint) as raised:
        client.messages.create(**ASK | change)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_key_comes_in_its_own_header(client, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "a-key")
    assert client.messages.count_tokens(model="m", messages=HI).input_tokens > 0
    monkeypatch.setenv(KEY_VARIABLE, "another")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.messages.create(**ASK)


def test_the_client_raises_for_a_failure_in_a_stream(tmp_path):
    service = load_chat_model(tmp_path, MAY_THINK)
    fail_at_step(service, 3)
    with hosts.embedded_in_thread(service) as url, anthropic.Anthropic(base_url=url, api_key="-") as client:
        stream = client.messages.create(**ASK, stream=True, extra_body={"ignore_eos": True})
        with pytest.raises(anthropic.APIStatusError, match="injected"):
            list(stream)
