"""Tool loops in the shapes that Claude Code 2.1 and the Anthropic provider of the Vercel AI SDK 6 send."""

import json
import re

import anthropic
import openai
import pytest

from tests.support import hosts
from tests.support.chat_formats import MAY_THINK, THINK_TOKENS, WEATHER
from tests.support.scripted import load_chat_model, steer

RULES = "Look things up before you answer, and be brief. " * 20
CACHED = {"cache_control": {"type": "ephemeral"}}
WEATHER_TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
FINDER = {"name": "find_tool", "input_schema": {"type": "object", "properties": {}}}
BUDGET_ERROR = re.compile(r"input length and `max_tokens` exceed context limit: (\d+) \+ (\d+) > (\d+)")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    return load_chat_model(tmp_path_factory.mktemp("agents"), MAY_THINK, added=THINK_TOKENS)


@pytest.fixture(scope="module")
def url(service):
    with hosts.embedded_in_thread(service) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with anthropic.Anthropic(base_url=url, api_key="-", max_retries=0) as opened:
        yield opened


def text(words):
    return {"type": "text", "text": words}


def call_of(name, **arguments):
    return f"<think>\nHm.\n</think>\n\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def stream(service, client, wanted, max_tokens, messages, **body):
    steer(service, wanted)
    with client.beta.messages.stream(model="any", max_tokens=max_tokens, messages=messages, extra_body=body) as events:
        return events.get_final_message()


def after(reply, result):
    """Return the reply and its call's result as turns. As in the AI SDK, a thought with no signature is dropped."""
    blocks = [block.to_dict() for block in reply.content if block.type != "thinking" or block.signature]
    results = [{"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": result}]
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def cached_share(reply):
    usage = reply.usage
    return usage.cache_read_input_tokens / (usage.cache_read_input_tokens + usage.input_tokens)


def ask_as_claude_code(service, client, wanted, messages, tools, session="1"):
    """Ask for more tokens than the context has, and then again for as many as the error says will fit."""
    body = {
        "system": [text(f"x-anthropic-billing-header: turn={session}.{len(messages)};"), text(RULES) | CACHED],
        "tools": tools,
        "metadata": {"user_id": json.dumps({"device_id": "d", "account_uuid": "", "session_id": session})},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
    }
    with pytest.raises(anthropic.BadRequestError) as raised:
        stream(service, client, wanted, 128000, messages, **body)
    prompt_tokens, _, limit = map(int, BUDGET_ERROR.search(raised.value.message).groups())
    return stream(service, client, wanted, limit - prompt_tokens, messages, **body)


def test_claude_code_loads_a_tool_and_calls_it_with_its_prompt_cached(service, client):
    tools = [FINDER, FINDER | {"name": "placeholder", "defer_loading": True}]
    opening = [
        {"role": "user", "content": [text("A reminder."), text("Is it dry in Oslo?")]},
        {"role": "system", "content": [text("The folder is empty.") | CACHED], "output_config": {"effort": "medium"}},
    ]
    search = ask_as_claude_code(service, client, call_of("find_tool"), opening, tools)

    all_tools = [WEATHER_TOOL | {"defer_loading": True}, *tools]  # it sends a deferred tool only once that is found
    messages = [*opening, *after(search, [{"type": "tool_reference", "tool_name": "weather"}])]
    messages[-1]["content"].append(text("Found."))
    call = ask_as_claude_code(service, client, call_of("weather", city="Oslo"), messages, all_tools)
    assert (call.content[-1].name, call.content[-1].input) == ("weather", {"city": "Oslo"})

    answer = ask_as_claude_code(service, client, "Yes.", [*messages, *after(call, "Dry")], all_tools)
    assert (answer.content[-1].text, answer.stop_reason) == ("Yes.", "end_turn")

    another = ask_as_claude_code(service, client, "Hello.", [{"role": "user", "content": "Hi"}], tools, session="2")
    assert cached_share(search) == 0
    assert min(map(cached_share, (call, answer, another))) > 0.7


def test_the_ai_sdk_gets_a_thought_that_it_sends_back(service, client):
    body = {
        "system": [text(RULES)],
        "tools": [WEATHER_TOOL | {"eager_input_streaming": True}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    messages = [{"role": "user", "content": [text("Is it dry in Oslo?")]}]
    call = stream(service, client, call_of("weather", city="Oslo"), 2000, messages, **body)
    messages += after(call, "Dry")
    assert messages[1]["content"][0]["thinking"] == "Hm."
    answer = stream(service, client, "Yes.", 2000, messages, **body)
    assert answer.content[-1].text == "Yes."
    assert cached_share(answer) > 0.8


def test_only_an_overflow_has_openais_code_for_one(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        for arguments, is_overflow in (({"max_tokens": 5000}, True), ({"top_p": 7}, False)):
            with pytest.raises(openai.BadRequestError) as raised:
                client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}], **arguments)
            assert (raised.value.code == "context_length_exceeded") == is_overflow
