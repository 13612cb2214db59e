"""Values that a bf16 checkpoint holds and fp16 cannot are never changed in silence."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_llama
from tests.support.driving import chunks_for, divergence_from, in_transformers, load, random_prompt
from utilities.errors import LoadError
from utilities.kernels.cpu.library import usable_instruction_sets

pytestmark = pytest.mark.skipif("NEON-BF16" in usable_instruction_sets(), reason="the KV cache has bf16's range here")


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


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"quantize": "int8"}], ids=str)
def test_an_underflow_that_matters_is_refused_with_a_remedy_that_works(cpp, tmp_path, options):
    folder = rescaled(tmp_path, larger="o_proj", smaller="v_proj", factor=2.0**26)
    with pytest.raises(LoadError, match=r"[vo]_proj\.weight has values too (small|large) for fp16"):
        load(folder, **options)
    assert divergence_from(in_transformers(folder), load(folder, dtype="fp32"), [random_prompt(20)]) < 1e-8


def scale_tensors(folder, factors):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, factor in factors.items():
        tensors[f"model.layers.0.self_attn.{name}.weight"] *= factor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_so_is_one_in_a_norm_or_in_only_some_rows(cpp, tmp_path):
    qwen = write_llama(tmp_path / "qwen", torch.bfloat16, model_type="qwen3", head_dim=16)
    with pytest.raises(
        LoadError, match=r"k_norm\.weight has values too small for fp16, and .*q_norm\.weight magnifies"
    ):
        load(scale_tensors(qwen, {"k_norm": 2.0**-24, "q_norm": 2.0**24}))

    of_values = torch.tensor([2.0**-26] * 12 + [1] * 12)
    factors = {"v_proj": of_values[:, None], "o_proj": 1 / of_values.repeat_interleave(3)}
    with pytest.raises(LoadError, match=r"v_proj\.weight has values too small.*option\.dtype=fp32"):
        load(scale_tensors(write_llama(tmp_path / "llama", torch.bfloat16), factors))


def test_a_dead_layer_is_served_as_it_is(cpp, tmp_path):
    folder = scale_tensors(write_llama(tmp_path, torch.bfloat16), {"v_proj": 2.0**-26})
    assert divergence_from(in_transformers(folder), load(folder), [random_prompt(20)]) < 5e-4


def test_int8_refuses_weights_that_its_scales_cannot_hold(tmp_path):
    with pytest.raises(LoadError, match=r"v_proj.*too large for fp16\. Remove option\.quantize"):
        load(rescaled(tmp_path, "v_proj", "o_proj", factor=2.0**30), quantize="int8")
