"""Tool calls in each format. A random model is steered to write a given text, as far as the grammar lets it."""

import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chat_formats import (
    CALLS,
    DEEPSEEK_V31,
    GLM,
    HERMES,
    KIMI_K2,
    LFM2,
    LLAMA,
    QWEN3_CODER,
    TOOL_SAMPLES,
    TOOLS,
    WEATHER,
    template,
    token_options,
)
from tests.support.driving import ask, chunks_for
from tests.support.scripted import chat_reply, load_chat_model, steer
from tests.support.tools import variation
from utilities.formats.chat import CHAT
from utilities.text.tools.calls import Function, ToolCallReader, ToolParser, join_tool_calls
from utilities.text.tools.formats import find_tool_format

HI = [{"role": "user", "content": "Hi"}]
SIMILAR = ("seed", "minimax", "kimi k2", "kimi k3", "apriel")  # to another sample, but for their fixed text
ALSO_SPELLED = ("hermes", "qwen3_coder", "llama3", "mistral", "gpt-oss")  # one of each way to mark a call
CASES = [
    *(variation((name, "special")) if name in SIMILAR else (name, "special") for name in TOOL_SAMPLES),
    *(
        (name, "spelled") if name in ALSO_SPELLED else variation((name, "spelled"))
        for name in TOOL_SAMPLES
        if name != "deepseek v3.1"  # which is taken for a distilled model if it lacks the tokens
    ),
    ("hermes", "added"),
]


def load_sample(folder, sample, kind="special", **options):
    return load_chat_model(folder, sample.template, **token_options(sample.tokens, kind), **options)


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def model(request, tmp_path_factory):
    name, kind = request.param
    return load_sample(tmp_path_factory.mktemp("tools"), TOOL_SAMPLES[name], kind), TOOL_SAMPLES[name]


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    return load_sample(tmp_path_factory.mktemp("hermes"), HERMES)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return load_sample(tmp_path_factory.mktemp("coder"), QWEN3_CODER)


def reply_to(service, text, **body):
    return chat_reply(service, text, **{"tools": TOOLS, **body})[1:]


def prompt_for(service, messages, **body):
    return CHAT.parse({"messages": messages, "tools": TOOLS, **body}, service.model_info, "openai").prompts[0].text


def tool(parameters, **fields):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}]


