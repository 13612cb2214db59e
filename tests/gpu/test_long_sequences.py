"""Freed pages and LongRoPE on the Triton back end."""

from tests.support.checkpoints import LONGROPE_AFTER, write_longrope_phi
from tests.support.driving import divergence_token_by_token, in_transformers, random_prompt
from tests.support.kv_cache import load_with_poisoned_pages


def test_a_sequence_crosses_longropes_limit_and_frees_pages_beside_a_short_one(tmp_path, load_quickly):
    folder = write_longrope_phi(tmp_path, sliding_window=9, num_hidden_layers=1)
    options = {"kv_cache_tokens": 160, "max_rolling_batch_prefill_tokens": 64, "enable_prefix_caching": False}
    service = load_with_poisoned_pages(load_quickly, folder, dtype="fp32", **options)
    prompts = [random_prompt(LONGROPE_AFTER - 1), random_prompt(3)]
    assert divergence_token_by_token(in_transformers(folder), service, prompts, new_tokens=4) < 1e-7
