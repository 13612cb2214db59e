"""Thoughts in each format. A random model is steered to write a given text, as far as the grammar lets it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handlers import LLM
from tests.support.chat_formats import (
    CALLS,
    GLM,
    HERMES,
    KIMI_K3,
    MAY_THINK,
    THINK_TOKENS,
    THOUGHT_SAMPLES,
    TOOLS,
    template,
    token_options,
)
from tests.support.driving import ask, chunks_for
from tests.support.scripted import chat_reply, load_chat_model, steer, write_scripted_model
from tests.support.tools import djl_llm, variation
from utilities.formats.chat import CHAT
from utilities.text.reasoning import REASONING_FORMATS, Reasoning, ThoughtReader, detect_reasoning_format

HI = [{"role": "user", "content": "Hi"}]
THOUGHT = "It is <dry>,\n\nnot é."
NUMBER = {"response_format": {"type": "json", "value": {"type": "integer"}}}
CASES = [
    (name, kind) if name == "written by the model" or (kind == "special" and name != "glm") else variation((name, kind))
    for name in THOUGHT_SAMPLES
    for kind in ("special", "added", "spelled")
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def model(request, tmp_path_factory):
    name, kind = request.param
    sample = THOUGHT_SAMPLES[name]
    return load_chat_model(
        tmp_path_factory.mktemp("think"), sample.template, **token_options(sample.tokens, kind)
    ), sample


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return load_chat_model(tmp_path_factory.mktemp("qwen"), MAY_THINK, added=THINK_TOKENS)


def thinks(sample, thought=THOUGHT):
    return sample.before + thought + sample.after


def answers(sample, answer="No."):
    return thinks(sample) + sample.answer_start + answer


def prompt_for(service, messages=HI, **body):
    return CHAT.parse({"messages": messages, **body}, service.model_info, "openai").prompts[0].text


def test_the_thought_comes_apart_and_is_counted(model):
    service, sample = model
    assert chat_reply(service, answers(sample)) == (THOUGHT, "No.", [], "stop")
    assert chat_reply(service, answers(sample), tools=TOOLS) == (THOUGHT, "No.", [], "stop")
    steer(service, answers(sample))
    usage = ask(service, {"messages": HI, "temperature": 0})["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == len(
        service.vocabulary.encode(thinks(sample).rstrip())
    )
    assert usage["completion_tokens"] == len(service.vocabulary.encode(answers(sample))) + 1


def test_a_model_that_may_think_need_not(model):
    service, sample = model
    if sample.before:
        assert chat_reply(service, sample.answer_start + "No.") == ("", "No.", [], "stop")
        assert chat_reply(service, sample.answer_start + "12", **NUMBER) == ("", "12", [], "stop")
        assert chat_reply(service, sample.call.written, tools=TOOLS)[2] == sample.call.calls
    else:  # the thought is open, so all that it writes is in it
        assert chat_reply(service, "No.") == ("No.", "", [], "stop")


def test_a_schema_and_a_required_call_bind_only_after_the_thought(model):
    service, sample = model
    assert chat_reply(service, answers(sample, "12"), **NUMBER) == (THOUGHT, "12", [], "stop")
    thought, content, _, _ = chat_reply(service, answers(sample), structured_outputs={"choice": ["yes"]})
    assert (thought, content) == (THOUGHT, "yes")
    assert chat_reply(service, answers(sample), tools=TOOLS, tool_choice=TOOLS[1]) == (
        THOUGHT,
        "",
        CALLS[1:],
        "tool_calls",
    )


def test_a_call_that_is_drafted_in_the_thought_is_no_call(model):
    service, sample = model
    draft = sample.call.written.replace("weather", "nuke")
    assert chat_reply(service, thinks(sample, draft) + sample.answer_start + "No.", tools=TOOLS) == (
        draft,
        "No.",
        [],
        "stop",
    )
    both = thinks(sample, draft) + sample.call.written
    assert chat_reply(service, both, tools=TOOLS, max_tokens=900) == (draft, "", sample.call.calls, "tool_calls")


def test_a_reply_may_end_with_calls_in_a_thought_that_is_never_closed(model):
    service, sample = model
    written = f"{sample.before}Hm.\n{sample.call.written}"
    assert chat_reply(service, written, tools=TOOLS) == ("Hm.", "", sample.call.calls, "tool_calls")


def test_only_the_valid_calls_at_the_end_of_an_open_thought_count(qwen):
    call = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    drafts = f"Use <tool_call>, as in\n{call}\nor {call.replace('time', 'nuke')}"
    assert chat_reply(qwen, f"<think>{drafts}\n{call}\n", tools=TOOLS) == (drafts, "", CALLS[1:], "tool_calls")
    assert chat_reply(qwen, f"<think>{call}\n</think>\n\nNo.", tools=TOOLS) == (call, "No.", [], "stop")
    length = len(qwen.vocabulary.encode(f"<think>{call}"))
    assert chat_reply(qwen, f"<think>{call}", tools=TOOLS, max_tokens=length) == (call, "", [], "length")
    for invalid in (call.replace("time", "nuke"), call.replace("{}", '{"a": 1}'), call.replace("{}", "{"), f"{call}."):
        length = len(qwen.vocabulary.encode(f"<think>{invalid}"))
        thought, *rest = chat_reply(qwen, f"<think>{invalid}", tools=TOOLS, max_tokens=length + 1)
        assert (thought[: len(invalid)], rest) == (invalid, ["", [], "length"])


def test_the_tags_around_an_answer_after_a_thought_are_not_content(tmp_path):
    service = load_chat_model(tmp_path, template(None, tools="{# Use <think></think> and <response></response> #}"))
    for answer in ("No.", "<response>a</response> b", "a </resp"):
        assert chat_reply(service, f"<think>Dry.</think><response>{answer}</response>\n")[:2] == ("Dry.", answer)
    assert chat_reply(service, "<think>Dry.</think>No.</response>")[1] == "No.</response>"
    tagged = "<response>No.</response>"
    assert chat_reply(service, tagged)[1] == tagged
    assert chat_reply(service, f"<think>Dry.</think>{tagged}", structured_outputs={"choice": [tagged]})[1] == tagged


@pytest.mark.parametrize(
    "written",
    [
        "<seed:think>Hm.</seed:think>No.",
        "<mm:think>Hm.</mm:think>No.",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>No.<|END_RESPONSE|>",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_TEXT|>No.<|END_TEXT|>",
        "<|think|>Hm.<|end|><|begin|>assistant<|content|>No.<|end|>",
        "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>No.<|end_message|>",
        "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nNo.[END FINAL RESPONSE]",
    ],
)
def test_the_markup_that_a_template_shows_counts_for_more_than_unused_tokens(written):
    thought_format = detect_reasoning_format(written, THINK_TOKENS)
    assert ThoughtReader(Reasoning(thought_format)).feed(written, is_last=True) == ("Hm.", "No.")
    assert thought_format.forced_closing == re.search(r"Hm\.\n?(.*?)\n?No", written)[1]


def test_a_budget_ends_the_thought(model):
    service, sample = model
    budget = len(service.vocabulary.encode(sample.before + "It is"))
    thought, content, _, _ = chat_reply(service, sample.before + "It is\0Yes.", thinking_token_budget=budget)
    assert (thought, content) == ("It is", "Yes.")
    thought, content, _, _ = chat_reply(service, sample.before + "It is\00012", thinking_token_budget=budget, **NUMBER)
    assert (thought, content) == ("It is", "12")


def test_a_budget_waits_for_the_end_of_a_character(qwen):
    assert chat_reply(qwen, "<think>é12", thinking_token_budget=2, **NUMBER)[:2] == ("é", "12")


def test_a_budget_holds_under_speculation(qwen):
    looping = "<think>" + "ab" * 40
    before = qwen.engine.scheduler.draft_tokens.accepted
    for budget in range(20, 27):
        assert chat_reply(qwen, looping, thinking_token_budget=budget)[0] == ("ab" * 40)[: budget - 1]
    assert qwen.engine.scheduler.draft_tokens.accepted > before


def test_a_reply_that_is_cut_at_any_token_has_the_start_of_each_part(model):
    service, sample = model
    for length in range(1, len(service.vocabulary.encode(answers(sample))) + 1):
        steer(service, answers(sample))
        message = ask(service, {"messages": HI, "temperature": 0, "max_tokens": length})["choices"][0]["message"]
        thought, content = message.get("reasoning_content", ""), message["content"]
        # The first few characters of a marker that is spelled out cannot be told from text.
        assert THOUGHT.startswith(thought) or (
            sample.after.startswith(thought.removeprefix(THOUGHT)) and ">" not in thought[len(THOUGHT) :]
        )
        assert "No.".startswith(content) or (content[0] in "<[" and ">" not in content)
    assert (thought, content) == (THOUGHT, "No.")


def test_stop_strings_apply_only_to_the_answer(qwen):
    assert chat_reply(qwen, "<think>a.b</think>c.d", stop=".") == ("a.b", "c", [], "stop")


def test_the_effort_reaches_the_template_or_limits_the_thought(qwen, tmp_path):
    assert prompt_for(qwen, reasoning_effort="none").endswith("<think></think>\n\n")
    assert prompt_for(qwen, reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}).endswith(":")
    assert len(chat_reply(qwen, "<think>" + "a" * 300, reasoning_effort="minimal")[0]) == 255
    assert len(chat_reply(qwen, "<think>" + "a" * 300, reasoning_effort="high")[0]) == 300

    sample = THOUGHT_SAMPLES["gpt-oss"]
    service = load_chat_model(tmp_path, sample.template, special=sample.tokens)
    assert prompt_for(service, reasoning_effort="minimal").startswith("low")
    assert len(chat_reply(service, sample.before + "a" * 300, reasoning_effort="minimal")[0]) == 300
    assert chat_reply(service, sample.before + "No.", reasoning_effort="none")[:2] == ("", "No.")


def test_gpt_oss_may_think_twice_and_announce_a_call(tmp_path):
    sample = THOUGHT_SAMPLES["gpt-oss"]
    service = load_chat_model(tmp_path, sample.template, special=sample.tokens)
    assert chat_reply(service, thinks(sample, "A.") + answers(sample))[:2] == (f"A.{THOUGHT}", "No.")
    announced = f"{thinks(sample)}<|channel|>commentary<|message|>Wait.{sample.after}{sample.call.written}"
    assert chat_reply(service, announced, tools=TOOLS) == (THOUGHT, "Wait.", CALLS[:1], "tool_calls")


def test_a_call_or_a_schema_may_follow_the_closing_at_once(tmp_path):
    service = load_chat_model(tmp_path, GLM.template, added=(*THINK_TOKENS, *GLM.tokens))
    assert chat_reply(service, f"<think>Hm.</think>{GLM.written}", tools=TOOLS) == ("Hm.", "", CALLS, "tool_calls")
    steer(service, "<think></think>1")
    assert ask(service, {"messages": HI, "temperature": 0, **NUMBER})["usage"]["completion_tokens"] == 4


def test_kimi_k3_has_the_same_tokens_around_each_part_of_its_reply(tmp_path):
    source = KIMI_K3.template.replace("assistant:", "<|open|>think<|sep|>")
    service = load_chat_model(tmp_path, source, special=KIMI_K3.tokens)
    answer = "Hm.<|close|>think<|sep|><|open|>response<|sep|>Wait.<|close|>response<|sep|>"
    written = f"{answer}{KIMI_K3.written}<|close|>message<|sep|>"
    assert chat_reply(service, written, tools=TOOLS) == ("Hm.", "Wait.", CALLS, "tool_calls")


def test_a_past_thought_reaches_the_template_under_its_own_key(model):
    service, sample = model
    call = {"id": "1", "function": {"name": "time", "arguments": "{}"}}
    turn = {"role": "assistant", "reasoning": "Hmm.", "tool_calls": [call]}
    reads_thoughts = "m.reasoning_content" in sample.template or "m.thinking" in sample.template
    assert ("Hmm." in prompt_for(service, [*HI, turn], tools=TOOLS)) == reads_thoughts


def test_a_message_that_is_continued_may_be_in_its_thought(qwen):
    def continuing(start, text):
        return chat_reply(
            qwen, text, messages=[*HI, {"role": "assistant", "content": start}], continue_final_message=True
        )

    assert continuing("<think>It", " is.</think>No.")[:2] == (" is.", "No.")
    assert continuing("Use", "<think>.")[:2] == ("", "<think>.")


def test_the_option_overrides_what_is_detected(tmp_path):
    written = "<think>\nHm.\n</think>\n\nNo."
    off = load_chat_model(tmp_path, MAY_THINK, added=THINK_TOKENS, reasoning_parser="none")
    assert chat_reply(off, written)[:2] == ("", written)
    assert chat_reply(load_chat_model(tmp_path, HERMES.template), written)[:2] == ("", written)
    assert chat_reply(load_chat_model(tmp_path, HERMES.template, reasoning_parser="qwen3"), written)[:2] == (
        "Hm.",
        "No.",
    )
    assert chat_reply(load_chat_model(tmp_path, HERMES.template, added=THINK_TOKENS), written)[:2] == ("Hm.", "No.")


def test_a_raw_prompt_keeps_its_thought(qwen):
    steer(qwen, "<think>a</think>b")
    assert ask(qwen, {"prompt": "Hi", "temperature": 0})["choices"][0]["text"] == "<think>a</think>b"


def test_an_effort_is_reported_by_a_model_that_cannot_think(mpt_service):
    for effort, reported in (("high", "reasoning_effort"), ("none", None)):
        (chunk,) = chunks_for(mpt_service, {"messages": HI, "max_tokens": 1, "reasoning_effort": effort})
        assert chunk.headers.get("X-Ignored-Parameters") == reported


def test_callers_in_process_get_the_thought_apart(tmp_path):
    model = write_scripted_model(tmp_path, "{# </think> #}{{ messages[0].content }}", {2: "<think>Hm.</think>No."})
    reply = LLM(model).chat(HI)
    assert (reply, reply.reasoning_content) == ("No.", "Hm.")
    assert djl_llm("generate", model, "--prompt", "Hi").stdout == "No.\n"
    assert '"reasoning_content": "Hm."' in djl_llm("generate", model, "--prompt", "Hi", "--json").stdout


@given(
    data=st.data(),
    thought_format=st.sampled_from(REASONING_FORMATS),
    is_open=st.booleans(),
    piece_length=st.integers(1, 9),
)
def test_what_is_read_does_not_depend_on_where_tokens_end(data, thought_format, is_open, piece_length):
    text = "".join(
        data.draw(
            st.lists(st.sampled_from(["a", " ", "\n", "<", "</th", *thought_format.markers]), min_size=1, max_size=7)
        )
    )

    def read(pieces):
        reader = ThoughtReader(Reasoning(thought_format, is_open))
        results = [reader.feed(piece, is_last=number == len(pieces)) for number, piece in enumerate(pieces, 1)]
        return ["".join(parts) for parts in zip(*results, strict=True)]

    assert read([text[start : start + piece_length] for start in range(0, len(text), piece_length)]) == read([text])


def test_a_budget_that_runs_out_inside_the_closing_lets_it_finish(model):
    service, sample = model
    first, last = (len(service.vocabulary.encode(text)) for text in (sample.before + THOUGHT, thinks(sample)))
    for budget in range(first + 2, last):
        assert chat_reply(service, answers(sample, "12"), thinking_token_budget=budget, **NUMBER)[:2] == (THOUGHT, "12")
