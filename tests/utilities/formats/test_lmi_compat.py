"""`option.lmi_compat`: the streams, defaults and formatter arguments of LMI's vLLM handler."""

import json

import pytest

from tests.support.adapters import write_adapter
from tests.support.driving import ask, chunks_for, generate, load
from utilities.formatters.hooks import Formatters

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}
GREEDY = {"max_new_tokens": 3, "do_sample": False}
STAMP = """
import json
from handlers import output_formatter

@output_formatter
def stamp(output):
    if hasattr(output, "model_dump"):
        output.stamp = "{name}"
        return output
    if output.strip() == "data: [DONE]":
        return output
    return json.loads(output.removeprefix("data: ")) | {{"stamp": "{name}"}}
"""


@pytest.fixture(scope="module")
def lmi(tiny_mpt):
    return load(tiny_mpt, lmi_compat=True, output_formatter="jsonlines")


@pytest.fixture
def with_formatters(lmi, monkeypatch):
    return lambda **formatters: monkeypatch.setattr(lmi, "formatters", Formatters(**formatters)) or lmi


def lines(service, body):
    chunks = chunks_for(service, body | {"stream": True})
    assert chunks[0].headers["Content-Type"] == "application/jsonlines"
    return "".join(chunk.data for chunk in chunks).splitlines()


def test_openais_streams_are_bare_json_lines_and_plain_requests_stay_plain(tiny_mpt, lmi):
    for service in (lmi, load(tiny_mpt, lmi_compat=True)):
        deltas = [json.loads(line)["choices"][0]["delta"] for line in lines(service, CHAT)]
        expected = ask(service, CHAT)["choices"][0]["message"]["content"]
        assert "".join(delta.get("content", "") for delta in deltas) == expected
        assert list(ask(service, {"inputs": "Monday"})) == ["generated_text"]


def test_an_inputs_stream_has_lmis_keys(lmi, mpt_service):
    expected = generate(mpt_service, "Monday", **GREEDY)
    *others, last = map(json.loads, lines(lmi, {"inputs": "Monday", "parameters": GREEDY | {"details": True}}))
    tokens = [
        {"id": token["id"], "text": token["text"], "logprob": token["log_prob"]}
        for token in expected["details"]["tokens"]
    ]
    assert others == [{"index": 0, "token": token, "generated_text": None, "details": None} for token in tokens[:2]]
    prompt_length = len(lmi.tokenizer.encode("Monday"))
    details = {"finish_reason": "length", "generated_tokens": 3, "seed": None, "input_length": prompt_length}
    assert last == {"index": 0, "token": tokens[2], "generated_text": expected["generated_text"], "details": details}

    whole = generate(lmi, "Monday is", decoder_input_details=True, **GREEDY)["details"]
    assert whole.keys() == {"finish_reason", "generated_tokens", "seed", "prefill", "tokens"}
    assert [token["id"] for token in whole["prefill"]] == lmi.tokenizer.encode("Monday is")[1:]


def test_a_bare_inputs_body_samples(lmi, mpt_service):
    assert (
        generate(lmi, "a", seed=1)["generated_text"]
        == generate(mpt_service, "a", seed=1, do_sample=True)["generated_text"]
    )
    assert generate(lmi, "a", seed=1)["generated_text"] != generate(mpt_service, "a", seed=1)["generated_text"]


def test_an_output_formatter_reads_attributes_even_without_the_option(mpt_service, monkeypatch):
    def read(reply):
        message = reply.choices[0].message
        assert (message.tool_calls, hasattr(reply.choices[0], "text")) == ([], False)
        assert json.loads(reply.model_dump_json()) == reply.model_dump() == reply
        return {"answer": message.content, "tokens": reply["usage"].completion_tokens}

    expected = ask(mpt_service, CHAT)["choices"][0]["message"]["content"]
    monkeypatch.setattr(mpt_service, "formatters", Formatters(for_output=read))
    assert ask(mpt_service, CHAT) == {"answer": expected, "tokens": 3}


def test_an_output_formatter_gets_a_completion_for_inputs_and_events_for_a_stream(with_formatters, mpt_service):
    body, expected = {"inputs": "Monday", "parameters": GREEDY}, generate(mpt_service, "Monday", **GREEDY)
    service = with_formatters(for_output=lambda reply: {"text": reply.choices[0].text})
    assert ask(service, body) == {"text": expected["generated_text"]}

    chunks = chunks_for(with_formatters(for_output=lambda event: event), body | {"stream": True})
    *events, end = "".join(chunk.data for chunk in chunks).removesuffix("\n\n\n").split("\n\n\n")
    texts = [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events]
    assert ("".join(texts), events[0][:7], end) == (expected["generated_text"], "data: {", "data: [DONE]")


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_mpt):
    folders = {name: write_adapter(tmp_path_factory.mktemp(name), tiny_mpt, target_modules=["Wqkv"]) for name in "ab"}
    (folders["a"] / "model.py").write_text(STAMP.format(name="a"))
    return folders


def test_an_adapters_own_formatter_replaces_the_models(tmp_path, tiny_mpt, adapters):
    (tmp_path / "model.py").write_text(STAMP.format(name="base"))
    service = load(tiny_mpt, lmi_compat=True, adapters=adapters, model_dir=tmp_path, trust_remote_code=True)
    for keys, stamp in [({"adapters": "a"}, "a"), ({"model": "a"}, "a"), ({"adapters": "b"}, "base"), ({}, "base")]:
        assert ask(service, CHAT | keys)["stamp"] == stamp
        assert json.loads(lines(service, CHAT | keys)[0])["stamp"] == stamp


def test_no_stored_response_bypasses_an_adapters_own_formatter(tiny_mpt, adapters):
    service = load(tiny_mpt, lmi_compat=True, adapters=adapters, trust_remote_code=True)
    compaction = [{"role": "user", "content": "Hi"}, {"type": "compaction_trigger"}]
    for keys, status in [({"adapters": "a"}, 403), ({"model": "a"}, 403), ({"model": "b"}, 200), ({}, 200)]:
        body = {"input": "Hi", "max_output_tokens": 2, **keys}
        (retrieved,) = chunks_for(service, {"requestType": "GET_RESPONSE", "response_id": ask(service, body)["id"]})
        (compacted,) = chunks_for(service, body | {"input": compaction})
        assert (retrieved.status, compacted.status) == (status, status), keys


def test_an_input_formatter_need_not_pass_the_adapter_on(tiny_mpt, adapters):
    service = load(tiny_mpt, lmi_compat=True, adapters=adapters, trust_remote_code=True)
    body = {"inputs": "Monday", "parameters": GREEDY | {"details": True}}
    adapted, base = ask(service, body | {"adapters": "b"}), ask(service, body)
    service.formatters = Formatters(for_input=lambda _: body)
    assert ask(service, {"adapters": "b"}) == adapted != base


def test_without_the_option_an_adapters_code_is_reported_and_not_run(tiny_mpt, adapters, caplog):
    assert "stamp" not in ask(load(tiny_mpt, adapters=adapters), CHAT | {"adapters": "a"})
    assert "model.py is not run. Set option.lmi_compat=true" in caplog.text
