"""transformers' models on our pages: those that are batched stay exact, and the others take turns."""

import pytest
import torch
import transformers

from tests.support.checkpoints import llama_config, write_model
from tests.support.driving import (
    ask,
    divergence,
    divergence_from,
    generate,
    generated_by_transformers,
    in_transformers,
    load_generic,
    random_prompt,
    rows_computed,
    token_ids,
)
from utilities.fallback import attention as transformers_attention
from utilities.kernels.batch import Batch, BatchEntry

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
# Windows and chunks are longer than the probe at load, and shorter than the prompts.
MIXED_WINDOWS = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 0}
OLMO3_DEFAULT_THETA = 500_000.0  # transformers 5, which is the oracle, would lose any other from this spelling
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA4 = llama_config(model_type="llama4_text", head_dim=12, intermediate_size_mlp=64, pad_token_id=0, **EXPERTS)
LONG_ROPE = llama_config(
    model_type="phi3",
    pad_token_id=0,
    original_max_position_embeddings=64,
    rope_scaling={"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6},
)
SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}

BATCHED = {
    "one window": llama_config(model_type="starcoder2", sliding_window=19),
    "chunks": LLAMA4 | {"attention_chunk_size": 24, "no_rope_layers": [1, 0], "attn_temperature_tuning": False},
    "mixed windows": llama_config(model_type="olmo3", rope_theta=OLMO3_DEFAULT_THETA, **MIXED_WINDOWS),
    "soft caps": llama_config(model_type="vaultgemma", head_dim=16, attn_logit_softcapping=0.5, **MIXED_WINDOWS),
    "sinks": llama_config(model_type="gpt_oss", head_dim=16, **MIXED_WINDOWS, **EXPERTS),
    "latent attention": llama_config(
        model_type="deepseek_v3",
        num_key_value_heads=6,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=16,
        v_head_dim=12,
    ),
    "experts": llama_config(model_type="granitemoeshared", shared_intermediate_size=32, **EXPERTS),
    "partial RoPE": llama_config(model_type="phi"),
    "dynamic RoPE": llama_config(max_position_embeddings=192, rope_scaling={"rope_type": "dynamic", "factor": 4.0}),
    "learned positions": {"model_type": "opt", "ffn_dim": 64, **SMALL},
    "no stated scale": {"model_type": "gpt2", **SMALL},
}
if not IS_TRANSFORMERS_4:
    BATCHED["shared KV and two head sizes"] = llama_config(
        model_type="gemma4_text",
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        head_dim=16,
        global_head_dim=32,
        vocab_size_per_layer_input=307,
        hidden_size_per_layer_input=8,
        sliding_window=19,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )

TAKING_TURNS = {
    "convolution": (llama_config(model_type="lfm2", layer_types=["conv", "full_attention"]), "an ordinary cache"),
    "own attention": ({"model_type": "xglm", "ffn_dim": 64, **SMALL}, "do not use transformers' attention interface"),
    "no positions": ({"model_type": "bloom", **SMALL}, "cannot be told its tokens' positions"),
    "computed mask": (llama_config(model_type="doge"), "a trial batch raised"),
    "temperature tuning": (LLAMA4 | {"floor_scale": 16, "no_rope_layers": [1, 0]}, "attn_temperature_tuning"),
    "LongRoPE": (LONG_ROPE, "Set option.max_model_len=64"),
}
if not IS_TRANSFORMERS_4:
    TAKING_TURNS["offset positions"] = (
        {"model_type": "roberta", "is_decoder": True, "intermediate_size": 64, **SMALL},
        "a trial batch changed its logits",
    )


@pytest.mark.parametrize(
    ("kind", "backend_name"),
    [(kind, "auto") for kind in BATCHED] + [(kind, "torch") for kind in ("soft caps", "sinks", "latent attention")],
)
def test_a_ragged_chunked_batch_gives_transformers_logits(tmp_path, kind, backend_name):
    folder = write_model(tmp_path, BATCHED[kind])
    service = load_generic(folder, max_rolling_batch_prefill_tokens=150, attention_backend=backend_name)
    rows = rows_computed(service)
    long = random_prompt(170)
    prompts = [long, random_prompt(3, seed=1), long[:70] + random_prompt(9, seed=2), random_prompt(41, seed=3)]
    assert divergence_from(in_transformers(folder), service, prompts) < 1e-7
    assert len(prompts) in rows  # a step that decodes them all
    assert sum(rows) < sum(map(len, prompts))  # so the shared prefix was computed once


