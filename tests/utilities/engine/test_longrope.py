"""With LongRoPE, each token's logits are those of transformers' forward pass over all the tokens before it."""

from functools import partial

import pytest
import torch

from tests.support import driving
from tests.support.checkpoints import LONGROPE_AFTER, write_longrope_phi
from tests.support.driving import (
    ask,
    divergence,
    divergence_token_by_token,
    generate,
    generated_by_transformers,
    in_transformers,
    random_prompt,
    rows_computed,
    token_ids,
)

load = partial(driving.load, dtype="fp32")

TOKENS = random_prompt(120)
LENGTHS = (40, LONGROPE_AFTER - 3, LONGROPE_AFTER, LONGROPE_AFTER + 1)  # short, crossing, at the limit and long


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return write_longrope_phi(tmp_path_factory.mktemp("phi"))


@pytest.fixture(scope="module")
def oracle(phi):
    return in_transformers(phi)


def cached_tokens(service, prompt, new_tokens=1):
    reply = ask(service, {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_one_token_past_the_limit_changes_the_earlier_logits(oracle):
    short, long = oracle(TOKENS[:LONGROPE_AFTER]), oracle(TOKENS[: LONGROPE_AFTER + 1])
    assert divergence(short[-1], long[-2]) > 1e-3


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_each_length_matches_transformers_alone_and_in_a_batch(phi, oracle, backend, prefix_caching):
    options = {"max_rolling_batch_prefill_tokens": 50, "enable_prefix_caching": prefix_caching}
    service = load(phi, attention_backend=backend, **options)
    assert service.spec is not None
    prompts = [TOKENS[:length] for length in LENGTHS]  # so they share a prefix
    assert divergence_token_by_token(oracle, service, prompts, new_tokens=6) < 1e-8
    for prompt in prompts:
        assert divergence_token_by_token(oracle, service, [prompt], new_tokens=6) < 1e-8
    assert service.engine.scheduler.preemptions == 0


def test_sequences_cross_the_limit_behind_a_window_in_a_full_cache(tmp_path, backend):
    folder = write_longrope_phi(tmp_path, sliding_window=9)
    service = load(folder, attention_backend=backend, kv_cache_tokens=128, max_rolling_batch_prefill_tokens=20)
    prompts = [random_prompt(length, seed=length) for length in (60, 30, 62)]
    assert divergence_token_by_token(in_transformers(folder), service, prompts, new_tokens=14) < 1e-8


def test_the_prefix_cache_keeps_short_and_long_pages_apart(phi):
    service = load(phi)
    short, long = TOKENS[:LONGROPE_AFTER], TOKENS
    assert [cached_tokens(service, prompt) for prompt in (short, long, short, long)] == [0, 0, 64, 96]


def test_crossing_reports_the_prompts_own_cached_tokens_and_is_computed_once(phi):
    service = load(phi, speculative_tokens=0)
    cached_tokens(service, TOKENS[:40])
    rows = rows_computed(service)
    assert cached_tokens(service, TOKENS[: LONGROPE_AFTER - 1], new_tokens=4) == 32
    assert rows == [LONGROPE_AFTER - 1 - 32, 1, LONGROPE_AFTER + 1, 1]
    assert cached_tokens(service, TOKENS) == 64


def test_crossing_keeps_the_random_stream(tmp_path):
    """With equal factors the crossing changes no logits, so the reply is that of a model that never crosses."""
    factors = {"type": "longrope", "short_factor": [2.0] * 6, "long_factor": [2.0] * 6, "attention_factor": 1.0}
    crossing = write_longrope_phi(tmp_path / "crossing", rope_scaling=factors)
    never = write_longrope_phi(tmp_path / "never", rope_scaling=factors, original_max_position_embeddings=512)
    parameters = {"temperature": 1.0, "seed": 3, "max_new_tokens": 100, "ignore_eos_token": True}
    actual, expected = (token_ids(generate(load(folder), "xyzzy", **parameters)) for folder in (crossing, never))
    assert actual == expected


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_beams_cross_the_limit_as_in_transformers_without_its_cache(phi, backend, prefix_caching):
    service = load(phi, attention_backend=backend, enable_prefix_caching=prefix_caching)
    prompt, search = "xyzzy" * 13, {"num_beams": 3, "max_new_tokens": 12, "min_new_tokens": 12}
    prompt_ids = service.vocabulary.encode(prompt)
    assert LONGROPE_AFTER - 10 < len(prompt_ids) < LONGROPE_AFTER
    (expected,) = generated_by_transformers(phi, prompt_ids, use_cache=False, **search)
    assert token_ids(generate(service, prompt, **search)) == expected
    assert service.engine.scheduler.pool.free == service.engine.capacity.pages


def test_draft_tokens_stop_at_the_limit(phi, oracle):
    service, prompt = load(phi, speculative_tokens=32), [100] * 50
    rows = rows_computed(service)
    body = {"prompt": prompt, "max_tokens": 40, "temperature": 0, "logit_bias": {100: 100}, "logprobs": 0}
    actual = ask(service, body)["choices"][0]["logprobs"]["token_logprobs"]
    assert rows[:3] == [50, LONGROPE_AFTER - 50, LONGROPE_AFTER + 1]
    assert rows[3] > 1
    expected = [float(oracle([100] * length)[-1].log_softmax(-1)[100]) for length in range(50, 90)]
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_long_prompt_is_scored_with_the_long_frequencies_from_its_start(phi, oracle):
    reply = ask(load(phi), {"prompt": TOKENS, "max_tokens": 1, "echo": True, "logprobs": 0})
    expected = oracle(TOKENS).log_softmax(-1)[torch.arange(len(TOKENS) - 1), TOKENS[1:]].tolist()
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:-1] == pytest.approx(expected, abs=1e-4)
