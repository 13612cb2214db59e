"""Layers with a sliding window give back their pages although other layers keep theirs, and no result changes."""

from dataclasses import replace
from operator import attrgetter

import pytest
import torch
from transformers import CONFIG_MAPPING

from tests.support import operations
from tests.support.checkpoints import LLAMA_DESCENDANTS, NEWER_FAMILIES, write_model
from tests.support.driving import (
    ask,
    divergence,
    divergence_from,
    generate,
    generated_by_transformers,
    in_transformers,
    load,
    random_prompt,
    token_ids,
    trace,
)
from tests.support.kv_cache import load_with_poisoned_pages
from tests.support.ranks import on_threads
from tests.support.runners import ObservedRunner
from utilities.engine.capacity import Footprint
from utilities.engine.engine import Engine
from utilities.errors import LoadError
from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.cache import CacheLayout, CacheSpec
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.library import load_library
from utilities.kernels.interface import Attention
from utilities.kernels.reference import TorchBackend

CPU = torch.device("cpu")
GEMMA = LLAMA_DESCENDANTS["gemma3"]
LONG_PROMPT = random_prompt(300)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its seven layers with a window of two pages, and its two without, make nine groups."""
    kinds = ["full_attention" if index in (2, 5) else "sliding_attention" for index in range(9)]
    config = GEMMA | {"num_hidden_layers": 9, "layer_types": kinds, "sliding_window": 40}
    return write_model(tmp_path_factory.mktemp("gemma"), config)


def load_cramped(folder, **options):
    options = {"dtype": "fp32", "kv_cache_tokens": 192, "max_model_len": 384, **options}
    return load_with_poisoned_pages(load, folder, **options)


def cached_tokens(service, prompt):
    reply = ask(service, {"prompt": prompt, "max_tokens": 1})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("options", [{"prefix_cache_tokens": 256}, {"kv_cache_tokens": 384}], ids=str)
def test_a_prefix_that_has_come_twice_outlasts_the_long_tails_after_it(gemma, options):
    service = load(gemma, max_rolling_batch_prefill_tokens=64, max_model_len=512, **options)
    prompts = [random_prompt(128) + random_prompt(380, seed) for seed in range(1, 5)]
    assert [cached_tokens(service, prompt) for prompt in prompts][2:] == [128, 128]


def gauge(service, name):
    return service.metrics.registry.get_sample_value(f"djl_llm_{name}")


@pytest.mark.parametrize(
    ("windowed", "full", "groups", "page_sections"),
    [(0, 32, 1, 32), (32, 0, 1, 32), (13, 13, 2, 13), (22, 4, 7, 4), (40, 8, 6, 8), (52, 10, 6, 11), (1, 27, 10, 3)],
)
def test_layers_go_in_a_few_groups_with_little_room_to_spare(windowed, full, groups, page_sections):
    caches = [CacheSpec(1, 1, 16, window) for window in [512] * windowed + [None] * full]
    layout = CacheLayout(caches)
    assert (layout.groups, layout.page_sections) == (groups, page_sections)
    places = layout.places(attrgetter("kv_width"))
    assert len(set(places)) == len(caches)
    assert [layout.windows[place.group] for place in places] == [cache.window for cache in caches]


def test_gemma_4_31bs_narrow_full_layers_fill_their_pages():
    layout = CacheLayout(([CacheSpec(32, 16, 256, 1024)] * 5 + [CacheSpec(32, 4, 512)]) * 10)
    assert (
        layout.windows.count(None) * layout.page_sections * layout.section_size(attrgetter("kv_width")) == 10 * 4 * 512
    )


def test_layers_that_share_a_section_keep_their_own_keys(tmp_path, any_backend):
    if "gemma4_text" not in CONFIG_MAPPING:
        pytest.skip("This transformers has no Gemma 4")
    config = NEWER_FAMILIES["gemma4 26b"] | {"enable_moe_block": False, "num_key_value_heads": 6, "head_dim": 16}
    config |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    service = load(write_model(tmp_path, config), dtype="fp32", **any_backend)
    assert CacheLayout(service.spec.caches).groups == 2
    assert CacheLayout(service.spec.caches).page_sections == 1
    assert divergence_from(in_transformers(tmp_path), service, [random_prompt(40)], new_tokens=2) < 1e-8


def test_ranks_whose_shares_of_the_heads_differ_have_the_same_groups(cpp, tmp_path, monkeypatch):
    if "gemma4_text" not in CONFIG_MAPPING:
        pytest.skip("This transformers has no Gemma 4")
    config = NEWER_FAMILIES["gemma4 26b"] | {"enable_moe_block": False, "num_key_value_heads": 3}
    config |= {"head_dim": 16, "global_head_dim": 16, "num_hidden_layers": 3}
    config |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    oracle = in_transformers(write_model(tmp_path, config))
    with on_threads(monkeypatch, tmp_path, 2, max_model_len=200) as split:
        assert divergence_from(oracle, split, [random_prompt(140), random_prompt(150, seed=1)], new_tokens=2) < 1e-8


def test_8000_tokens_take_under_40_percent_of_what_all_layers_would(cpp, tmp_path):
    """This is at the peak, while the prompt is read, with Gemma 3's pattern and the window of its larger models."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    pattern = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "sliding_window": 1024}
    service = load(write_model(tmp_path, GEMMA | sizes | pattern | {"max_position_embeddings": 8192}))
    used_pages = []
    service.engine.runner = ObservedRunner(
        service.engine.runner, lambda _: used_pages.append(gauge(service, "kv_pages_used"))
    )
    prompt = random_prompt(7999)
    assert [cached_tokens(service, prompt), cached_tokens(service, prompt)] == [0, 7968]
    peak_bytes = max(used_pages) * Footprint.of(service.spec, service.backend).page_bytes
    bytes_in_all_layers = 8000 // PAGE_TOKENS * sum(map(service.backend.page_bytes, service.spec.caches))
    assert 1 / 6 < peak_bytes / bytes_in_all_layers < 0.4


