"""option.quantize=int4, at load and in a package, against transformers and the compressed-tensors library."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import write_adapter
from tests.support.checkpoints import GPT_SIZES, LLAMA_DESCENDANTS, write_llama, write_model, write_mpt
from tests.support.driving import divergence, in_transformers, load, mean_divergence_on_text, random_prompt, trace
from tests.support.ranks import LIMITS, on_threads
from tests.support.tools import djl_llm
from utilities.errors import LoadError
from utilities.model.parameters import tensor_shapes, weight_bytes
from utilities.quantization.grouping import format_for
from utilities.quantization.rounding import quantize

PROMPTS = [random_prompt(length, seed=length) for length in (35, 2)]
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
MODELS = {
    "llama": lambda folder: write_llama(folder, **SIZES),
    "mpt": write_mpt,
    "gpt2, which is transposed": lambda folder: write_model(folder, {"model_type": "gpt2", **GPT_SIZES}),
    "granitemoe, with part of a block": lambda folder: write_model(folder, LLAMA_DESCENDANTS["granitemoe"]),
    "mixtral": lambda folder: write_model(folder, LLAMA_DESCENDANTS["mixtral"] | SIZES),
}


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_each_weight_is_within_a_step_of_its_own_block(bits):
    weight = torch.randn(5, 160, generator=torch.Generator().manual_seed(0))
    weight[:, 64:128] = weight[:, 64:128] * 1000 + 500
    weight[0] = 0
    error = (quantize(weight, format_for(bits, 64), weight.device).dequantize() - weight).abs()
    for block, errors in zip(weight.split(64, dim=1), error.split(64, dim=1), strict=True):
        step = (block.amax(1) - block.amin(1)) / (2**bits - 1)
        assert (errors.amax(1) <= step).all()
        assert (errors.square().mean(1).sqrt() <= step * 0.35).all()


def test_the_inputs_that_matter_get_the_smaller_errors():
    weight, importance = torch.randn(200, 64, generator=torch.Generator().manual_seed(0)), torch.ones(64)
    importance[3] = 1000
    plain, weighted = (quantize(weight, format_for(4, 64), weight.device, each) for each in (None, importance))
    assert (weighted.dequantize() - weight)[:, 3].norm() < 0.7 * (plain.dequantize() - weight)[:, 3].norm()


def test_smollm_on_real_text(smollm):
    """docs/performance.md compares larger models with llama.cpp's Q4_K_M, on a longer text."""
    service = load(smollm, quantize="int4")
    assert 0.01 < mean_divergence_on_text(in_transformers(smollm), service) < 0.2
    parameters = sum(map(math.prod, tensor_shapes(service.spec).values()))
    assert 4 < 8 * weight_bytes(service.spec, torch.bfloat16.itemsize) / parameters < 5.1


@pytest.mark.parametrize(("name", "value"), [*((name, "int4") for name in MODELS), ("llama", "int8")])
def test_a_package_has_small_weights_that_give_the_same_bits(cpp, tmp_path, name, value):
    source, package = MODELS[name](tmp_path / "source"), tmp_path / "package"
    djl_llm("package", source, package, "-o", f"quantize={value}")
    assert f"quantize={value}" in (package / "serving.properties").read_text()
    stored = load_file(package / "checkpoint" / "model-00001.safetensors")
    assert sum(tensor.nbytes for tensor in stored.values()) < (source / "model.safetensors").stat().st_size * 0.55
    assert not (package / "checkpoint" / "model.safetensors").exists()
    expected, actual = (trace(load(each, quantize=value), PROMPTS, 3) for each in (source, package / "checkpoint"))
    assert all(torch.equal(logits, same) for (_, logits), (_, same) in zip(expected, actual, strict=True))


@pytest.mark.parametrize("value", ["int4", "int8"])
def test_transformers_reads_a_packages_weights(tmp_path, any_backend, value):
    djl_llm("package", MODELS["llama"](tmp_path / "source"), tmp_path / "package", "-o", f"quantize={value}")
    folder = tmp_path / "package" / "checkpoint"
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["format"] == "pack-quantized"
    oracle, service = in_transformers(folder), load(folder, dtype="fp32", max_model_len=64, **any_backend)
    rounds_inputs = value == "int4" and any_backend["attention_backend"] == "cpu"
    for tokens, logits in trace(service, PROMPTS, 3):
        assert divergence(oracle(tokens[:-1])[-3:], logits) < (2e-2 if rounds_inputs else 1e-6)


def test_weights_too_large_for_the_scales_are_refused_before_they_are_packaged(tmp_path):
    tensors = load_file(write_llama(tmp_path / "source") / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] *= 1e8
    save_file(tensors, tmp_path / "source" / "model.safetensors")
    with pytest.raises(LoadError, match=r"up_proj\.weight has values too large for fp16"):
        djl_llm("package", tmp_path / "source", tmp_path / "package", "-o", "quantize=int4")
    assert [each.name for each in tmp_path.iterdir()] == ["source"]


def test_an_adapter_over_two_ranks(tmp_path, monkeypatch):
    """Each rank's inputs are whole blocks here, so they are rounded as one rank would round them."""
    folder = write_llama(tmp_path / "base", hidden_size=256, intermediate_size=256, num_attention_heads=4)
    options = {
        "quantize": "int4",
        "attention_backend": "torch",
        "adapters": {"a": write_adapter(tmp_path / "a", folder)},
    }
    whole = trace(load(folder, **options, **LIMITS), PROMPTS, 3, ["a", None])
    with on_threads(monkeypatch, folder, 2, **options) as service:
        for (_, expected), (_, logits) in zip(whole, trace(service, PROMPTS, 3, ["a", None]), strict=True):
            assert divergence(expected, logits) < 1e-8


@pytest.mark.parametrize(("value", "instead"), [("awq", "int4"), ("bitsandbytes8", "int8"), ("fp8", "int8")])
def test_a_value_that_we_lack_says_what_to_use(tiny_mpt, caplog, value, instead):
    assert load(tiny_mpt, quantize=value).spec.quantization is None
    assert f"option.quantize has no effect as {value}. To quantize while loading, set it to {instead}." in caplog.text
