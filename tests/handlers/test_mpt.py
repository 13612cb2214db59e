import json
from functools import partial

import pytest
import torch
from transformers import MptConfig, MptForCausalLM

from handlers.mpt import MptService
from tests.support import mpt_reference, tokenizers
from tests.support.checkpoints import VOCAB_SIZE, mpt_config, mpt_weights, randomised, write, write_mpt
from tests.support.driving import (
    chunks_for,
    divergence,
    divergence_from,
    generate,
    in_transformers,
    load,
    random_prompt,
)
from utilities.errors import LoadError
from utilities.model.positions import alibi_slopes

PROMPTS = [random_prompt(length, seed=length) for length in (1, 31, 300)]
GROUPED = {"attn_type": "grouped_query_attention", "kv_n_heads": 2}

OPTIONS = {
    "alibi_bias_max": {"attn_config": {"alibi_bias_max": 16}},
    "six heads": {"d_model": 60, "n_heads": 6},
    "clip_qkv": {"attn_config": {"clip_qkv": 1}},
    "qk_ln": {"attn_config": {"qk_ln": True}},
    "softmax_scale": {"attn_config": {"softmax_scale": 0.6}},
    "biases": {"no_bias": False},
    "learned positions": {"attn_config": {"alibi": False}},
    "multiquery": {"attn_config": {"attn_type": "multiquery_attention"}},
    "grouped queries": {"attn_config": GROUPED},
    "expansion_ratio": {"expansion_ratio": 2.3},
    "logit_scale": {"logit_scale": 0.5},
    "logit_scale by name": {"logit_scale": "inv_sqrt_d_model"},
    "qk_gn": {"attn_config": {"qk_gn": True}},
    "unfused qkv": {"attn_config": {"fused_qkv": False}},
    "rmsnorm": {"norm_type": "low_precision_rmsnorm"},
    "norm_eps": {"norm_eps": 0.1},
    "gated silu": {"ffn_config": {"ffn_type": "mptglu", "ffn_act_fn": {"name": "silu"}}, "no_bias": False},
    "relu": {"ffn_config": {"ffn_act_fn": {"name": "relu"}}},
    "untied head": {"tie_word_embeddings": False},
    "storywriter": {"attn_config": {"alibi_bias_max": 16, "clip_qkv": 2}, "max_seq_len": 65536},
    "sea-lion": {"attn_config": {"alibi": False, "qk_ln": True}, "no_bias": False, "embedding_fraction": 0.1},
    "replit": {"d_model": 480, "n_heads": 6, "attn_config": {**GROUPED, "qk_ln": True, "clip_qkv": 2.0}},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_matches_the_reference(tmp_path, backend, option):
    config = mpt_config(**OPTIONS[option])
    weights = mpt_weights(config)
    service = load(write(tmp_path, config, weights), attention_backend=backend, dtype="fp32")
    assert divergence_from(partial(mpt_reference.logits, config, weights), service, PROMPTS) < 1e-9


@pytest.mark.parametrize(
    ("option", "without_it"),
    [
        *((option, {}) for option in ("alibi_bias_max", "clip_qkv", "qk_ln", "softmax_scale", "logit_scale", "qk_gn")),
        *((option, {}) for option in ("rmsnorm", "norm_eps", "relu", "untied head")),
        ("learned positions", {"attn_config": {"alibi": False}, "learned_pos_emb": False}),
    ],
)
def test_dropping_an_option_would_be_caught(option, without_it):
    config = mpt_config(**OPTIONS[option])
    weights = mpt_weights(config)
    right, wrong = (mpt_reference.logits(each, weights, PROMPTS[-1]) for each in (config, mpt_config(**without_it)))
    assert divergence(right[-8:], wrong[-8:]) > 1e-3


def test_dropping_any_one_bias_would_be_caught():
    config = mpt_config(no_bias=False)
    weights = mpt_weights(config)
    right = mpt_reference.logits(config, weights, PROMPTS[1])
    for bias in [name for name in weights if name.endswith(".bias")]:
        fewer = {name: tensor for name, tensor in weights.items() if name != bias}
        assert divergence(right, mpt_reference.logits(config, fewer, PROMPTS[1])) > 1e-3, bias


@pytest.mark.parametrize(
    "changes",
    [{}, {"d_model": 60, "n_heads": 6}, {"attn_config": {"clip_qkv": 1.0}}, {"attn_config": {"softmax_scale": 0.6}}],
)
def test_matches_transformers_where_its_class_is_right(tmp_path, backend, changes):
    folder = write_mpt(tmp_path, **changes)
    service = load(folder, attention_backend=backend, dtype="fp32")
    assert divergence_from(in_transformers(folder), service, PROMPTS) < 1e-9


def test_loads_what_transformers_saves(tmp_path):
    model = MptForCausalLM(MptConfig(d_model=64, n_heads=4, n_layers=2, vocab_size=VOCAB_SIZE))
    model.load_state_dict(randomised({name: each.shape for name, each in model.named_parameters()}), strict=False)
    model.save_pretrained(tmp_path)
    tokenizers.save(tokenizers.byte_level, tmp_path)
    assert divergence_from(in_transformers(tmp_path), load(tmp_path, dtype="fp32"), PROMPTS) < 1e-9


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.bfloat16, "auto"), (torch.float16, "auto"), (torch.float32, "half")]
)
def test_sixteen_bit_weights_stay_close(tmp_path, backend, stored, dtype):
    config = mpt_config(**OPTIONS["sea-lion"])
    weights = {name: tensor.to(stored) for name, tensor in mpt_weights(config).items()}
    service = load(write(tmp_path, config, weights), attention_backend=backend, dtype=dtype)
    assert service.backend.dtype.itemsize == 2
    assert divergence_from(partial(mpt_reference.logits, config, weights), service, PROMPTS) < 1e-4