def history(*cities):
    """Return a turn with a call for each city, and their results in the opposite order."""
    calls = [
        {"id": f"call_{city}_0123456789", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in cities
    ]
    results = [{"role": "tool", "tool_call_id": f"call_{city}_0123456789", "content": city.upper()} for city in cities]
    return [*HI, {"role": "assistant", "content": None, "tool_calls": calls}, *reversed(results)]


def test_a_reply_is_text_or_calls(model):
    service, sample = model
    assert reply_to(service, sample.written) == ("", sample.calls, "tool_calls")
    assert reply_to(service, "a < b [ {<tool \n") == ("a < b [ {<tool \n", [], "stop")


def test_text_may_come_before_calls(model):
    service, sample = model
    if sample is LLAMA:  # with no tag, a call is one only as the whole reply
        assert reply_to(service, f"Use {sample.written}") == (f"Use {sample.written}", [], "stop")
    elif not sample.written.startswith(" to="):  # which counts only at the start
        assert reply_to(service, f"Wait.\n{sample.written}") == ("Wait.", sample.calls, "tool_calls")


def test_the_choice_is_enforced_whatever_the_model_wants(model):
    service, sample = model
    assert reply_to(service, sample.written, parallel_tool_calls=False) == ("", CALLS[:1], "tool_calls")
    assert reply_to(service, "No.", tool_choice=TOOLS[1], reasoning_effort="none") == (
        "",
        [("time", "{}")],
        "tool_calls",
    )
    assert reply_to(service, sample.written, tool_choice="none")[1] == []
    only_time = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    as_time = [] if sample is LLAMA else [("time", "{}")]  # with no tag, nothing shows that it was meant as a call
    calls = reply_to(service, sample.written, tool_choice=only_time, parallel_tool_calls=False)[1]
    assert calls == as_time or (sample is GLM and not calls)  # whose tag, with no name after it, is only mentioned
    assert reply_to(service, "No.", tool_choice=only_time) == ("No.", [], "stop")


@pytest.mark.parametrize(
    "text",
    [
        '{"answer": 42}',
        '{"name": "Ann", "parameters": {}}',
        '{"name": "weather", "is_good": true}',
        '{"name": "wea',
        '{"name":          "weather", "parameters": {oops}}',
    ],
)
def test_json_that_is_not_a_call_is_content(tmp_path, text):
    assert reply_to(load_sample(tmp_path, LLAMA), text) == (text, [], "stop")


@pytest.mark.parametrize("kind", ["added", "spelled"])
@pytest.mark.parametrize("sample", [HERMES, QWEN3_CODER, GLM], ids=["json", "xml", "name first"])
def test_text_that_mentions_the_tag_or_follows_a_call_is_not_forced_into_one(tmp_path, sample, kind):
    service = load_sample(tmp_path, sample, kind)
    mention = "Use `<tool_call>`, as in <tool_call></tool_call>. A <tool_call> is a tag."
    assert reply_to(service, mention) == (mention, [], "stop")
    assert reply_to(service, f"{mention}\n{sample.written}\nI will wait.") == (
        f"{mention}\nI will wait.",
        CALLS,
        "tool_calls",
    )
    assert reply_to(service, f"{sample.written}\n") == ("", CALLS, "tool_calls")
    assert reply_to(service, f"{sample.written}\n", tool_choice="required") == ("", CALLS, "tool_calls")


def test_lfm2_may_go_on_after_its_calls(tmp_path):
    assert reply_to(load_sample(tmp_path, LFM2), f"{LFM2.written}I will look(up).") == (
        "I will look(up).",
        CALLS,
        "tool_calls",
    )


def test_kimi_finds_the_name_of_a_past_call_in_its_id(tmp_path):
    prompt = prompt_for(load_sample(tmp_path, KIMI_K2), history("Rome", "Oslo") + history("Bern"))
    calls = re.findall(r'functions\.weather:(\d){"city": "(\w+)', prompt)
    assert calls == [("0", "Rome"), ("1", "Oslo"), ("2", "Bern")]
    assert all(f"functions.weather:{number}:{city.upper()}" in prompt for number, city in calls)


def test_a_template_that_lists_no_tools_writes_the_calls_unless_the_model_lacks_their_tokens(tmp_path):
    prompt = prompt_for(load_sample(tmp_path, DEEPSEEK_V31), history("Rome"))
    assert "To call one, write:\n<｜tool▁calls▁begin｜>" in prompt
    assert 'begin｜>weather<｜tool▁sep｜>{"city": "Rome"};tool:ROME' in prompt
    assert reply_to(load_sample(tmp_path, DEEPSEEK_V31, "spelled"), HERMES.written)[1] == CALLS


def test_a_call_ends_before_the_text_that_follows_it(tmp_path):
    service = load_sample(tmp_path, TOOL_SAMPLES["mistral 3.2"])
    steer(service, "[TOOL_CALLS]time[ARGS]{}Done.")
    body = {"input": "Hi", "tools": [{"type": "function", "name": "time"}], "temperature": 0}
    call, message = ask(service, body)["output"]
    assert (call["name"], call["arguments"], message["content"][0]["text"]) == ("time", "{}", "Done.")


@pytest.mark.parametrize(
    ("answer", "kept"),
    [("A `</think>` B", "A `</think>` B"), ("<think>old </think>A</think>B", "A</think>B"), ("old\n</think>A", "A")],
)
def test_a_past_answer_may_mention_the_end_of_a_thought(tmp_path, answer, kept):
    service = load_chat_model(tmp_path, template(None, "{{ m.content.split('</think>')[-1] }}", tools=""))
    messages = [*HI, {"role": "assistant", "content": answer}, *HI]
    assert prompt_for(service, messages, tools=[]) == f"Hi;{kept};Hi;assistant:"


def test_a_model_that_writes_arguments_in_its_own_order_loses_none(hermes):
    parameters = {"properties": {"limit": {"type": "integer", "nullable": True}, "query": {"type": "string"}}}
    arguments = r'{"query": "Montr\u00e9al", "limit": null}'
    written = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    assert reply_to(hermes, written, tools=tool(parameters))[1] == [("f", arguments)]


def test_a_response_format_is_the_alternative_to_a_call(model):
    service, sample = model
    asked = {"response_format": {"type": "json_object"}}
    assert reply_to(service, '{"name": "Ann", "parameters": {}}', **asked) == (
        '{"name": "Ann", "parameters": {}}',
        [],
        "stop",
    )
    assert reply_to(service, sample.written, **asked) == ("", sample.calls, "tool_calls")


def test_a_call_that_is_cut_short_says_length(model):
    service, sample = model
    length = len(service.vocabulary.encode(sample.written[: sample.written.index("é")]))
    assert reply_to(service, sample.written, max_tokens=length) == (
        "",
        [("weather", CALLS[0][1].partition("é")[0])],
        "length",
    )


def test_the_tools_and_each_past_call_and_result_reach_the_prompt(model):
    service, sample = model
    prompt = prompt_for(service, history("Rome", "Oslo"))
    assert json.dumps(WEATHER) in prompt
    order = sorted(["Rome", "Oslo", "ROME", "OSLO"], key=prompt.index)
    assert order == (["Rome", "Oslo", "OSLO", "ROME"] if len(sample.calls) > 1 else ["Rome", "ROME", "Oslo", "OSLO"])


def read(sample, pieces, is_last=True):
    """Return the content and the calls that a reader finds in these pieces of text."""
    functions = {each["function"]["name"]: Function(**each["function"]) for each in TOOLS}
    tool_format = find_tool_format(sample.template or HERMES.template)
    reader = ToolCallReader(ToolParser(tool_format, functions, required=False, parallel=True, has_constraint=False))
    results = [reader.feed(piece, False) for piece in pieces[:-1]] + [reader.feed(pieces[-1], is_last)]
    return "".join(text for text, _ in results), join_tool_calls(delta for _, deltas in results for delta in deltas)


@given(
    sample=st.sampled_from(list(TOOL_SAMPLES.values())),
    before=st.lists(st.sampled_from(["a", " ", "\n", "<", "[", "<tool", " to", "<tool_call>a"]), max_size=3).map(
        "".join
    ),
    after=st.sampled_from(["", "\n", "\nDone. "]),
    piece_length=st.integers(1, 20),
)
def test_what_is_read_does_not_depend_on_where_tokens_end(sample, before, after, piece_length):
    text = before + sample.written + after
    pieces = [text[start : start + piece_length] for start in range(0, len(text), piece_length)]
    assert read(sample, pieces) == read(sample, [text])


@pytest.mark.parametrize("name", TOOL_SAMPLES)
def test_a_reply_that_is_cut_anywhere_has_the_start_of_each_call(name):
    sample = TOOL_SAMPLES[name]
    for end in range(len(sample.written) + 1):
        content, calls = read(sample, [sample.written[:end]])
        assert ">" not in content
        assert not (content and calls)
        for part, (function, arguments) in zip(calls, sample.calls, strict=False):
            assert (part.name, part.arguments) == (function, arguments[: len(part.arguments)])
    assert calls == sample.calls


def test_a_marker_inside_a_string_is_part_of_the_string(hermes):
    written = HERMES.written.replace("é", "</\0tool_call><\0tool_call>")
    assert reply_to(hermes, written)[1] == [
        (name, text.replace("é", "</tool_call><tool_call>")) for name, text in CALLS
    ]


def test_an_added_token_may_stand_in_the_text(tmp_path):
    service = load_chat_model(tmp_path, HERMES.template, added=(*HERMES.tokens, "<b>"))
    assert reply_to(service, f"<b> Wait.\n{HERMES.written}") == ("<b> Wait.", CALLS, "tool_calls")


def test_xml_arguments_take_their_types_from_the_schema(coder):
    cases = {
        "text": ({"type": "string"}, "12", "12"),
        "optional": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        "given": ({"type": ["string", "null"]}, "true", "true"),
        "choice": ({"enum": ["a", "ab"]}, "ab", "ab"),
        "flag": ({"type": "boolean"}, "True", True),
        "list": ({"type": "array", "items": {"$ref": "#/$defs/small"}}, "[1, 2]", [1, 2]),
        "free": ({}, '{"a": 1}', {"a": 1}),
        "words": ({}, "a b", "a b"),
    }
    schema = {"properties": {name: case[0] for name, case in cases.items()}, "$defs": {"small": {"maximum": 5}}}
    written = "".join(f"<parameter={name}>\n{case[1]}\n</parameter>\n" for name, case in cases.items())
    _, ((_, arguments),), _ = reply_to(
        coder, f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>", tools=tool(schema)
    )
    assert json.loads(arguments) == {name: case[2] for name, case in cases.items()}


def test_strict_xml_arguments_are_enforced(coder):
    properties = {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 3},
    }
    schema = {"type": "object", "properties": properties, "required": ["code", "count"]}
    written = "<tool_call>\n<function=f>\n<parameter=code>\nxyz\n</parameter>\n</function>\n</tool_call>"
    _, ((_, arguments),), _ = reply_to(coder, written, tools=tool(schema, strict=True), parallel_tool_calls=False)
    jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "integer", "enum": None}}, "required": None},
        {"properties": {"a": {"type": "int"}}},
        {"properties": {"a": {"$ref": "#/nowhere"}}},
        {"properties": {"a": {"type": "integer", "minimum": 3, "maximum": 2}}, "required": ["a"]},
        {"properties": {"a": {"type": "integer"}}, "required": True},
        {"properties": ["a"], "type": "dict"},
    ],
)
def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(hermes, coder, parameters):
    as_json = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    as_xml = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    for service, written in ((hermes, as_json), (coder, as_xml)):
        assert reply_to(service, written, tools=[*tool(parameters), *TOOLS])[1] == [("f", '{"a": 1}')]