@pytest.mark.parametrize(
    ("backend", "prefill_tokens", "prefix_caching"),
    [("cpu", 45, True), ("cpu", 512, False), ("torch", 45, True)],
    indirect=["backend"],
)
def test_the_logits_are_those_of_an_engine_that_frees_nothing(gemma, backend, prefill_tokens, prefix_caching):
    prompts = [random_prompt(30, seed=1), random_prompt(31, seed=2), LONG_PROMPT, LONG_PROMPT[:200], LONG_PROMPT[:64]]
    roomy = load(gemma, attention_backend=backend, dtype="fp32", enable_prefix_caching=False)
    capacity = replace(roomy.engine.capacity, windows=(None,) * len(roomy.engine.capacity.windows))
    roomy.engine = Engine(roomy.engine.runner, roomy.vocabulary, capacity, 600)
    options = {"max_rolling_batch_prefill_tokens": prefill_tokens, "enable_prefix_caching": prefix_caching}
    cramped = load_cramped(gemma, attention_backend=backend, **options)
    for (tokens, logits), (same_tokens, same_logits) in zip(
        trace(roomy, prompts, 40), trace(cramped, prompts, 40), strict=True
    ):
        assert tokens == same_tokens
        assert divergence(logits, same_logits) < 1e-8
        if backend == "cpu":
            assert torch.equal(logits, same_logits)
    assert cramped.engine.scheduler.preemptions > 0
    assert (gauge(cramped, "kv_pages"), gauge(cramped, "kv_pages_used")) == (192 // PAGE_TOKENS, 0)


def test_a_prompt_hits_the_prefix_cache_as_far_as_every_group_has_its_pages(gemma):
    service = load_cramped(gemma, max_rolling_batch_prefill_tokens=32)
    assert [cached_tokens(service, LONG_PROMPT), cached_tokens(service, LONG_PROMPT)] == [0, 288]
    assert cached_tokens(service, LONG_PROMPT[:100]) == 0  # the windows there were evicted, unlike the full layers
    service = load(gemma, max_rolling_batch_prefill_tokens=32, dtype="fp32")
    assert [cached_tokens(service, LONG_PROMPT), cached_tokens(service, LONG_PROMPT[:100])] == [0, 96]


def test_a_prompt_that_was_computed_again_is_cached_whole(gemma):
    """The first copy of its full layers' pages is then the next to be evicted."""
    service = load(gemma, max_rolling_batch_prefill_tokens=32, prefix_cache_tokens=224)
    prompts = [LONG_PROMPT, random_prompt(130, seed=1), LONG_PROMPT, LONG_PROMPT]
    assert [cached_tokens(service, prompt) for prompt in prompts] == [0, 0, 0, 288]
    assert gauge(service, "kv_pages_kept") == 224 // PAGE_TOKENS


def test_beams_match_transformers(gemma):
    service, prompt = load_cramped(gemma, kv_cache_tokens=256), "xyzzy" * 50
    search = {"num_beams": 3, "max_new_tokens": 40, "min_new_tokens": 40}
    (expected,) = generated_by_transformers(gemma, service.vocabulary.encode(prompt), **search)
    assert token_ids(generate(service, prompt, **search)) == expected
    assert gauge(service, "kv_pages_used") == 0


def test_ranks_and_a_draft_model_match_transformers(cpp, gemma, monkeypatch):
    options = {"kv_cache_tokens": 128, "max_model_len": 192, "speculative_draft_model": gemma}
    with on_threads(monkeypatch, gemma, 2, **options) as service:
        assert divergence_from(in_transformers(gemma), service, [LONG_PROMPT[:120]], new_tokens=40) < 1e-8
        assert service.engine.scheduler.draft_tokens.accepted > 10


def test_the_full_layers_get_the_room_that_the_windows_leave(gemma, caplog):
    options = {"kv_cache_tokens": 192, "max_rolling_batch_prefill_tokens": 32}
    # Of the 9 x 6 pages, seven groups take 2 for a window and 2 for a chunk. The other two get 13 each, or 16 with
    # shorter chunks.
    assert load(gemma, **options).engine.capacity.context == 13 * PAGE_TOKENS
    assert "so the limit per request is 416" in caplog.text
    assert load(gemma, **options, max_model_len=16 * PAGE_TOKENS).engine.capacity.context == 16 * PAGE_TOKENS
    with pytest.raises(LoadError, match="fewer than one sequence of 513"):
        load(gemma, **options, max_model_len=16 * PAGE_TOKENS + 1)


@pytest.mark.parametrize("window", [None, 20], ids=["in one group", "in two"])
def test_layers_may_differ_in_the_shape_of_their_heads(backend, window):
    tested = CpuBackend(load_library(), torch.float32, 2) if backend == "cpu" else TorchBackend(CPU, torch.float32)
    wider = Attention(4, 4, 24, 0.2, window)
    operations.check_attention(tested, Attention(4, 2, 16, 0.25), None, [(40, 5), (1, 33)], 1e-4, neighbour=wider)
