"""option.speculative_draft_model makes steps fewer, and never changes a reply."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import write_adapter
from tests.support.checkpoints import GPT_SIZES, write_llama, write_model, write_mpt
from tests.support.driving import generate, load, random_prompt, rows_computed, token_ids, trace
from tests.support.ranks import on_threads
from tests.support.saving import edit_json
from tests.support.tools import djl_llm
from utilities.errors import LoadError

PROMPTS = [random_prompt(length, seed=length) for length in (70, 3, 33)]
ENDLESS = {"max_new_tokens": 40, "min_new_tokens": 40}


def altered(source, folder, change):
    write_llama(folder)
    tensors = load_file(source / "model.safetensors")
    save_file({name: change(name, tensor) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(cpp, tmp_path_factory):
    """It is as sure of its tokens as a trained model is."""
    source = write_llama(tmp_path_factory.mktemp("source"))
    return altered(source, tmp_path_factory.mktemp("model"), lambda name, each: each * (4 if "head" in name else 1))


@pytest.fixture(scope="module")
def draft(model, tmp_path_factory):
    torch.manual_seed(0)
    return altered(model, tmp_path_factory.mktemp("draft"), lambda _, each: each * (1 + torch.randn_like(each) / 25))


@pytest.fixture(scope="module")
def plain(model):
    return load(model, speculative_tokens=0)


@pytest.fixture(scope="module")
def drafting(model, draft):
    return load(model, speculative_draft_model=draft)


def assert_same_bits(plain, service, prompts=PROMPTS, new_tokens=40):
    for expected, actual in zip(trace(plain, prompts, new_tokens), trace(service, prompts, new_tokens), strict=True):
        assert expected[0] == actual[0]
        assert torch.equal(expected[1], actual[1])


def counts(service):
    read = service.metrics.registry.get_sample_value
    return read("djl_llm_draft_tokens_total"), read("djl_llm_accepted_draft_tokens_total")


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"temperature": 0.7, "seed": 1},
        {"temperature": 1.0, "top_p": 0.9, "top_k": 20, "seed": 2},
        {"repetition_penalty": 1.5, "presence_penalty": 1.0, "frequency_penalty": 1.0},
        {"temperature": 0.7, "repetition_penalty": 1.2, "seed": 3},
    ],
    ids=str,
)
def test_the_reply_is_the_same_in_fewer_steps(plain, drafting, parameters):
    steps, (proposed, accepted) = rows_computed(drafting), counts(drafting)
    assert generate(drafting, "my garden", **ENDLESS, **parameters) == generate(
        plain, "my garden", **ENDLESS, **parameters
    )
    assert len(steps) < 34
    assert counts(drafting)[0] - proposed > counts(drafting)[1] - accepted > 0  # some guesses were wrong
    pool = drafting.engine.draft_model.kv_cache.pool
    assert pool.free == pool.size


def test_stops_bans_and_grammars_see_each_token_in_turn(plain, drafting):
    tokens = token_ids(generate(plain, "my garden", **ENDLESS))
    for parameters in (
        {"stop_token_ids": [tokens[7]]},
        {"bad_words": [plain.vocabulary.backend.decode(tokens[first : first + 2]) for first in range(1, 19)]},
        {"no_repeat_ngram_size": 1},
        {"grammar": {"type": "regex", "value": "[a-f]{12}"}},
        {"num_beams": 2},
    ):
        expected, actual = (generate(each, "my garden", max_new_tokens=20, **parameters) for each in (plain, drafting))
        assert actual == expected
        assert token_ids(actual) != tokens[:20]


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_cache_tokens": 160}, {"speculative_length": 12}, {"enable_prefix_caching": False}],
    ids=str,
)
def test_the_logits_are_the_same_bits_in_a_batch(model, draft, plain, options):
    service = load(model, speculative_draft_model=draft, **options)
    assert_same_bits(plain, service)
    assert_same_bits(plain, service)  # now from both prefix caches
    assert counts(service)[1] > 40
    assert (service.engine.scheduler.preemptions > 0) == ("kv_cache_tokens" in options)


def test_seeded_requests_that_come_and_go(plain, drafting):
    def reply(service, seed):
        return generate(service, "a" * seed, temperature=0.8, seed=seed, max_new_tokens=5 * seed)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, [drafting] * 9, range(1, 10))) == [reply(plain, seed) for seed in range(1, 10)]


def test_the_same_weights_are_almost_always_right_even_after_a_long_prompt(model):
    service = load(model, speculative_draft_model=model)
    trace(service, [random_prompt(700)], 60)
    proposed, accepted = counts(service)
    assert accepted > max(0.8 * proposed, 30)


def test_a_full_batch_never_runs_the_draft_model(model, draft, monkeypatch):
    service, batches = load(model, speculative_draft_model=draft), []
    monkeypatch.setattr(service.engine.draft_model, "_forward", batches.append)
    trace(service, [random_prompt(5, seed) for seed in range(16)], 10)
    assert not batches


def test_it_backs_off_when_its_guesses_fail(model, plain, tmp_path):
    useless = altered(model, tmp_path, lambda name, each: -each if "head" in name else each)
    service = load(model, speculative_draft_model=useless)
    steps = rows_computed(service)
    assert_same_bits(plain, service, PROMPTS[1:2], 100)
    assert sum(rows > 1 for rows in steps[1:]) < 15


def test_a_short_reply_to_a_long_prompt_is_not_worth_reading_it(model, draft, monkeypatch):
    service, batches = load(model, speculative_draft_model=draft), []
    monkeypatch.setattr(service.engine.draft_model, "_forward", batches.append)
    first = token_ids(generate(service, "z" * 700, max_new_tokens=5))
    assert len(token_ids(generate(service, "z" * 700, max_new_tokens=300, stop_token_ids=first[-1:]))) <= 5
    assert not batches


def test_a_draft_token_that_overflows_does_not_fail_its_request(model, draft, plain):
    service = load(model, speculative_draft_model=draft)
    forward = service.engine.runner.forward
    service.engine.runner.forward = lambda batch: forward(batch) * (torch.nan if len(batch.sampled_rows) > 1 else 1)
    assert generate(service, "my garden", **ENDLESS) == generate(plain, "my garden", **ENDLESS)
    assert counts(service)[0] > 0


def test_doctor_counts_its_weights(model, draft):
    flags = ([], ["-o", f"speculative_draft_model={draft}"])
    alone, both = (
        json.loads(djl_llm("doctor", model, "--json", *each).stdout)["model"]["weight_bytes"] for each in flags
    )
    assert 1.4 * alone < both < 1.6 * alone


def test_a_draft_model_that_fails_is_dropped(model, draft, plain, monkeypatch, caplog):
    service = load(model, speculative_draft_model=draft)
    monkeypatch.setattr(service.engine.draft_model, "_forward", lambda _: 1 / 0)
    assert_same_bits(plain, service)
    assert caplog.text.count("The draft model failed") == 1


@pytest.mark.parametrize("vocab_size", [300, 330])
def test_another_family_with_another_padding_and_fewer_positions(cpp, tmp_path, vocab_size):
    model = write_mpt(tmp_path / "model")
    config = {"model_type": "gpt2", **GPT_SIZES, "n_positions": 80, "vocab_size": vocab_size}
    service = load(model, speculative_draft_model=write_model(tmp_path / "draft", config))
    assert_same_bits(load(model, speculative_tokens=0), service)
    assert counts(service)[0] > 0
    assert not service.engine.draft_model.has_failed


def test_with_an_adapter_in_int4_over_two_ranks(model, draft, tmp_path, monkeypatch):
    options = {"quantize": "int4", "adapters": {"a": write_adapter(tmp_path, model)}}
    replies = []
    for speculation in ({"speculative_tokens": 0}, {"speculative_draft_model": draft}):
        with on_threads(monkeypatch, model, 2, **options, **speculation) as service:
            replies.append([tokens for tokens, _ in trace(service, PROMPTS[1:], 20, ["a", None])])
    assert replies[0] == replies[1]
    assert counts(service)[1] > 0


def test_on_every_back_end(model, draft, plain, any_backend):
    service = load(model, speculative_draft_model=draft, max_model_len=64, **any_backend)
    assert trace(service, PROMPTS[1:2], 8)[0][0] == trace(plain, PROMPTS[1:2], 8)[0][0]
    assert counts(service)[1] > 0


def test_a_package_takes_it_along(model, draft, tmp_path):
    djl_llm("package", model, tmp_path / "package", "-o", f"speculative_draft_model={draft}")
    assert str(draft) not in (tmp_path / "package" / "serving.properties").read_text()
    served = json.loads(djl_llm("generate", tmp_path / "package", "--prompt", "my garden", "--json").stdout)
    assert served == json.loads(djl_llm("generate", model, "--prompt", "my garden", "--json").stdout)
    assert load(model, model_dir=tmp_path / "package", speculative_draft_model="draft").engine.draft_model


def test_one_that_cannot_guess_for_the_model_is_refused(model, tmp_path):
    with pytest.raises(LoadError, match=r"speculative_draft_model: its tokenizer has only \d+% of the model's tokens"):
        load(model, speculative_draft_model=write_mpt(tmp_path / "mpt"))
    with pytest.raises(LoadError, match="speculative_draft_model: it must run on our decoder, but"):
        load(model, speculative_draft_model=write_llama(tmp_path / "other", hidden_act="tanh"))
    edit_json(tmp_path / "other" / "config.json", model_type="gemma4_assistant")
    with pytest.raises(LoadError, match="speculative_draft_model: an assistant, such as Gemma 4's, reads the model's"):
        load(model, speculative_draft_model=tmp_path / "other")
    with pytest.raises(LoadError, match="speculative_draft_model: /no/such/model is not a folder"):
        load(model, speculative_draft_model="/no/such/model")
