"""A model whose layers all have a sliding window gives back the pages behind it, and its results do not change."""

from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import write_llama
from tests.support.driving import (
    ask,
    divergence,
    divergence_from,
    generate,
    generated_by_transformers,
    in_transformers,
    load,
    random_prompt,
    rows_computed,
    token_ids,
    trace,
)
from tests.support.kv_cache import load_with_poisoned_pages
from utilities.engine.engine import Engine
from utilities.errors import LoadError

LONG_PROMPT = random_prompt(300)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Its window takes two pages."""
    return write_llama(tmp_path_factory.mktemp("mistral"), model_type="mistral", sliding_window=40)


def load_cramped(folder, **options):
    return load_with_poisoned_pages(load, folder, **{"dtype": "fp32", "kv_cache_tokens": 160, **options})


def cached_tokens(service, prompt):
    reply = ask(service, {"prompt": prompt, "max_tokens": 1})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_sequence_grows_far_beyond_the_cache(tmp_path, backend):
    folder = write_llama(tmp_path, model_type="mistral", sliding_window=9)
    service = load_cramped(folder, attention_backend=backend, kv_cache_tokens=128)
    assert service.engine.capacity.context == 1024
    assert divergence_from(in_transformers(folder), service, [LONG_PROMPT], new_tokens=500) < 1e-8
    assert service.engine.scheduler.pool.free == 4


@pytest.mark.parametrize(("prefill_tokens", "prefix_caching"), [(13, True), (512, False)])
def test_the_logits_are_those_of_an_engine_that_frees_nothing(mistral, backend, prefill_tokens, prefix_caching):
    prompts = [random_prompt(30, seed=1), random_prompt(31, seed=2), LONG_PROMPT, LONG_PROMPT[:200], LONG_PROMPT[:64]]
    roomy = load(mistral, attention_backend=backend, dtype="fp32", enable_prefix_caching=False)
    roomy.engine = Engine(roomy.engine.runner, roomy.vocabulary, replace(roomy.engine.capacity, windows=(None,)), 600)
    options = {"max_rolling_batch_prefill_tokens": prefill_tokens, "enable_prefix_caching": prefix_caching}
    cramped = load_cramped(mistral, attention_backend=backend, **options)
    for (tokens, logits), (same_tokens, same_logits) in zip(
        trace(roomy, prompts, 40), trace(cramped, prompts, 40), strict=True
    ):
        assert tokens == same_tokens
        assert divergence(logits, same_logits) < 1e-8
        if backend == "cpu":
            assert torch.equal(logits, same_logits)
    assert cramped.engine.scheduler.preemptions > 0


def test_long_sequences_run_side_by_side_in_less_than_one_of_them(mistral):
    service = load_cramped(mistral, kv_cache_tokens=256, max_rolling_batch_prefill_tokens=32, speculative_tokens=0)
    rows = rows_computed(service)
    trace(service, [LONG_PROMPT, random_prompt(300, seed=1)], 60)
    assert rows.count(2) > 40
    assert service.engine.scheduler.preemptions == 0


def test_a_prompt_hits_the_prefix_cache_if_its_window_is_there(mistral):
    service = load_cramped(mistral)
    assert [cached_tokens(service, LONG_PROMPT), cached_tokens(service, LONG_PROMPT)] == [0, 288]
    trace(service, [LONG_PROMPT], 1)  # as the caller that sends the next turn
    next_turn = LONG_PROMPT + random_prompt(50, seed=1)
    rows = rows_computed(service)
    assert divergence_from(in_transformers(mistral), service, [next_turn], new_tokens=1) < 1e-8
    assert sum(rows) == len(next_turn) - 288
    assert cached_tokens(service, LONG_PROMPT[:100]) == 0  # five pages cannot keep its start as well


def test_freed_pages_stay_in_the_prefix_cache_while_there_is_room(mistral):
    service = load(mistral, max_rolling_batch_prefill_tokens=32)
    assert [cached_tokens(service, LONG_PROMPT), cached_tokens(service, LONG_PROMPT[:100])] == [0, 96]


def test_beams_match_transformers(mistral):
    service, prompt = load_cramped(mistral, kv_cache_tokens=224), "xyzzy" * 50
    search = {"num_beams": 3, "max_new_tokens": 40, "min_new_tokens": 40}
    (expected,) = generated_by_transformers(mistral, service.vocabulary.encode(prompt), **search)
    assert token_ids(generate(service, prompt, **search)) == expected
    assert service.engine.scheduler.pool.free == 7


def test_a_prompt_is_scored_as_in_transformers(mistral):
    reply = ask(load_cramped(mistral), {"prompt": LONG_PROMPT, "max_tokens": 1, "echo": True, "logprobs": 0})
    logprobs = in_transformers(mistral)(LONG_PROMPT).log_softmax(-1)
    expected = [float(logprobs[position, token]) for position, token in enumerate(LONG_PROMPT[1:])]
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:-1] == pytest.approx(expected, abs=1e-4)


def test_draft_tokens_change_nothing(cpp, mistral):
    parameters = {"logit_bias": {100: 100}, "max_new_tokens": 200}
    service = load_cramped(mistral, kv_cache_tokens=96, speculative_tokens=32)
    rows = rows_computed(service)
    plain = load(mistral, dtype="fp32", speculative_tokens=0)
    assert generate(service, "aaaa", **parameters) == generate(plain, "aaaa", **parameters)
    assert len(rows) < 50


def test_the_cache_must_hold_the_window_and_one_more_page(mistral, caplog):
    assert load(mistral, kv_cache_tokens=96).engine.capacity.context == 1024
    assert "room for only 32 prompt tokens a step" in caplog.text
    assert load(mistral, kv_cache_tokens=64).engine.capacity.context == 64
    with pytest.raises(LoadError, match="sliding window of 40 and one more page"):
        load(mistral, kv_cache_tokens=64, max_model_len=1024)


@pytest.mark.parametrize(("sequences", "pages"), [(20, 20 * (2 + 2 + 1)), (1, 1024 // 32)])
def test_the_default_cache_has_a_window_and_a_chunk_for_each_sequence_or_one_whole(mistral, sequences, pages):
    service = load(mistral, max_rolling_batch_size=sequences, max_rolling_batch_prefill_tokens=64)
    assert service.engine.capacity.pages == pages
