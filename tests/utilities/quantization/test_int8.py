"""option.quantize=int8, against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import in_peft, write_adapter
from tests.support.checkpoints import GPT_SIZES, LLAMA_DESCENDANTS, write_llama, write_model, write_mpt
from tests.support.driving import (
    divergence,
    divergence_from,
    in_transformers,
    load,
    mean_divergence_on_text,
    random_prompt,
    trace,
)
from utilities.quantization.formats import INT8
from utilities.quantization.rounding import quantize

PROMPTS = [random_prompt(length, seed=length) for length in (35, 2)]


def test_each_weight_is_within_half_a_step_of_its_own_group():
    weight = torch.randn(5, 80, generator=torch.Generator().manual_seed(0))
    weight[:, 32:64] *= 1000
    weight[0] = 0
    error = (quantize(weight, INT8, weight.device).dequantize() - weight).abs()
    for group, errors in zip(weight.split(32, dim=1), error.split(32, dim=1), strict=True):
        assert (errors.amax(1) <= group.abs().amax(1) / 127 * 0.501).all()


def round_the_checkpoint(folder):
    """To values that int8 holds exactly, so that only the kernels' own error is left."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            tensors[name] = quantize(tensor, INT8, tensor.device).dequantize()
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def test_the_kernels_add_next_to_nothing_to_the_rounding_with_an_adapter_or_without(tmp_path, any_backend):
    base = round_the_checkpoint(write_llama(tmp_path / "base"))
    adapter = write_adapter(tmp_path / "adapter", base)
    service = load(base, dtype="fp32", quantize="int8", adapters={"a": adapter}, max_model_len=64, **any_backend)
    oracles = [in_transformers(base), in_peft(adapter, base)]
    for oracle, (tokens, logits) in zip(oracles, trace(service, PROMPTS, 3, [None, "a"]), strict=True):
        assert divergence(oracle(tokens[:-1])[-3:], logits) < 1e-6


@pytest.mark.parametrize("family", LLAMA_DESCENDANTS)
def test_the_kernels_add_next_to_nothing_in_llamas_descendants(tmp_path, backend, family):
    folder = round_the_checkpoint(write_model(tmp_path, LLAMA_DESCENDANTS[family]))
    service = load(folder, dtype="fp32", quantize="int8", attention_backend=backend)
    assert set(service.spec.quantization.formats.values()) == {INT8}
    assert divergence_from(in_transformers(folder), service, PROMPTS, new_tokens=3) < 1e-6


@pytest.mark.parametrize("family", ["mpt", "gpt2"])
def test_other_layouts_are_rounded_and_stay_close(tmp_path, backend, family):
    folder = write_mpt(tmp_path) if family == "mpt" else write_model(tmp_path, {"model_type": "gpt2", **GPT_SIZES})
    service = load(folder, dtype="fp32", quantize="int8", attention_backend=backend)
    assert 1e-6 < divergence_from(in_transformers(folder), service, PROMPTS) < 5e-3


def test_smollm_on_real_text(smollm):
    """The limit is what llama.cpp's q8_0 reaches. docs/performance.md has both on a longer text."""
    assert 1e-4 < mean_divergence_on_text(in_transformers(smollm), load(smollm, quantize="int8")) < 0.0038