@pytest.mark.parametrize("kind", TAKING_TURNS)
def test_a_model_that_a_batch_would_change_takes_turns_and_says_why(tmp_path, caplog, kind):
    config, reason = TAKING_TURNS[kind]
    folder = write_model(tmp_path, config)
    service = load_generic(folder, speculative_tokens=3)
    assert caplog.text.count("take turns") == 1
    assert reason in caplog.text
    assert "no effect on transformers: option.speculative_tokens" in caplog.text
    assert (service.engine.capacity.kept_pages, service.engine.capacity.draft_tokens) == (0, 0)
    prompt = "My garden is green. " * 2
    reply = generate(service, prompt, max_new_tokens=4)
    assert [token_ids(reply)] == generated_by_transformers(folder, service.vocabulary.encode(prompt), max_new_tokens=4)


def test_long_rope_is_batched_within_its_short_context(tmp_path):
    folder = write_model(tmp_path, LONG_ROPE)
    service = load_generic(folder, max_model_len=64)
    assert divergence_from(in_transformers(folder), service, [random_prompt(56), random_prompt(5)]) < 1e-7


def test_the_cpp_kernel_attends_for_every_layer_but_one_with_chunks(tmp_path, cpp):
    for kind, in_torch in {"mixed windows": [False, False], "chunks": [True, False]}.items():
        (cache,) = load_generic(write_model(tmp_path / kind, BATCHED[kind])).engine.runner.forward.args
        assert [isinstance(layer, transformers_attention.TensorLayer) for layer in cache.layers] == in_torch


def test_padding_never_reads_a_slot_that_was_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers_attention, "MAX_GROUP_KEYS", 90)  # so that the three rows make two groups
    folder = write_model(tmp_path, BATCHED["partial RoPE"])
    forward = load_generic(folder, attention_backend="torch").engine.runner.forward
    (cache,) = forward.args
    for keys, values in cache.layers:
        keys[: 5 * 32] = values[: 5 * 32] = torch.nan
    prompts = [random_prompt(length, seed=length) for length in (40, 7, 2)]
    sequences = list(zip(prompts, ([3, 1], [2], [4]), strict=True))
    forward(Batch.of([BatchEntry(prompt[:-1], 0, pages, sampled=0) for prompt, pages in sequences]))
    logits = forward(Batch.of([BatchEntry(prompt[-1:], len(prompt) - 1, pages, 1) for prompt, pages in sequences]))
    oracle = in_transformers(folder)
    assert divergence(torch.stack([oracle(prompt)[-1] for prompt in prompts]), logits) < 1e-7


def test_a_real_model_in_bf16_is_batched_and_reports_cached_tokens(smollm):
    service = load_generic(smollm, dtype="bf16")
    body = {"prompt": list(range(100, 140)), "max_tokens": 1}
    cached = [ask(service, body)["usage"]["prompt_tokens_details"]["cached_tokens"] for _ in range(2)]
    assert cached == [0, 32]


def test_draft_tokens_are_verified_in_one_step(tmp_path):
    folder = write_model(tmp_path, BATCHED["one window"])
    service = load_generic(folder)
    rows = rows_computed(service)
    # The bias makes the text loop, which prompt lookup then predicts.
    body = {"prompt": "my garden", "max_tokens": 30, "temperature": 0, "logit_bias": {"70": 100}, "logprobs": 1}
    drafted = ask(service, body)["choices"][0]
    plain = ask(load_generic(folder, speculative_tokens=0), body)["choices"][0]
    assert len(rows) < 20
    assert drafted["text"] == plain["text"]
    assert drafted["logprobs"]["token_logprobs"] == pytest.approx(plain["logprobs"]["token_logprobs"], abs=1e-4)
