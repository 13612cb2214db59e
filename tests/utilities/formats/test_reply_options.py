"""The options that override a reply's shape, and the parameters that TGI brought."""

import json

import pytest
import torch

from tests.support.checkpoints import write_llama
from tests.support.driving import ask, chunks_for, fail_at_step, generate, in_transformers, load, token_ids
from tests.support.tools import SUPPORT
from utilities.errors import LoadError

BODY = {"inputs": "Monday", "parameters": {"max_new_tokens": 3}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


@pytest.mark.parametrize(
    ("options", "body", "content_type", "beginning"),
    [
        ({"reply_shape": "list"}, BODY, "application/json", '[{"generated_text": '),
        ({"reply_shape": "object", "tgi_compat": True}, BODY, "application/json", '{"generated_text": '),
        ({"return_full_text": True}, BODY, "application/json", '{"generated_text": "Monday'),
        ({"return_full_text": True}, {"text_inputs": "Monday"}, "application/json", '[[{"generated_text": "Monday'),
        ({"output_formatter": "sse"}, BODY | {"stream": True}, "text/event-stream", 'data: {"token": '),
        ({"output_formatter": "jsonlines"}, BODY, "application/jsonlines", '{"token": '),
        ({"output_formatter": "jsonlines"}, BODY | {"stream": False}, "application/json", '{"generated_text": '),
        ({"output_formatter": "json"}, BODY | {"stream": True}, "application/json", '{"generated_text": '),
        ({"output_formatter": "jsonlines"}, CHAT | {"stream": True}, "application/jsonlines", '{"id": "chatcmpl-'),
        ({"tgi_compat": True}, BODY | {"stream": True}, "text/event-stream", 'data: {"index": 1'),
    ],
)
def test_an_option_overrides_the_shape(tiny_mpt, options, body, content_type, beginning):
    chunks = chunks_for(load(tiny_mpt, **options), body)
    assert (chunks[0].headers["Content-Type"], chunks[0].data[: len(beginning)]) == (content_type, beginning)
    assert "[DONE]" not in chunks[-1].data


def test_prefill_has_transformers_log_probabilities_across_chunks_and_preemption(tmp_path, backend):
    folder, prompt = write_llama(tmp_path), "xyzzy " * 30
    limits = {"max_rolling_batch_prefill_tokens": 100, "max_rolling_batch_size": 2, "kv_cache_tokens": 384}
    service = load(folder, attention_backend=backend, dtype="fp32", **limits)
    parameters = {"max_new_tokens": 20, "ignore_eos_token": True}
    replies = generate(service, [prompt] * 3, decoder_input_details=True, **parameters)
    ids = service.tokenizer.encode(prompt)
    expected = in_transformers(folder)(ids).log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]].tolist()
    assert service.engine.scheduler.preemptions
    for reply in replies:
        first, *others = prefill = reply["details"]["prefill"]
        assert ([token["id"] for token in prefill], first["log_prob"]) == (ids, None)
        assert [token["log_prob"] for token in others] == pytest.approx(expected, abs=1e-4)
        assert token_ids(reply) == token_ids(generate(service, prompt, **parameters))


def test_truncate_keeps_the_bos_and_the_end_of_any_prompt(tmp_path):
    service = load(write_llama(tmp_path))
    prefill = generate(service, "z" * 10**6 + "xy", truncate=4, decoder_input_details=True)["details"]["prefill"]
    assert service.tokenizer.convert_ids_to_tokens([token["id"] for token in prefill]) == ["<s>", "z", "x", "y"]


def test_best_of_returns_the_likeliest_and_bills_them_all(mpt_service):
    body = {"prompt": "Monday", "seed": 1, "max_tokens": 4, "logprobs": 0, "ignore_eos": True}
    every, best = ask(mpt_service, body | {"n": 5}), ask(mpt_service, body | {"best_of": 5, "n": 2})
    ranked = sorted(every["choices"], key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    assert [choice["logprobs"] for choice in best["choices"]] == [choice["logprobs"] for choice in ranked[:2]]
    assert best["usage"]["total_tokens"] == every["usage"]["total_tokens"]


def test_unseeded_prompts_of_a_tgi_batch_draw_apart(tiny_mpt):
    body = {"inputs": ["Monday"] * 3, "parameters": {"do_sample": True, "max_new_tokens": 8, "ignore_eos": True}}
    assert len({tuple(token_ids(reply)) for reply in ask(load(tiny_mpt, tgi_compat=True), body)}) == 3


def test_completions_keep_parts_of_characters_apart(smollm_service):
    (choice,) = ask(smollm_service, {"prompt": "Hi 🦊", "max_tokens": 1, "echo": True, "logprobs": 2})["choices"]
    assert min(map(len, choice["logprobs"]["top_logprobs"][1:])) >= 2
    assert choice["logprobs"]["tokens"][-2] == r"bytes:\x8a"


def test_tgi_keeps_the_stop_text_and_lmi_does_not(smollm, smollm_service):
    body = {"inputs": "Monday, Tuesday,", "parameters": {"stop": ["Thursday"]}}
    assert ask(smollm_service, body)["generated_text"] == " Wednesday, "
    assert ask(load(smollm, tgi_compat=True), body)[0]["generated_text"] == " Wednesday, Thursday"


@pytest.mark.parametrize(("body", "key"), [(CHAT, "message"), (BODY, "error_type")])
def test_a_fault_in_a_stream_is_its_formats_error_event(tiny_mpt, body, key):
    service = load(tiny_mpt, tgi_compat=True)
    fail_at_step(service, 2)
    last = chunks_for(service, body | {"stream": True, "seed": 1})[-1].data
    event = json.loads(last.removeprefix("data: "))
    assert last.endswith("\n\n")
    assert key in event or key in event["error"]


def test_a_checkpoints_model_py_is_not_run(tmp_path):
    (write_llama(tmp_path) / "model.py").write_text((SUPPORT / "formatted_model.py").read_text())
    assert "signed" not in ask(load(tmp_path), BODY)
    assert "signed" in ask(load(tmp_path, model_dir=tmp_path), BODY)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("@output_formatter\ndef old(request_output: 'RequestOutput'): ...", "rolling-batch form"),
        ("@output_formatter\ndef older(token, first_token, last_token): ...", "rolling-batch form"),
        ("", "no @input_formatter"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_formatters_that_cannot_work_stop_the_load(tmp_path, tiny_mpt, source, complaint):
    (tmp_path / "hooks.py").write_text(f"from handlers import output_formatter\n{source}")
    with pytest.raises(LoadError, match=complaint):
        load(tiny_mpt, formatters=tmp_path / "hooks.py")
