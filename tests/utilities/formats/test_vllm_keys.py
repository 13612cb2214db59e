"""The request keys and options that vLLM has, which people bring with them from LMI."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import write_llama
from tests.support.driving import ask, chunks_for, generate, generated_by_transformers, in_transformers, load, token_ids
from utilities.errors import LoadError

HELLO = [{"role": "user", "content": "Hello"}]
NUMBER = {"type": "integer", "minimum": 10, "maximum": 99}
CONSTRAINTS = [
    ("choice", ["yes", 'no "\\é🦊'], r'yes|no "\\é🦊'),
    ("regex", r"\d{3}-x", r"\d{3}-x"),
    ("json", NUMBER, r"\d\d"),
    ("json", json.dumps(NUMBER), r"\d\d"),
    ("grammar", 'root ::= "a" digit digit\ndigit ::= [0-9]', r"a\d\d"),
    ("grammar", 'start: "b" DIGIT\nDIGIT: /[0-9]/', r"b\d"),
]


def refusal(service, body):
    (chunk,) = chunks_for(service, body)
    assert chunk.status == 400, chunk.data
    return str(chunk.error)


def content(service, **body):
    return ask(service, {"messages": HELLO, "max_tokens": 24, **body})["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("kind", "value", "pattern"), CONSTRAINTS)
def test_every_constraint_holds_in_both_spellings_and_every_format(mpt_service, kind, value, pattern):
    for keys in ({f"guided_{kind}": value}, {"structured_outputs": {kind: value}}):
        completion = ask(mpt_service, {"prompt": "Hello", "max_tokens": 24, **keys})["choices"][0]["text"]
        for text in (content(mpt_service, **keys), completion, generate(mpt_service, "Hi", **keys)["generated_text"]):
            assert re.fullmatch(pattern, text), text


def test_response_format_is_honoured_among_lmis_parameters(mpt_service):
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}
    assert 10 <= int(generate(mpt_service, "Hi", response_format=response_format)["generated_text"]) <= 99
    assert content(mpt_service, structured_outputs={"json_object": True}).startswith("{")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"guided_choice": "yes"}, "guided_choice: should be a list"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice: should be a list"),
        ({"guided_regex": "("}, "guided_regex: cannot be enforced"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar: not valid GBNF"),
        ({"guided_grammar": "nonsense"}, "guided_grammar: cannot be enforced"),
        ({"guided_json": NUMBER, "guided_regex": "a"}, "guided_json and guided_regex"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag: not supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template: not supported"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "only one can be true"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs: a stream"),
        ({"bad_words": [""]}, "bad_words.0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(mpt_service, keys, complaint):
    assert complaint in refusal(mpt_service, {"messages": HELLO, **keys})


def test_ignored_keys_are_also_named_in_the_header_that_sagemaker_returns(mpt_service):
    keys = {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}, "priority": 1}
    (chunk,) = chunks_for(mpt_service, {"messages": HELLO, **keys})
    expected = "ignored_parameters=priority,structured_outputs.whitespace_pattern"
    assert chunk.headers["X-Amzn-SageMaker-Custom-Attributes"] == expected
    (chunk,) = chunks_for(mpt_service, {"inputs": "a", **{f"{number}{'é' * 60}": 1 for number in range(30)}})
    assert re.fullmatch(r"[!-~]{1024}", chunk.headers["X-Amzn-SageMaker-Custom-Attributes"])


def test_a_final_message_goes_on(smollm_service):
    messages = [{"role": "user", "content": "Count to nine."}, {"role": "assistant", "content": "one, two, three,"}]
    body = {"messages": messages, "max_tokens": 4, "temperature": 0}
    assert content(smollm_service, **body, continue_final_message=True) == " four, five,"
    assert content(smollm_service, **body) != " four, five,"


@pytest.mark.parametrize(
    ("keys", "ending"),
    [
        ({}, "Hello<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "Hello<|im_end|>\n"),
        ({"add_generation_prompt": False, "continue_final_message": True}, "Hello"),
    ],
)
def test_a_familys_own_template_ends_where_it_is_asked_to(mpt_service, keys, ending):
    reply = ask(mpt_service, {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 0, **keys})
    assert "".join(next(iter(each.values()))["decoded_token"] for each in reply["prompt_logprobs"][1:]).endswith(ending)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_bad_words_are_banned_as_transformers_bans_their_tokens(smollm, smollm_service, num_beams):
    prompt, words = "Monday, Tuesday,", ["Thursday", "Wednesday, Friday"]
    tokenizer = smollm_service.tokenizer
    banned = [tokenizer.encode(space + word) for word in words for space in ("", " ")]
    options = {"max_new_tokens": 6, "num_beams": num_beams}
    (expected,) = generated_by_transformers(smollm, tokenizer.encode(prompt), bad_words_ids=banned, **options)
    assert token_ids(generate(smollm_service, prompt, bad_words=words, **options)) == expected
    assert "Thursday" in generate(smollm_service, prompt, **options)["generated_text"]


def test_prompt_logprobs_are_transformers_and_leave_the_other_logprobs_alone(tmp_path):
    folder = write_llama(tmp_path)
    service, prompt = load(folder, dtype="fp32"), "My garden is xyz"
    ids = service.tokenizer.encode(prompt)
    expected = in_transformers(folder)(ids).log_softmax(-1)
    (choice,) = ask(service, {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 3, "logprobs": 0})["choices"]
    assert (len(choice["prompt_logprobs"]), choice["prompt_logprobs"][0]) == (len(ids), None)
    assert [len(alternatives) for alternatives in choice["logprobs"]["top_logprobs"]] == [1]
    for token, candidates, row in zip(ids[1:], choice["prompt_logprobs"][1:], expected, strict=False):
        top = row.topk(3).indices.tolist()
        assert list(map(int, candidates)) == list(dict.fromkeys([token, *top]))
        assert [candidates[str(each)]["rank"] for each in top] == [1, 2, 3]
        logprobs = torch.tensor([candidate["logprob"] for candidate in candidates.values()])
        assert torch.allclose(logprobs, row[list(map(int, candidates))], atol=1e-4)


def test_logprobs_among_lmis_parameters_bring_details(mpt_service):
    parameters = {"max_new_tokens": 2, "logprobs": 3, "prompt_logprobs": 1}
    expected = generate(mpt_service, "Hello", max_new_tokens=2, top_n_tokens=3, decoder_input_details=True)
    assert ask(mpt_service, {"inputs": "Hello", "parameters": parameters}) == expected


@pytest.fixture
def with_generation_config(tmp_path, tiny_mpt):
    def write(**config):
        shutil.copytree(tiny_mpt, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        return tmp_path

    return write


def test_a_request_that_samples_takes_what_it_leaves_out_from_the_checkpoint(with_generation_config, caplog):
    folder = with_generation_config(top_k=1, top_p=7, min_p=None)

    def distinct_texts(service, **keys):
        return len({content(service, seed=seed, max_tokens=8, **keys) for seed in range(4)})

    service = load(folder)
    assert (distinct_texts(service), distinct_texts(service, top_k=0)) == (1, 4)
    assert "top_p: should be less than or equal to 1" in caplog.text
    assert distinct_texts(load(folder, generation_config="vllm")) == 4


def test_the_checkpoints_defaults_leave_greedy_requests_and_stated_values_alone(with_generation_config, mpt_service):
    service = load(with_generation_config(temperature=0.01, repetition_penalty=9.0))
    assert generate(service, "Monday") == generate(mpt_service, "Monday")
    body = {"inputs": "a", "parameters": {"temperature": 1, "do_sample": True, "repetition_penalty": 1, "seed": 1}}
    (ours,), (expected,) = (chunks_for(each, body, route="generate") for each in (service, mpt_service))
    assert ours.data == expected.data


TEMPLATE = "{% for message in messages %}é[{{ message.content }}]{% endfor %}"


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_the_option_replaces_the_chat_template(tmp_path, tiny_mpt, mpt_service, encoding):
    if encoding:
        (tmp_path / "own.jinja").write_text(TEMPLATE + "\r\n", encoding)
    service = load(tiny_mpt, model_dir=tmp_path, chat_template="own.jinja" if encoding else TEMPLATE)
    expected = generate(mpt_service, "é[Hello]", max_new_tokens=5)["generated_text"]
    assert content(service, temperature=0, max_tokens=5) == expected.removeprefix(" ")


@pytest.mark.parametrize(("template", "complaint"), [("none.jinja", "cannot be read"), ("{% if %}", "line 1")])
def test_a_bad_chat_template_stops_the_load(tiny_mpt, template, complaint):
    with pytest.raises(LoadError, match=complaint):
        load(tiny_mpt, chat_template=template)


def test_lmis_load_formats_load_and_safetensors_never_reads_a_pickle(tmp_path, tiny_mpt):
    assert load(tiny_mpt, load_format="safetensors").initialized
    pickled = shutil.copytree(tiny_mpt, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tiny_mpt / "model.safetensors"), pickled / "pytorch_model.bin")
    assert load(pickled, load_format="pt").initialized
    with pytest.raises(LoadError, match="load_format asks for safetensors"):
        load(pickled, load_format="runai_streamer")
    with pytest.raises(LoadError, match=r"load_format.*tensorizer"):
        load(tiny_mpt, load_format="tensorizer")
