import json
import re

import pytest

from handlers import LLM
from tests.support import driving
from tests.support.checkpoints import SMOLLM
from tests.support.hosts import wait_until
from tests.support.tools import ROOT

DAYS = "Monday, Tuesday,"
HELLO = [{"role": "user", "content": "Say hello."}]


@pytest.fixture(scope="module")
def llm(smollm):
    return LLM(smollm, device_id=-1)


def test_generate_is_greedy_and_mirrors_its_argument(llm, smollm_service):
    expected = driving.generate(smollm_service, DAYS, max_new_tokens=5)["generated_text"]
    one = llm.generate(DAYS, max_new_tokens=5)
    assert (one, one.finish_reason) == (expected, "length")
    assert llm.generate([DAYS, DAYS], max_new_tokens=5) == [expected] * 2
    assert [len(set(texts)) for texts in llm.generate([DAYS, "Hi"], max_new_tokens=8, n=3, seed=1)] == [3, 3]
    assert llm.generate([]) == []


def test_chat_and_its_stream_agree(llm):
    reply = llm.chat(HELLO)
    assert (reply.finish_reason, "".join(llm.stream(HELLO))) == ("stop", reply)
    assert "".join(llm.stream(DAYS, stop="Friday")) == llm.generate(DAYS, stop="Friday") == " Wednesday, Thursday, "


def test_chat_returns_tool_calls(llm):
    tool = {"type": "function", "function": {"name": "wave"}}
    (call,) = llm.chat(HELLO, tools=[tool], tool_choice=tool).tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("wave", {})


def test_closing_a_stream_ends_its_generation(llm):
    stream = llm.stream(DAYS, max_new_tokens=8000, ignore_eos_token=True)
    next(stream)
    stream.close()
    wait_until(lambda: llm._service.engine.idle, seconds=5)


def test_more_prompts_than_a_request_may_hold(tiny_mpt):
    assert len(LLM(tiny_mpt, device_id=-1).generate(["a"] * 1100, max_new_tokens=1, n=2)) == 1100


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [({"top_p": 7}, "top_p"), ({"max_new_tokns": 3}, "max_new_tokns"), ({"max_new_tokens": 9000}, "limit is 8192")],
)
def test_a_mistake_raises_at_once(llm, parameters, complaint):
    for call in (llm.generate, llm.stream):
        with pytest.raises(ValueError, match=complaint):
            call(DAYS, **parameters)


def test_results_are_what_a_server_sends(tiny_mpt, mpt_service):
    llm = LLM(tiny_mpt, device_id=-1)
    parameters = {"max_tokens": 4, "temperature": 0, "echo": True}
    (choice,) = driving.ask(mpt_service, {"prompt": DAYS, "logprobs": 2, **parameters})["choices"]
    result = llm.generate(DAYS, logprobs=2, **parameters)
    assert (result, result.logprobs, result.tool_calls) == (choice["text"], choice["logprobs"], [])
    assert "".join(llm.stream(DAYS, **parameters)) == choice["text"]


def test_formatters_are_skipped_with_the_reason(tmp_path, tiny_mpt, caplog):
    hooks = tmp_path / "hooks.py"
    hooks.write_text("from handlers import output_formatter\n@output_formatter\ndef replace(reply): return {'a': 1}")
    expected = LLM(tiny_mpt, device_id=-1).generate(DAYS, max_new_tokens=5)
    assert "formatters are skipped" not in caplog.text
    llm = LLM(tiny_mpt, device_id=-1, formatters=hooks)
    assert "formatters are skipped" in caplog.text
    assert llm.generate(DAYS, max_new_tokens=5) == "".join(llm.stream(DAYS, max_new_tokens=5)) == expected


def test_the_manuals_example_runs(smollm, capsys):
    (example,) = re.findall(
        r"```python\n(from handlers import LLM.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
    )
    exec(example.replace(SMOLLM, str(smollm)), {})  # at the tests' revision
    assert "Paris" in capsys.readouterr().out
