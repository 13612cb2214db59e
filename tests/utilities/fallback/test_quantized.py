"""option.quantize on the fallback: each kind of model gives transformers' logits for the rounded weights."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.support.checkpoints import llama_config, without_theta, write_model
from tests.support.driving import (
    divergence_from,
    generate,
    in_transformers,
    load,
    load_generic,
    mean_divergence_on_text,
    random_prompt,
)
from tests.support.tools import variation
from utilities.checkpoint.reader import Checkpoint
from utilities.fallback.dtype import loaded_bytes
from utilities.fallback.kernel_weight import KernelWeight
from utilities.fallback.matrices import MatrixMover

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 68}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 12, "pad_token_id": 0}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 32}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
SMALL_MLPS = {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
MODELS = {
    "latent attention": llama_config(model_type="deepseek_v3", num_key_value_heads=6, **LATENT, **EXPERTS)
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "qwen4": without_theta(llama_config(model_type="qwen4_text", head_dim=32, **DELTA, **INDEXER))
    | {"layer_types": ["linear_attention", "full_attention"], "hc_lowrank": 8, "rope_parameters": MROPE},
    "recurrent": {"model_type": "mamba", "hidden_size": 72, "num_hidden_layers": 2},
    "experts by input": llama_config(model_type="gpt_oss", **LOCAL_EXPERTS),
    "experts at once": llama_config(model_type="llama4_text", intermediate_size_mlp=64, **LOCAL_EXPERTS),
    "experts as one weight": llama_config(model_type="granitemoeshared", shared_intermediate_size=64, **LOCAL_EXPERTS),
    "tied, and by input": {"model_type": "gpt2", "n_embd": 72, "n_head": 4, "n_layer": 1},
}


def with_rounded_weights(folder, service, least, most):
    """Return transformers' own model with the service's matrices, whose errors must all be in this range."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for name, weight in service.backend.module.named_parameters():
        original = model.get_parameter(name)
        is_large = weight.ndim > 1 and min(weight.shape[-2:]) >= 64
        assert isinstance(weight, KernelWeight) == (is_large and "wpe" not in name)
        if isinstance(weight, KernelWeight):
            rounded = weight.clone()
            weight.held.unpacked = None  # so that the service stays on the kernels
            assert least < (rounded - original).norm() / original.norm() < most, name
            original.copy_(rounded)
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0]


# With int4, the C++ kernels round their inputs too much for a comparison as close as this.
@pytest.mark.parametrize(
    ("backend_name", "quantize", "errors"), [("auto", "int8", (1e-3, 0.01)), variation("torch", "int4", (0.01, 0.12))]
)
@pytest.mark.parametrize("kind", MODELS)
def test_each_kind_of_model_is_quantized(tmp_path, caplog, kind, backend_name, quantize, errors):
    if MODELS[kind]["model_type"] not in CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    caplog.set_level(logging.INFO)
    folder = write_model(tmp_path, MODELS[kind], torch.bfloat16)
    service = load_generic(folder, quantize=quantize, attention_backend=backend_name)
    prompts = [random_prompt(45), random_prompt(3, seed=1)]
    generate(service, "my garden", max_new_tokens=2)
    assert f"{quantize} weights" in caplog.text
    assert "unpacked" not in caplog.text
    assert divergence_from(with_rounded_weights(folder, service, *errors), service, prompts, new_tokens=4) < 1e-4


@pytest.mark.variation
def test_a_real_model_in_int4_is_batched_and_close_to_the_original(smollm, caplog):
    service = load_generic(smollm, quantize="int4")
    assert "take turns" not in caplog.text
    assert 0.01 < mean_divergence_on_text(in_transformers(smollm), service) < 0.15


@pytest.mark.parametrize("stated", ["bfloat16", "float32"])
def test_a_load_widens_no_matrix_and_keeps_no_stack_of_experts(tmp_path, monkeypatch, cpp, stated):
    move_all, seen = MatrixMover.move_all, {}

    def look_and_move(self, model):
        seen.update({name: (type(each), each.dtype) for name, each in model.model.named_parameters()})
        move_all(self, model)

    monkeypatch.setattr(MatrixMover, "move_all", look_and_move)
    load(write_model(tmp_path, MODELS["latent attention"] | {"torch_dtype": stated}, torch.bfloat16), quantize="int4")
    as_stored = (torch.nn.Parameter, torch.bfloat16)
    assert seen["embed_tokens.weight"] == seen["layers.0.mlp.up_proj.weight"] == as_stored
    assert seen["norm.weight"] == (torch.nn.Parameter, torch.float32)
    experts = {seen[name] for name in seen if ".experts." in name}
    assert experts == {(KernelWeight, torch.float32) if "layers.1.mlp.experts.down_proj" in seen else as_stored}


def test_fp32_rounds_no_expert_to_the_type_that_the_config_states(tmp_path):
    folder = write_model(tmp_path, MODELS["latent attention"] | {"torch_dtype": "bfloat16"})
    file = folder / "model.safetensors"
    beyond_bf16 = {name: tensor * 1.003 for name, tensor in load_file(file).items()}
    save_file(beyond_bf16, file, {"format": "pt"})
    assert divergence_from(in_transformers(folder), load(folder, dtype="fp32"), [random_prompt(9)]) < 1e-9


@pytest.mark.parametrize(("stored", "stated"), [(torch.float32, "bfloat16"), (torch.bfloat16, "float32")])
def test_the_memory_that_weights_take_goes_by_their_files(tmp_path, stored, stated):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "opt", "torch_dtype": stated}))
    torch.save({"bias": torch.ones(9), "weight": torch.ones(500, 1000, dtype=stored)}, tmp_path / "pytorch_model.bin")
    assert loaded_bytes(Checkpoint(tmp_path), "auto", "int8") == pytest.approx(500_000, rel=0.1)


def test_an_encoder_decoder_is_quantized(tmp_path):
    folder = write_model(
        tmp_path, {"model_type": "bart", "d_model": 64, "encoder_layers": 1, "decoder_layers": 1} | SMALL_MLPS
    )
    exact, rounded = (
        generate(load(folder, **options), "my garden", max_new_tokens=3)["details"]["tokens"][0]["log_prob"]
        for options in ({}, {"quantize": "int8"})
    )
    assert 1e-5 < abs(rounded - exact) < 0.1


def test_a_model_whose_matrices_stay_in_torch_says_so(tmp_path, caplog):
    load(write_model(tmp_path, MODELS["recurrent"] | {"hidden_size": 16}), quantize="int8")
    assert "leaves 100% of the weights unrounded, such as backbone.embeddings.weight" in caplog.text


def test_an_offloaded_model_says_that_it_is_not_quantized(tmp_path, caplog):
    service = load(write_model(tmp_path, MODELS["recurrent"]), quantize="int8", device_map="auto")
    assert "option.quantize has no effect on this model, because its layers are placed" in caplog.text
    assert service.backend.quantize is None