def test_slopes_for_six_heads():
    assert alibi_slopes(6, 8).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attn_config": {"prefix_lm": True}}, "prefix_lm"),
        ({"attn_config": {"rope": True}}, "rope"),
        ({"attn_config": {"sliding_window_size": 8}}, "sliding_window_size"),
        ({"attn_config": {"attn_type": "novel"}}, "attn_type"),
        ({"attn_config": {**GROUPED, "kv_n_heads": 3}}, "3 KV heads"),
        ({"ffn_config": {"ffn_type": "mb_dmoe"}}, "ffn_type"),
        ({"ffn_config": {"ffn_act_fn": {"name": "mish"}}}, "ffn_act_fn"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"norm_type": "novel"}, "norm_type"),
        ({"d_model": None}, "d_model"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(LoadError, match=named):
        load(write(tmp_path, mpt_config(**changes), mpt_weights(mpt_config())))


def test_the_environment_extends_alibi_past_max_seq_len(tmp_path, monkeypatch):
    monkeypatch.setenv("MAXIMUM_INPUT_SEQUENCE_LENGTH", "400")
    config = mpt_config(max_seq_len=64)
    weights = mpt_weights(config)
    service = load(write(tmp_path, config, weights), dtype="fp32")
    assert divergence_from(partial(mpt_reference.logits, config, weights), service, PROMPTS) < 1e-9
    (chunk,) = chunks_for(service, {"inputs": "a", "parameters": {"max_new_tokens": 400}})
    assert "limit is 400" in chunk.data


def test_the_environment_can_only_shorten_learned_positions(tmp_path, monkeypatch):
    folder = write_mpt(tmp_path, attn_config={"alibi": False}, max_seq_len=64)
    monkeypatch.setenv("MAXIMUM_INPUT_SEQUENCE_LENGTH", "40")
    assert load(folder).engine.capacity.context == 40
    for value, complaint in [("65", "only 64 learned positions"), ("many", "integer")]:
        monkeypatch.setenv("MAXIMUM_INPUT_SEQUENCE_LENGTH", value)
        with pytest.raises(LoadError, match=f"MAXIMUM_INPUT_SEQUENCE_LENGTH.*{complaint}"):
            load(folder)


def test_pad_falls_back_to_eos(mpt_service):
    assert mpt_service.tokenizer.pad_token == "<|endoftext|>"


def test_the_end_of_a_chat_turn_ends_generation(mpt_service):
    end_of_turn = mpt_service.tokenizer.convert_tokens_to_ids("<|im_end|>")
    details = generate(mpt_service, "Monday", logit_bias={end_of_turn: 100})["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("eos_token", 1)


def test_loads_from_the_model_directory_without_its_code_or_the_network(tmp_path, monkeypatch):
    folder = write_mpt(tmp_path)
    for module in ("configuration_mpt", "modeling_mpt", "tokenization_mpt"):
        (folder / f"{module}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer_config["auto_map"] = {"AutoTokenizer": ["tokenization_mpt.Tokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    service = MptService()
    service.initialize({"model_dir": str(folder)})
    assert generate(service, "Monday", max_new_tokens=3, ignore_eos_token=True)["details"]["generated_tokens"] == 3
    assert not (tmp_path / "ran").exists()
