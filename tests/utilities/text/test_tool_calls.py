"""Tool calls in each format. A random model is steered to write a given text, as far as the grammar lets it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from tokenizers import AddedToken, Tokenizer

from tests.support.checkpoints import write_mpt
from tests.support.driving import ask, chunks_for, load
from utilities.formats.chat import CHAT
from utilities.text.tool_calls import BARE, TAGGED, ToolCallReader, ToolParser, join_tool_calls

WEATHER = {
    "name": "weather",
    "description": "",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "time"})]
ASK = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "temperature": 0, "max_tokens": 250}
CALLS = [("weather", '{"city": "} \\"</tool_call>\\n é"}'), ("time", "{}")]
TWO_CALLS = "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in CALLS)
BARE_CALL = f'{{"name": "weather", "parameters": {CALLS[0][1]}}}'
QWEN_LIKE = """{{ tools | tojson }}{% for message in messages %}{{ message.role }}:{{ message.content }}
{% for call in message.tool_calls %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}{% endfor %}{% endfor %}"""  # noqa: E501
LLAMA_LIKE = """{{ tools | tojson }}{"name": function name, "parameters": its arguments} ipython"""


def build(folder, template=None, special=None):
    """With `special` given, the markers and <think> are single tokens, as in Qwen's tokenizers."""
    write_mpt(folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    if special is not None:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(
            [AddedToken(text, special=special, normalized=False) for text in ("<tool_call>", "</tool_call>")]
        )
        tokenizer.add_tokens(["<think>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    return load(folder)


def steer(service, text):
    """At each step the model wants the next token of `text`, and then EOS."""
    inside_a_string = text.replace('\\"</', '\\"<\0/')  # where a marker is not one token
    wanted = [token for part in inside_a_string.split("\0") for token in service.vocabulary.encode(part)]
    forward, step = vars(service.engine.runner).setdefault("unsteered", service.engine.runner.forward), iter(wanted)

    def steered(batch):
        logits = forward(batch)
        for row in logits:
            row[next(step, 0)] += 1000
        return logits

    service.engine.runner.forward = steered


def reply_to(service, text, **body):
    """The content, the calls and the reason, which OpenAI's client must also get from the stream."""
    steer(service, text)
    (choice,) = ask(service, ASK | body)["choices"]
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in choice["message"].get("tool_calls", [])
    ]
    steer(service, text)
    state = ChatCompletionStreamState()
    for chunk in chunks_for(service, ASK | body | {"stream": True})[:-1]:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(chunk.data.removeprefix("data: ")))
    (streamed,) = state.current_completion_snapshot.choices
    assert [(call.function.name, call.function.arguments) for call in streamed.message.tool_calls or ()] == calls
    assert (streamed.message.content or None) == (choice["message"]["content"] or None)
    return choice["message"]["content"], calls, choice["finish_reason"]


@pytest.fixture(scope="module", params=["taught", "added tokens", "special tokens"])
def tagged(request, tmp_path_factory):
    native = {"taught": (), "added tokens": (QWEN_LIKE, False), "special tokens": (QWEN_LIKE, True)}[request.param]
    return build(tmp_path_factory.mktemp("tools"), *native)


def test_text_may_stand_alone_or_before_calls(tagged):
    assert reply_to(tagged, "<think> a < b <tool \n") == ("<think> a < b <tool \n", [], "stop")
    assert reply_to(tagged, TWO_CALLS) == (None, CALLS, "tool_calls")
    assert reply_to(tagged, f"<think> Wait.\n{TWO_CALLS}") == ("<think> Wait.", CALLS, "tool_calls")


def test_the_choice_is_enforced_whatever_the_model_wants(tagged):
    assert reply_to(tagged, TWO_CALLS, parallel_tool_calls=False) == (None, CALLS[:1], "tool_calls")
    assert reply_to(tagged, "No.", tool_choice=TOOLS[1]) == (None, [("time", "{}")], "tool_calls")
    assert reply_to(tagged, TWO_CALLS, tool_choice="none")[1] == []
    _, calls, _ = reply_to(
        tagged, '<tool_call>\n{"name": "nuke", "arguments": 5}', tools=TOOLS[1:], parallel_tool_calls=False
    )
    assert calls == [("time", "{}")]


def test_a_response_format_is_the_alternative_to_a_call(tagged):
    asked = {"response_format": {"type": "json_object"}}
    assert reply_to(tagged, '{"a": 1}', **asked) == ('{"a": 1}', [], "stop")
    assert reply_to(tagged, TWO_CALLS, **asked) == (None, CALLS, "tool_calls")


def test_a_call_that_is_cut_short_says_length(tagged):
    length = len(tagged.vocabulary.encode(TWO_CALLS[: TWO_CALLS.index("ity")]))
    assert reply_to(tagged, TWO_CALLS, max_tokens=length) == (None, [("weather", '{"c')], "length")


def test_llama_3s_bare_calls(tmp_path):
    service = build(tmp_path, LLAMA_LIKE)
    assert reply_to(service, BARE_CALL) == (None, CALLS[:1], "tool_calls")
    assert reply_to(service, f"Use {BARE_CALL}") == (f"Use {BARE_CALL}", [], "stop")
    assert reply_to(service, '{"name": "Ann"}', response_format={"type": "json_object"}) == (
        '{"name": "Ann"}',
        [],
        "stop",
    )


def read(tool_parser, pieces, finish_reason):
    """Return the content and the calls that a reader finds in these pieces of text."""
    reader = ToolCallReader(tool_parser)
    results = [reader.feed(piece, None) for piece in pieces[:-1]] + [reader.feed(pieces[-1], finish_reason)]
    return "".join(text for text, _ in results), join_tool_calls(delta for _, deltas in results for delta in deltas)


@given(
    tool_format=st.sampled_from([TAGGED, BARE]),
    reply_rule=st.sampled_from([None, "/.*/"]),
    parts=st.lists(st.sampled_from(["a", " ", "\n", "{", "<tool", TWO_CALLS, BARE_CALL]), min_size=1, max_size=4),
    piece_length=st.integers(1, 20),
    finish_reason=st.sampled_from(["eos_token", "length"]),
)
def test_what_is_read_does_not_depend_on_where_tokens_end(tool_format, reply_rule, parts, piece_length, finish_reason):
    tool_parser = ToolParser(tool_format, [], required=False, parallel=True, reply_rule=reply_rule)
    text = "".join(parts)
    pieces = [text[start : start + piece_length] for start in range(0, len(text), piece_length)]
    assert read(tool_parser, pieces, finish_reason) == read(tool_parser, [text], finish_reason)


@given(
    st.sampled_from([TAGGED, BARE]),
    st.lists(st.sampled_from(["a", " ", "\n", "<", "{", "<tool", TWO_CALLS]), max_size=4),
)
def test_what_is_read_only_grows(tool_format, parts):
    tool_parser = ToolParser(tool_format, [], required=False, parallel=True, reply_rule=None)
    text = "".join(parts)
    content, calls = read(tool_parser, [text], "eos_token")
    for end in range(len(text) + 1):
        so_far, calls_so_far = read(tool_parser, [text[:end]], None)
        assert content.startswith(so_far)
        assert all(call.arguments.startswith(part.arguments) for call, part in zip(calls, calls_so_far, strict=False))


def test_history_reaches_a_template_that_knows_tools_and_one_that_does_not(tmp_path, mpt_service):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    history = [*ASK["messages"], {"role": "assistant", "content": None, "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "1", "content": result} for result in ("Sunny", "Warm")]
    native, taught = (
        CHAT.parse(ASK | {"messages": history}, service.model_info, "invocations").prompts[0].text
        for service in (build(tmp_path, QWEN_LIKE), mpt_service)
    )
    assert json.loads(native[: native.index("user:")])[0]["function"] == WEATHER
    assert '"arguments": {"city": "Rome"}}tool:Sunny' in native
    assert json.dumps(WEATHER) in taught
    assert (
        'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call><|im_end|>' in taught
    )
    assert "user\n<tool_response>\nSunny\n</tool_response>\n<tool_response>\nWarm\n</tool_response><|im_end|>" in taught