def test_one_bad_schema_leaves_the_others_enforced_and_a_strict_one_is_refused(hermes):
    bad = {"properties": {"a": {"type": "int"}}}
    written = '<tool_call>\n{"name": "time", "arguments": {"a": 1}}\n</tool_call>'
    assert reply_to(hermes, written, tools=[*tool(bad), *TOOLS], parallel_tool_calls=False)[1] == [("time", "{}")]
    (chunk,) = chunks_for(hermes, {"messages": HI, "tools": tool(bad, strict=True)})
    assert (chunk.status, "tools: cannot be enforced" in chunk.data) == (400, True)


def test_a_template_that_fails_on_a_schema_gets_our_instructions(tmp_path):
    needs_a_type = "{% for t in tools or [] %}{{ 'type ' + t.function.parameters.properties.a.type }}{% endfor %}"
    service = load_chat_model(tmp_path, needs_a_type + HERMES.template)
    assert "You can call" not in prompt_for(service, HI, tools=tool({"properties": {"a": {"type": "string"}}}))
    assert '{"a": {}}' in prompt_for(service, HI, tools=tool({"properties": {"a": {}}})).partition("You can call")[2]


def test_our_instructions_survive_a_template_that_keeps_only_the_last_system_message(tmp_path):
    last_system = "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content }}"
    service = load_chat_model(tmp_path, template(None, "{{ m.content if m.role != 'system' }}", last_system))
    systems = [{"role": "system", "content": text} for text in ("First", "Second")]
    assert json.dumps(WEATHER) in prompt_for(service, [*systems, *HI])


