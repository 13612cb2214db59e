"""Values that a bf16 checkpoint holds and fp16 cannot are never changed in silence."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_llama
from tests.support.driving import chunks_for, divergence_from, in_transformers, load, random_prompt
from utilities.errors import LoadError


def rescaled(folder, larger, smaller, factor=2.0**17):
    """Write a Llama with one projection multiplied and another divided, which leaves its logits as they were."""
    file = write_llama(folder, torch.bfloat16) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[f"model.layers.0.self_attn.{larger}.weight"] *= factor
    tensors[f"model.layers.0.self_attn.{smaller}.weight"] /= factor
    save_file(tensors, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize(("larger", "smaller"), [("v_proj", "o_proj"), ("k_proj", "q_proj")])
def test_an_overflow_of_the_kv_cache_fails_with_a_remedy_that_works(cpp, tmp_path, larger, smaller):
    folder = rescaled(tmp_path, larger, smaller)
    (chunk,) = chunks_for(load(folder), {"inputs": "my garden"})
    assert (chunk.status, "option.dtype=fp32" in chunk.data) == (500, True)
    assert divergence_from(in_transformers(folder), load(folder, dtype="fp32"), [random_prompt(20)]) < 1e-8


def test_values_too_small_for_the_kv_cache_are_reported_once(cpp, tmp_path, caplog):
    load(write_llama(tmp_path / "ordinary", torch.bfloat16))
    load(rescaled(tmp_path / "small", larger="o_proj", smaller="v_proj"))
    assert caplog.text.count("too small for fp16") == caplog.text.count("v_proj.weight has values too small") == 1


def test_a_norm_that_makes_the_keys_too_small_is_reported(cpp, tmp_path, caplog):
    file = write_llama(tmp_path, torch.bfloat16, model_type="qwen3", head_dim=16) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.0.self_attn.k_norm.weight"] /= 2.0**24
    save_file(tensors, file, {"format": "pt"})
    load(tmp_path)
    assert "k_norm.weight has values too small" in caplog.text


def test_int8_refuses_weights_that_its_scales_cannot_hold(tmp_path):
    with pytest.raises(LoadError, match=r"v_proj.*too large for fp16\. Remove option\.quantize"):
        load(rescaled(tmp_path, "v_proj", "o_proj", factor=2.0**30), quantize="int8")
