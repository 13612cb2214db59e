"""Every tensor of a checkpoint is used, known to be harmless, or a reason to refuse it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForMaskedLM

from tests.support.adapters import write_adapter
from tests.support.checkpoints import llama_config, write_encoder, write_model
from tests.support.driving import ask, divergence_from, in_transformers, load, random_prompt
from tests.support.saving import VISION, edit_json, load_model, save_model
from utilities.errors import LoadError

on_both_runners = pytest.mark.parametrize("model_type", ["llama", "starcoder2"])
PROMPTS = [random_prompt(20)]
HARMLESS = {
    "rope.freqs": torch.ones(4),
    "model.image_newline": torch.ones(4),
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6),
    "model.layers.0.self_attn.bias": torch.ones(1, 1, 8, 8).tril(),
    "model.layers.0.self_attn.masked_bias": torch.tensor(-1e4),
    "model.layers.0.self_attn.k_proj.k_scale": torch.ones(1),
    "model.layers.0.self_attn.q_proj.input_scale": torch.ones(1),
    "model.layers.2.eh_proj.weight": torch.ones(2, 2),  # a layer for multi-token prediction
    "mtp.fc.weight": torch.ones(2, 2),
    "model.vision_tower.patch_embedding.weight": torch.ones(2, 2),
    "lm_head.bias": torch.zeros(307),
}
GEMMA_4 = llama_config(
    model_type="gemma4_text",
    head_dim=16,
    global_head_dim=32,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
    sliding_window=8,
    layer_types=["sliding_attention", "full_attention"],
    hidden_size_per_layer_input=0,
    use_bidirectional_attention="vision",
    tie_word_embeddings=True,
)
del GEMMA_4["rope_theta"]


def change_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.unlink()  # transformers may still have it mapped
    save_file(tensors | change(tensors), file, {"format": "pt"})
    return folder


def in_fp8(folder):
    """Give each layer's matrices one scale, as ModelOpt does. Return an oracle that has the rounded weights."""
    parts = {}

    def round_matrices(tensors):
        rounded = {}
        for name in (name for name in tensors if name.endswith("_proj.weight")):
            scale = tensors[name].abs().max() / 448
            parts[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            parts[f"{name}_scale"], parts[name.replace("weight", "input_scale")] = scale, torch.tensor(0.1)
            rounded[name] = parts[name].float() * scale
        return rounded

    oracle = in_transformers(change_tensors(folder, round_matrices))
    change_tensors(folder, lambda _: parts)
    return oracle


def describe_fp8(folder, how):
    if how == "hf_quant_config.json":
        (folder / how).write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}))
    elif how:
        details = {"quant_algo": "FP8"} if how == "modelopt" else {"activation_scheme": "static"}
        edit_json(folder / "config.json", quantization_config={"quant_method": how, **details})


@on_both_runners
def test_what_real_checkpoints_leave_over_is_harmless(tmp_path, model_type):
    folder = write_model(tmp_path, llama_config(model_type=model_type, num_nextn_predict_layers=1))
    oracle = in_transformers(folder)
    assert divergence_from(oracle, load(change_tensors(folder, lambda _: HARMLESS), dtype="fp32"), PROMPTS) < 1e-8


@on_both_runners
@pytest.mark.parametrize(
    "name",
    ["model.layers.0.self_attn.sinks", "model.layers.2.mlp.up_proj.weight", "lm_head.bias", "model.layers.0.mlp.bias"],
)
def test_any_other_tensor_is_refused_by_name(tmp_path, model_type, name):
    folder = write_model(tmp_path, llama_config(model_type=model_type))
    with pytest.raises(LoadError, match=f"1 tensors.* such as {name}"):
        load(change_tensors(folder, lambda _: {name: torch.ones(6)}))


@pytest.mark.parametrize("how", ["modelopt", "hf_quant_config.json", "fp8"])
def test_fp8_with_a_scale_for_each_matrix_is_read_by_our_decoder(tmp_path, how):
    oracle = in_fp8(write_model(tmp_path, llama_config(model_type="qwen3", head_dim=16)))
    describe_fp8(tmp_path, how)
    assert divergence_from(oracle, load(tmp_path, attention_backend="torch", dtype="fp32"), PROMPTS) < 2e-3


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("modelopt", "is quantized with 'modelopt', which transformers"),
        ("hf_quant_config.json", "is quantized with 'modelopt', which transformers"),
        ("fp8", "weight_scale|transformers cannot load"),
        (None, "such as .*weight_scale"),
    ],
)
def test_and_is_refused_where_transformers_would_drop_the_scales(tmp_path, how, message):
    in_fp8(write_model(tmp_path, llama_config(model_type="exaone4")))
    describe_fp8(tmp_path, how)
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


def test_an_embedder_may_drop_a_head_and_nothing_of_its_layers(tmp_path):
    folder = write_encoder(tmp_path, model_class=AutoModelForMaskedLM)
    assert len(ask(load(folder, task="text-embedding"), {"input": "hi"})["data"][0]["embedding"]) == 32
    change_tensors(folder, lambda _: {"bert.encoder.layer.0.output.dense.weight_scale": torch.ones(1)})
    with pytest.raises(LoadError, match=r"such as .*dense\.weight_scale"):
        load(folder, task="text-embedding")


def test_an_adapter_beside_whole_weights_is_not_applied_by_transformers_either(tmp_path):
    folder = write_model(tmp_path / "model", llama_config(model_type="starcoder2"))
    oracle = in_transformers(folder)
    write_adapter(folder, write_model(tmp_path / "other", llama_config(model_type="starcoder2")))
    assert divergence_from(oracle, load(folder, dtype="fp32"), PROMPTS) < 1e-8


@pytest.mark.skipif("gemma4" not in CONFIG_MAPPING, reason="this transformers has no Gemma 4")
@pytest.mark.parametrize("experts", [{}, {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}], ids=len)
def test_a_gemma_4_whose_layers_have_other_sizes_of_head(tmp_path, experts):
    vision = {key: value for key, value in VISION.items() if key != "image_size"}
    vision |= {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 16}
    text = GEMMA_4 | experts | {"moe_intermediate_size": 16}
    folder = save_model(tmp_path, {"model_type": "gemma4", "text_config": text, "vision_config": vision})
    model = load_model(folder)
    oracle = torch.no_grad()(lambda tokens: model(input_ids=torch.tensor([tokens])).logits[0])
    assert divergence_from(oracle, load(folder, dtype="fp32"), [*PROMPTS, random_prompt(3)]) < 1e-8

    change_tensors(folder, lambda _: {"model.language_model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)})
    with pytest.raises(LoadError, match=r"such as .*up_proj\.weight_scale"):
        load(folder)