def test_a_template_that_knows_no_tools_gets_the_history_as_text(mpt_service):
    prompt = prompt_for(mpt_service, history("Rome", "Oslo"))
    assert 'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>\n<tool' in prompt
    assert "user\n<tool_response>\nOSLO\n</tool_response>\n<tool_response>\nROME\n</tool_response><|im_end|>" in prompt


def test_the_option_overrides_the_format_and_an_unknown_name_is_reported(tmp_path, caplog):
    service = load_sample(tmp_path, TOOL_SAMPLES["taught"], tool_call_parser="qwen3_coder")
    assert "<function=<its name>>" in prompt_for(service, HI)
    assert reply_to(service, QWEN3_CODER.written)[1] == CALLS
    service = load_sample(tmp_path, HERMES, tool_call_parser="pythonic", enable_auto_tool_choice="true")
    assert reply_to(service, HERMES.written)[1] == CALLS
    assert "option.tool_call_parser has no effect as pythonic" in caplog.text
    assert "enable_auto_tool_choice" not in caplog.text


def test_xml_strings_stay_strings_in_a_schema_that_is_open_or_cannot_be_enforced(coder):
    written = "<tool_call>\n<function=f>\n<parameter=zip>\n123\n</parameter>\n</function>\n</tool_call>"
    open_schema = {"properties": {}, "additionalProperties": {"type": "string"}}
    impossible = {"properties": {"zip": {"type": "string"}, "a": False}, "required": ["a"]}
    for tools in (tool(open_schema), tool(open_schema, strict=True), tool(impossible)):
        assert reply_to(coder, written, tools=tools)[1] == [("f", '{"zip": "123"}')]
    assert chunks_for(coder, {"messages": HI, "tools": tool(impossible, strict=True)})[0].status == 400


def test_gpt_oss_may_mention_a_recipient_in_its_answer(tmp_path):
    service = load_sample(tmp_path, TOOL_SAMPLES["gpt-oss"])
    answer = "Write to=functions.weather to call it."
    assert reply_to(service, f"<|channel|>final<|message|>{answer}") == (answer, [], "stop")


def test_a_name_may_be_in_any_script(hermes):
    assert reply_to(
        hermes, "", tools=tool({"properties": {}}, name="मौसम"), tool_choice="required", parallel_tool_calls=False
    )[1] == [("मौसम", "{}")]


def test_a_free_form_tools_text_is_read_back_in_every_format(model):
    service, _ = model
    text = 'say("é\\\\")\n  <end>'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /say.+/ LF /.+/\n%import common.LF"}
    steer(service, service.model_info.chat_prompts.tool_format.write([{"name": "a__b", "arguments": {"input": text}}]))
    tools = [{"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b", "format": grammar}]}]
    (call,) = ask(service, {"input": "Hi", "tools": tools, "temperature": 0, "max_output_tokens": 300})["output"]
    assert (call["namespace"], call["name"], call["input"]) == ("a", "b", text)
