"""Every kind of decoder, split over ranks."""

import pytest

from tests.support.adapters import write_adapter
from tests.support.checkpoints import (
    GPT_SIZES,
    LLAMA_DESCENDANTS,
    llama_config,
    mpt_config,
    mpt_weights,
    write,
    write_layered_mpt,
    write_llama,
    write_longrope_phi,
    write_model,
)
from tests.support.driving import divergence, generate, load, random_prompt, token_ids, trace
from tests.support.ranks import LIMITS, on_threads
from tests.support.tools import variation
from utilities.errors import LoadError
from utilities.model.parameters import weight_bytes
from utilities.model.sharding import Shard

PROMPTS = [random_prompt(length, seed=length) for length in (45, 1, 9)]
SIZES = {"hidden_size": 80, "num_attention_heads": 5, "num_hidden_layers": 2}


def mpt(**changes):
    config = mpt_config(d_model=60, n_heads=6, no_bias=False, **changes)
    return lambda folder: write(folder, config, mpt_weights(config))


def model(config):
    return lambda folder: write_model(folder, config)


MODELS = {
    "mpt with qk_ln": mpt(attn_config={"qk_ln": True, "clip_qkv": 2}, logit_scale=0.5),
    "mpt with copies of its KV heads": mpt(
        attn_config={"qk_ln": True, "attn_type": "grouped_query_attention", "kv_n_heads": 2}
    ),
    "mpt with shared KV and a reused input": write_layered_mpt,
    "llama": lambda folder: write_llama(folder, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "qwen3": model(llama_config(model_type="qwen3", head_dim=16)),
    "gpt2": model({"model_type": "gpt2", **GPT_SIZES}),
    "gptj": model({"model_type": "gptj", "rotary_dim": 8, **GPT_SIZES}),
    "gpt_neox": model({"model_type": "gpt_neox", "intermediate_size": 100, **SIZES}),
    "falcon with 5 heads and 1 KV head": model({"model_type": "falcon", **SIZES}),
    "bloom": model({"model_type": "bloom", "n_embed": 80, "n_head": 5, "n_layer": 2}),
    **{name: model(config) for name, config in LLAMA_DESCENDANTS.items()},
}


def assert_same(whole, split):
    for (tokens, logits), (other_tokens, other_logits) in zip(whole, split, strict=True):
        assert tokens == other_tokens
        assert divergence(logits, other_logits) < 1e-8


@pytest.mark.parametrize(
    ("name", "backend", "ranks"),
    [
        *((name, "cpu", 3) for name in MODELS),
        *((name, "torch", 2) if name in ("llama", "mixtral") else variation(name, "torch", 2) for name in MODELS),
        *(variation(name, *each) for name in MODELS for each in [("cpu", 2), ("torch", 3)]),
    ],
    indirect=["backend"],
)
def test_the_ranks_give_the_whole_models_logits(tmp_path, monkeypatch, backend, name, ranks):
    folder = MODELS[name](tmp_path)
    with on_threads(monkeypatch, folder, ranks, attention_backend=backend) as service:
        assert_same(trace(load(folder, attention_backend=backend, **LIMITS), PROMPTS, 3), trace(service, PROMPTS, 3))


@pytest.mark.parametrize("name", ["llama", "gpt2", "falcon with 5 heads and 1 KV head"])
def test_adapters_follow_the_shards_and_their_replacements(tmp_path, monkeypatch, name):
    folder = MODELS[name](tmp_path / "base")
    whole, names = load(folder, **LIMITS), ["a", None, "a"]
    with on_threads(monkeypatch, folder, 3) as split:
        for seed in (0, 1):
            for service in (whole, split):
                service.adapters.begin("a", write_adapter(tmp_path / "adapter", folder, seed)).result()
            assert_same(trace(whole, PROMPTS, 3, names), trace(split, PROMPTS, 3, names))


def test_beams_and_prompt_scores_survive_the_split(tmp_path, monkeypatch):
    whole = load(write_llama(tmp_path), **LIMITS)
    with on_threads(monkeypatch, tmp_path, 2) as split:
        for parameters in ({"num_beams": 3}, {"decoder_input_details": True, "temperature": 1, "seed": 1}):
            expected, actual = (
                generate(service, "xyzzy" * 6, max_new_tokens=5, **parameters) for service in (whole, split)
            )
            assert token_ids(actual) == token_ids(expected)
    scores = [[token["log_prob"] for token in reply["details"]["prefill"][1:]] for reply in (actual, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_freed_pages_and_longrope_survive_the_split(tmp_path, monkeypatch):
    whole = load(write_longrope_phi(tmp_path, sliding_window=9), dtype="fp32")
    prompts = [random_prompt(length, seed=length) for length in (150, 68)]
    with on_threads(monkeypatch, tmp_path, 2, max_model_len=256, kv_cache_tokens=96) as split:
        assert_same(trace(whole, prompts, 6), trace(split, prompts, 6))


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_rank_holds_about_its_share_of_smollm(smollm_service, ranks):
    spec, dtype = smollm_service.spec, smollm_service.backend.dtype
    shares = [
        weight_bytes(Shard(spec, rank, ranks).spec, dtype.itemsize) / weight_bytes(spec, dtype.itemsize)
        for rank in range(ranks)
    ]
    assert shares == pytest.approx([1 / ranks] * ranks, rel=0.2)


def test_more_ranks_than_heads_are_refused(tiny_mpt):
    with pytest.raises(LoadError, match="limit is the model's 4 heads"):
        load(tiny_mpt, tensor_parallel_degree=5)
