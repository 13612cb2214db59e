"""What a conversation becomes before the model sees it."""

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import write_llama, write_model
from tests.support.driving import ask, chunks_for, load
from tests.support.scripted import events_in
from utilities.formats.chat import CHAT
from utilities.serving.request_building import build_requests

DIALOG = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]
NEOX = {
    "model_type": "gpt_neox",
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "intermediate_size": 8,
}


def parse_chat(service, messages=DIALOG, **body):
    return CHAT.parse({"messages": messages, **body}, service.model_info, "invocations")


def prompt_ids(service, **body):
    return list(build_requests(parse_chat(service, **body), service.model_info, 1024, ())[0].prompt)


def with_template(folder, template):
    (write_llama(folder) / "chat_template.jinja").write_text(template)
    return load(folder)


def test_the_checkpoints_template_gives_transformers_tokens(smollm, smollm_service):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    expected = tokenizer.apply_chat_template(DIALOG, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert prompt_ids(smollm_service) == expected


def test_each_family_has_a_default(tmp_path, mpt_service):
    llama, neox = load(write_llama(tmp_path / "llama")), load(write_model(tmp_path / "neox", NEOX))
    assert parse_chat(mpt_service, DIALOG[:2]).prompts[0].text == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert parse_chat(llama).prompts[0].text == (
        "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello </s><s>[INST] Why? [/INST]"
    )
    assert prompt_ids(llama, messages=DIALOG[1:2]).count(1) == 1  # one BOS
    assert parse_chat(neox).prompts[0].text == "Be brief.\n<human>: Hi\n<bot>: Hello\n<human>: Why?\n<bot>:"
    assert "\n<human>:" in parse_chat(neox).parameters.stop_sequences


def test_content_parts_and_the_developer_role(mpt_service):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert prompt_ids(mpt_service, messages=[{"role": "developer", "content": parts}]) == prompt_ids(
        mpt_service, messages=[{"role": "system", "content": "a\nb"}]
    )


def test_a_template_gets_its_variables_and_may_refuse(tmp_path):
    source = "{{ raise_exception('no mood') if not mood }}{{ mood }}{{ messages[0].content }}"
    service = with_template(tmp_path, source)
    assert parse_chat(service, DIALOG[1:2], chat_template_kwargs={"mood": "calm"}).prompts[0].text == "calmHi"
    for body, complaint in [({}, "no mood"), ({"chat_template_kwargs": {"chat_template": "x"}}, "not a variable")]:
        (chunk,) = chunks_for(service, {"messages": DIALOG, **body})
        assert (chunk.status, complaint in chunk.data) == (400, True)


def test_logprobs_spell_each_token_and_keep_its_bytes(tmp_path, smollm_service):
    foxes = {"messages": DIALOG, "logprobs": True, "response_format": {"type": "regex", "value": "🦊 a 🦊"}}
    for service in (smollm_service, load(write_llama(tmp_path))):
        (choice,) = ask(service, foxes)["choices"]
        spelled = b"".join(bytes(token["bytes"]) for token in choice["logprobs"]["content"][:-1])
        assert spelled.decode() == choice["message"]["content"] == "🦊 a 🦊"


@pytest.mark.parametrize("echo", [{"return_full_text": True}, {"echo": True}])
def test_the_reply_never_holds_the_prompt(tiny_mpt, echo):
    (chunk,) = chunks_for(load(tiny_mpt, return_full_text=True), {"messages": DIALOG, "max_tokens": 2, **echo})
    assert "Be brief" not in chunk.data
    assert chunk.headers["X-Ignored-Parameters"] == next(iter(echo))


def test_a_reply_has_the_keys_that_openais_specification_requires(mpt_service):
    (choice,) = ask(mpt_service, {"messages": DIALOG, "max_tokens": 1, "logprobs": True})["choices"]
    assert (choice["message"]["refusal"], choice["logprobs"]["refusal"]) == (None, None)


def test_text_offsets_point_at_each_tokens_text(tmp_path, smollm_service):
    prompt = "A 🦊 ate 鱼 today"
    body = {
        "prompt": prompt,
        "echo": True,
        "logprobs": 0,
        "guided_regex": " 🦊 a é b",
        "temperature": 0,
        "max_tokens": 30,
    }
    for service in (smollm_service, load(write_llama(tmp_path))):
        (choice,) = ask(service, body)["choices"]
        tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
        assert choice["text"] == f"{prompt} 🦊 a é b"
        words = [(token, offset) for token, offset in zip(tokens, offsets, strict=True) if token.strip().isalpha()]
        assert len(words) >= 4
        assert all(choice["text"].startswith(token, offset) for token, offset in words)
        streamed = [event["choices"][0] for event in events_in(chunks_for(service, body | {"stream": True}))]
        assert [offset for part in streamed for offset in part["logprobs"]["text_offset"]] == offsets
