"""Each family on our decoder against transformers, for each variation of its config."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import driving
from tests.support.checkpoints import GPT_SIZES, LLAMA_DESCENDANTS, LONGROPE, llama_config, write_model
from tests.support.driving import divergence, divergence_from, generate, in_transformers, load, random_prompt, token_ids
from utilities.errors import LoadError

PROMPTS = [random_prompt(length, seed=length) for length in (1, 70)]
SIZES = {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 2}
FAMILIES = {
    "qwen2": llama_config(model_type="qwen2"),
    "qwen3": llama_config(model_type="qwen3", head_dim=16),
    "gpt2": {"model_type": "gpt2", **GPT_SIZES},
    "gpt_neox": {"model_type": "gpt_neox", "intermediate_size": 100, "rotary_pct": 0.25, **SIZES},
    "gptj": {"model_type": "gptj", "rotary_dim": 8, **GPT_SIZES},
    "falcon": {"model_type": "falcon", **SIZES},
    "bloom": {"model_type": "bloom", "n_embed": 96, "n_head": 6, "n_layer": 2},
    **LLAMA_DESCENDANTS,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}
GRANITE_MULTIPLIERS = {
    "attention_multiplier": 0.05,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}

# These leave the tensors as they are, so each can also be shown to matter.
BEHAVIOURS = [
    ("qwen2", WINDOW),
    ("qwen2", YARN),
    ("qwen3", {"rope_theta": 1e6}),
    ("qwen3", WINDOW),
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"activation_function": "relu"}),
    ("gpt2", {"layer_norm_epsilon": 0.1}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("gpt_neox", {"rotary_pct": 1.0}),
    ("gpt_neox", {"rotary_emb_base": 100}),
    ("gpt_neox", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("gptj", {"rotary_dim": 16}),
    ("falcon", {"rope_theta": 500.0}),
    ("falcon", {"activation": "relu"}),
    ("bloom", {"layer_norm_epsilon": 0.1}),
    ("qwen2", {**WINDOW, "max_window_layers": 1}),
    ("gemma2", {"attn_logit_softcapping": None}),
    ("gemma2", {"final_logit_softcapping": None}),
    ("gemma2", {"query_pre_attn_scalar": 5}),
    ("gemma2", {"sliding_window": 30}),
    ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}),
    ("gemma2", {"hidden_activation": "relu"}),
    ("gemma3", {"rope_local_base_freq": 1e4}),
    ("gemma3", {"rope_theta": 50.0}),
    ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("gemma3", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    ("gemma3", {"sliding_window_pattern": 3}),
    ("phi3", {"partial_rotary_factor": 0.5}),
    ("phi3", {"sliding_window": 9}),
    ("phi3", {"original_max_position_embeddings": 128, "rope_scaling": LONGROPE}),
    *((family, {key: value}) for family in ("granite", "granitemoe") for key, value in GRANITE_MULTIPLIERS.items()),
    ("granitemoe", {"num_experts_per_tok": 5}),
    ("olmo2", {"rope_theta": 50.0}),
    ("olmo2", {"rms_norm_eps": 0.1}),
    ("olmoe", {"norm_topk_prob": True}),
    ("smollm3", {"no_rope_layers": [0, 1]}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    ("mixtral", {"num_experts_per_tok": 1}),
    ("mixtral", {"sliding_window": 9}),
    ("mixtral", {"hidden_act": "gelu"}),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9}),
]
SHAPES = [
    *((family, {}) for family in FAMILIES),
    ("qwen2", {"tie_word_embeddings": True, "sliding_window": 9}),
    ("qwen3", {"attention_bias": True}),
    ("gpt2", {"n_inner": 100, "tie_word_embeddings": False, "reorder_and_upcast_attn": True}),
    ("gpt_neox", {"attention_bias": False, "hidden_act": "gelu_fast", "tie_word_embeddings": True}),
    ("gptj", {"n_inner": 100, "tie_word_embeddings": True}),
    ("falcon", FALCON_40B),
    ("falcon", {**FALCON_40B, "num_ln_in_parallel_attn": 1, "ffn_hidden_size": 100, "tie_word_embeddings": False}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("bloom", {"n_head": 4, "slow_but_exact": True, "tie_word_embeddings": False}),
    ("gemma2", {"attention_bias": True, "tie_word_embeddings": False}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "residual_multiplier": 0.5}),
    ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True}),
    ("olmo2", {"attention_bias": True}),
    ("mixtral", {"head_dim": 16}),
    ("qwen3_moe", {"mlp_only_layers": [1]}),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
]
LEFT_TO_TRANSFORMERS = [
    ("olmoe", {"clip_qkv": 1.0}, "clip_qkv"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ("gpt_neox", {"hidden_act": "mish"}, "hidden_act"),
    ("falcon", {"alibi": True, "multi_query": False}, "alibi"),
    ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
]


def named(value):
    return ",".join(value) if isinstance(value, dict) else value


@pytest.mark.parametrize(("family", "changes"), SHAPES + BEHAVIOURS, ids=named)
def test_matches_transformers(tmp_path, any_backend, family, changes):
    folder = write_model(tmp_path, FAMILIES[family] | changes)
    options = {"max_rolling_batch_prefill_tokens": 50, "max_rolling_batch_size": 2, "max_model_len": 128}
    service = load(folder, dtype="fp32", **any_backend, **options)
    assert service.spec is not None
    assert divergence_from(in_transformers(folder), service, PROMPTS, new_tokens=3) < 1e-8


@pytest.mark.parametrize(("family", "changes"), BEHAVIOURS, ids=named)
def test_dropping_an_option_would_be_caught(tmp_path, family, changes):
    right = in_transformers(write_model(tmp_path / "with", FAMILIES[family] | changes))(PROMPTS[-1])
    wrong = in_transformers(write_model(tmp_path / "without", FAMILIES[family]))(PROMPTS[-1])
    assert divergence(right[-3:], wrong[-3:]) > 1e-4


@pytest.mark.parametrize(("family", "changes", "key"), LEFT_TO_TRANSFORMERS, ids=named)
def test_what_the_decoder_lacks_falls_back_and_says_why(tmp_path, caplog, family, changes, key):
    folder = write_model(tmp_path, FAMILIES[family] | changes)
    reply = driving.ask(load(folder), {"prompt": PROMPTS[-1], "temperature": 0, "max_tokens": 6})
    (expected,) = driving.generated_by_transformers(folder, PROMPTS[-1], max_new_tokens=6)
    assert f"Using transformers, which is slower: the config sets {key}" in caplog.text
    assert reply["choices"][0]["text"] == load(folder).tokenizer.decode(expected, skip_special_tokens=True).rstrip(
        "\ufffd"
    )
    with pytest.raises(LoadError, match=f"attention_backend=cpu is not available.*{key}"):
        load(folder, attention_backend="cpu")


def test_a_checkpoint_of_the_bare_model_with_its_old_buffers_loads(tmp_path):
    oracle, file = in_transformers(write_model(tmp_path, FAMILIES["bloom"])), tmp_path / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(file).items()}
    file.unlink()  # transformers may still have it mapped
    save_file(tensors | {"h.0.self_attention.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()}, file)
    assert divergence_from(oracle, load(tmp_path, dtype="fp32"), PROMPTS) < 1e-8


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe", "olmoe"])
def test_experts_load_under_the_names_that_transformers_has_in_memory(tmp_path, family):
    """That is how a trainer's own `state_dict` saves them."""
    oracle, file = in_transformers(write_model(tmp_path, FAMILIES[family])), tmp_path / "model.safetensors"
    tensors = {name: each.clone() for name, each in AutoModelForCausalLM.from_pretrained(tmp_path).state_dict().items()}
    file.unlink()  # transformers may still have it mapped
    save_file(tensors, file)
    assert divergence_from(oracle, load(tmp_path, dtype="fp32"), PROMPTS) < 1e-8


def test_yarn_added_as_a_model_card_says_extends_the_context(tmp_path):
    yarn = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
    folder = write_model(tmp_path, FAMILIES["qwen2"] | yarn | {"max_position_embeddings": 64})
    service = load(folder, dtype="fp32", max_model_len=256)
    assert divergence_from(in_transformers(folder), service, [random_prompt(248)]) < 1e-8
    with pytest.raises(LoadError, match="only 256 positions"):
        load(folder, max_model_len=257)


def test_gpt2_gives_transformers_greedy_text(gpt2):
    service = load(gpt2, dtype="fp32")
    assert json.loads((gpt2 / "config.json").read_text())["model_type"] in type(service).model_types
    for prompt in ("Monday, Tuesday,", "The meaning of life is"):
        (expected,) = driving.generated_by_transformers(gpt2, service.vocabulary.encode(prompt), max_new_tokens=30)
        reply = generate(service, prompt)
        assert (token_ids(reply), reply["generated_text"]) == (expected, service.tokenizer.decode(expected))
