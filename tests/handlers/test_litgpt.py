"""Checkpoints in LitGPT's names and both its QKV orders, against the transformers models that they were made from."""

import re
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.checkpoints import VOCAB_SIZE, write_llama, write_model
from tests.support.driving import divergence_from, generate, in_transformers, load, random_prompt
from utilities.errors import LoadError

PROMPTS = [random_prompt(200)]
RENAMES = {
    r"^(model|gpt_neox)\.layers": "transformer.h",
    r".*(embed_tokens|embed_in)": "transformer.wte",
    r"^(model\.norm|gpt_neox\.final_layer_norm)": "transformer.ln_f",
    "embed_out": "lm_head",
    "input_layernorm": "norm_1",
    "post_attention_layernorm": "norm_2",
    r"self_attn\.o_proj|attention\.dense": "attn.proj",
    r"self_attn\.(.)_norm": r"attn.norm_\1",
    r"attention\.query_key_value": "attn.attn",
    "gate_proj": "fc_1",
    "up_proj": "fc_2",
    "dense_h_to_4h": "fc",
    "down_proj|dense_4h_to_h": "proj",
}
SIZES = {"n_layer": 2, "n_head": 6, "block_size": 1024, "vocab_size": 300, "padded_vocab_size": VOCAB_SIZE}
LLAMA = SIZES | {"n_embd": 72, "n_query_groups": 2, "intermediate_size": 100, "rotary_percentage": 1.0, "bias": False}
LLAMA |= {"parallel_residual": False, "norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP"}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The same model in transformers' words, and in LitGPT's.
VARIATIONS = {
    "plain": ({}, {}),
    "tied": ({"tie_word_embeddings": True}, {}),
    "llama 3": (
        {
            "rope_theta": 5e5,
            "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 128, **LLAMA_3},
        },
        {"rope_base": 500000, "rope_adjustments": {"original_max_seq_len": 128, **LLAMA_3}},
    ),
    "condensed": ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {"rope_condense_ratio": 4}),
    "mistral": (
        {"model_type": "mistral", "sliding_window": 9},
        {"sliding_window_size": 9, "sliding_window_indices": [1, 1]},
    ),
    "qwen2": ({"model_type": "qwen2"}, {"attn_bias": True}),
    "qwen3": ({"model_type": "qwen3", "head_dim": 16}, {"norm_qk": True, "head_size": 16}),
}


def convert(source, folder, config, old=False):
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    tensors.setdefault("lm_head.weight", tensors["transformer.wte.weight"])
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", part)) for part in ("q_proj", "k_proj", "v_proj")]
        by_group = [chunk for group in zip(*(part.chunk(2) for part in parts), strict=True) for chunk in group]
        tensors[name.replace("self_attn.q_proj", "attn.attn" if old else "attn.qkv")] = torch.cat(
            by_group if old else parts
        )
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.safetensors", "config.json"))
    torch.save({"model": tensors} if old else tensors, folder / "lit_model.pth")
    (folder / "model_config.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("variation", VARIATIONS)
def test_matches_the_original(tmp_path, variation, old):
    theirs, ours = VARIATIONS[variation]
    original = write_llama(tmp_path / "original", **theirs)
    service = load(convert(original, tmp_path / "lit", LLAMA | ours, old), dtype="fp32")
    assert divergence_from(in_transformers(original), service, PROMPTS) < 1e-8
    assert service.spec.tied_head == (variation == "tied")


def test_its_defaults_are_pythias(tmp_path):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 2, "intermediate_size": 384}
    original = write_model(tmp_path / "original", {"model_type": "gpt_neox", **sizes})
    service = load(convert(original, tmp_path / "lit", SIZES | {"n_embd": 96}), dtype="fp32")
    assert divergence_from(in_transformers(original), service, PROMPTS) < 1e-8


@pytest.fixture
def lit(tmp_path):
    return convert(write_llama(tmp_path / "original"), tmp_path / "lit", LLAMA)


def test_the_end_of_a_turn_ends_generation(lit):
    tokenizer = load(lit).tokenizer
    tokenizer.add_tokens(["<|eot_id|>"], special_tokens=True)
    tokenizer.save_pretrained(lit)
    reply = generate(load(lit), "hi", logit_bias={tokenizer.convert_tokens_to_ids("<|eot_id|>"): 100})
    assert reply["details"]["finish_reason"] == "eos_token"


@pytest.mark.parametrize(
    "change",
    [
        {"mlp_class_name": "LLaMAMoE"},
        {"scale_embeddings": True},
        {"sliding_window_indices": [1, 0], "sliding_window_size": 9},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(lit, change):
    (lit / "model_config.yaml").write_text(yaml.safe_dump(LLAMA | change))
    with pytest.raises(LoadError, match=f"{next(iter(change))}.*convert_from_litgpt"):
        load(lit)


def test_an_unmerged_run_and_a_pickle_with_code_are_refused(lit, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"lm_head.weight": Payload()}, lit / "lit_model.pth")
    with pytest.raises(LoadError, match="more than tensors"):
        load(lit)
    assert not (tmp_path / "ran").exists()
    (lit / "lit_model.pth").rename(lit / "lit_model.pth.lora")
    with pytest.raises(LoadError, match="merge_lora"):
        load(lit)
