import shutil

import pytest
import torch

from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_llama
from tests.support.driving import ask, chunks_for, fail_at_step, load, random_prompt, rows_computed, trace

SHARED = random_prompt(100)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), torch.bfloat16)


def complete(service, prompt, **parameters):
    reply = ask(service, {"prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 0, **parameters})
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def cached(service, prompt, **parameters):
    return complete(service, prompt, **parameters)[1]


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_the_logits_are_the_same_bits_with_and_without(cpp, llama, quantize):
    prompts = [SHARED[:length] + random_prompt(extra, seed=length) for length, extra in [(100, 9), (64, 0), (70, 40)]]
    expected = trace(load(llama, quantize=quantize, enable_prefix_caching=False), prompts, 40)
    service = load(llama, quantize=quantize, max_rolling_batch_prefill_tokens=50)
    for _ in ("sharing as they go", "from the cache"):
        for (tokens, logits), (same_tokens, same_logits) in zip(expected, trace(service, prompts, 40), strict=True):
            assert tokens == same_tokens
            assert torch.equal(logits, same_logits)
    assert service.engine.scheduler.pool.kept


def test_usage_counts_the_whole_pages_that_were_not_computed(llama):
    service = load(llama, speculative_tokens=0)
    rows = rows_computed(service)
    assert [cached(service, SHARED), cached(service, SHARED)] == [0, 96]
    assert rows == [100, 1, 4, 1]
    assert cached(service, SHARED[:96]) == 64  # the last token is always computed, for its logits
    assert cached(service, (*SHARED[:40], 5, *SHARED[41:])) == 32
    assert cached(service, SHARED[32:]) == 0
    assert cached(service, SHARED, echo=True) == 0  # it wants every token's log-probability


def test_a_reply_is_cached_for_the_next_turn(llama):
    service = load(llama)
    ((tokens, _),) = trace(service, [SHARED[:10]], 60)
    complete(service, SHARED[:10], max_tokens=60, ignore_eos=True)
    assert cached(service, tokens) == 64


def test_it_can_be_turned_off(llama):
    service = load(llama, enable_prefix_caching=False)
    assert [cached(service, SHARED), cached(service, SHARED)] == [0, 0]


def test_return_sequences_share_their_prompts_pages(llama):
    service = load(llama, kv_cache_tokens=32 * (3 + 6), max_model_len=128)
    rows = rows_computed(service)
    choices, from_cache = complete(service, SHARED, n=6, temperature=1, ignore_eos=True)
    assert (len(choices), from_cache) == (6, 0)
    assert sum(rows) == 96 + 6 * (4 + 1)
    assert max(rows[-2:]) > 2 * 4  # without sharing, two would fill the cache


def test_return_sequences_evict_nothing_for_the_pages_that_they_will_share(llama):
    service, other = load(llama, kv_cache_tokens=32 * 12, max_model_len=128), random_prompt(100, seed=1)
    complete(service, other)
    complete(service, SHARED, n=3, temperature=1)
    assert cached(service, other) == 96


@pytest.mark.parametrize("room", [{"kv_cache_tokens": 32 * 7, "max_model_len": 128}, {"prefix_cache_tokens": 32 * 6}])
def test_the_least_recently_used_prefix_is_evicted_from_its_end(llama, room):
    service, (old, used, new) = load(llama, **room), (random_prompt(100, seed) for seed in range(3))
    expected, _ = complete(service, old)
    assert [cached(service, used), cached(service, new[:40])] == [0, 0]
    assert cached(service, used) == 96
    assert complete(service, old) == (expected, 64)
    assert service.engine.scheduler.pool.free == service.engine.capacity.pages


def test_an_adapter_is_known_by_its_contents_and_not_its_name(llama, tmp_path):
    one, two = (write_adapter(tmp_path / str(seed), llama, seed) for seed in range(2))
    service = load(llama, adapters={"a": one, "copy": shutil.copytree(one, tmp_path / "copy")})
    assert [cached(service, SHARED, model=name) for name in (llama.name, "a", "copy")] == [0, 0, 96]
    shutil.copytree(two, one, dirs_exist_ok=True)
    service.adapters.begin("a", one).result()
    assert complete(service, SHARED, model="a") == complete(load(llama, adapters={"a": two}), SHARED, model="a")


def test_a_failed_step_leaves_nothing_behind(llama):
    service = load(llama)
    fail_at_step(service, 1)
    assert chunks_for(service, {"prompt": SHARED})[0].status == 500
    assert complete(service, SHARED) == complete(load(llama), SHARED)
