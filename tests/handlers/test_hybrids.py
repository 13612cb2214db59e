"""The families with recurrent layers against transformers. tests/utilities/engine/test_hybrid_cache.py serves them."""

import shutil
import statistics

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import adapters, quantizers
from tests.support.driving import (
    divergence,
    divergence_from,
    every_logit,
    in_transformers,
    load,
    random_prompt,
    trace,
)
from tests.support.hybrids import HYBRIDS, ROPE, with_long_memory, write_hybrid
from tests.support.ranks import on_threads
from tests.support.saving import edit_json, load_model, save_model
from tests.support.tools import variation
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, UnavailableError
from utilities.kernels.cpu.recorder import Recorder
from utilities.loading.self_check import check_backend
from utilities.model.parameters import quantizable_modules
from utilities.model.recipes import round_module
from utilities.model.weights import StoredWeights

PROMPTS = [random_prompt(length, seed=length) for length in (1, 70)]
OPTIONS = {"dtype": "fp32", "max_rolling_batch_prefill_tokens": 23, "max_rolling_batch_size": 2, "max_model_len": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
ALIGNED_QWEN = HYBRIDS["qwen3_5"] | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
ALIGNED_QWEN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 4, "linear_num_value_heads": 32}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72, "patch_size": 4}

# These leave the tensors as they are, so each can also be shown to matter.
BEHAVIOURS = [
    ("qwen3_5", {"rms_norm_eps": 0.1}),
    ("qwen3_5", {"hidden_act": "gelu"}),
    ("qwen3_5", {"rope_parameters": ROPE | YARN | {"partial_rotary_factor": 0.5}}),
    ("qwen3_next", {"norm_topk_prob": False}),
    ("lfm2", {"norm_eps": 0.1}),
    ("lfm2_moe", {"norm_topk_prob": False, "routed_scaling_factor": 1.5}),
    ("granite", {"position_embedding_type": "rope"}),
    ("granite", {"rms_norm_eps": 0.1}),
    ("nemotron_h", {"layer_norm_epsilon": 0.1}),
    ("nemotron_h", {"mamba_hidden_act": "relu"}),
    ("nemotron_h", {"n_group": 3, "topk_group": 1}),
]
SHAPES = [
    ("qwen3_5", {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2}),
    ("qwen3_next", {"mlp_only_layers": [1], "layer_types": None, "full_attention_interval": 3}),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "layer_types": None, "full_attn_idxs": [0]}),
    ("lfm2_moe", {"use_expert_bias": False}),
    ("granite", {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False, "num_local_experts": 0}),
    ("granite", {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "num_local_experts": 0}),
    ("nemotron_h", {"moe_latent_size": 36, "use_bias": True}),
]


def named(value):
    return ",".join(value) if isinstance(value, dict) else value


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_hybrid(tmp_path_factory.mktemp(family), config) for family, config in HYBRIDS.items()}


@pytest.mark.parametrize("family", HYBRIDS)
def test_matches_transformers(folders, any_backend, family):
    service = load(folders[family], **any_backend, **OPTIONS)
    assert service.spec is not None
    assert divergence_from(in_transformers(folders[family]), service, PROMPTS, new_tokens=3) < 1e-8


@pytest.mark.parametrize(("family", "changes"), SHAPES + BEHAVIOURS, ids=named)
def test_each_option_is_honoured(tmp_path, folders, family, changes):
    oracle = in_transformers(write_hybrid(tmp_path, HYBRIDS[family] | changes))
    service = load(tmp_path, **OPTIONS)
    assert service.spec is not None
    assert divergence_from(oracle, service, PROMPTS[1:], new_tokens=3) < 1e-8
    if (family, changes) in BEHAVIOURS:
        assert divergence(oracle(PROMPTS[1]), in_transformers(folders[family])(PROMPTS[1])) > 1e-4


def test_the_self_check_notices_a_back_end_that_loses_its_states(cpp, monkeypatch, folders):
    service = load(folders["nemotron_h"], **OPTIONS)
    check_backend(service.backend, service.spec)
    state = Recorder._state
    monkeypatch.setattr(Recorder, "_state", lambda recorder, cache: state(recorder, cache._replace(offset=0)))
    with pytest.raises(UnavailableError, match="failed the self-check"):
        check_backend(service.backend, service.spec)


def write_as_published(folder, family, **changes):
    """Qwen3.5 comes with a vision tower and a head for multi-token prediction, and with its experts stacked."""
    text = HYBRIDS[family] | changes
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": VISION}
    model = load_model(with_long_memory(save_model(folder, config)))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert "model.visual.pos_embed.weight" in tensors
    layer = "model.language_model.layers.1."
    tensors |= {name.replace(layer, "mtp.layers.0."): tensors[name].clone() for name in tensors if layer in name}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return model


def logits_of(model):
    return torch.no_grad()(lambda tokens: model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0])


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_as_it_is_published(tmp_path, family):
    oracle = logits_of(write_as_published(tmp_path, family))
    service = load(tmp_path, **OPTIONS)
    assert service.spec is not None
    assert divergence_from(oracle, service, PROMPTS[1:], new_tokens=3) < 1e-8


def test_the_text_model_of_lfm2_vl(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "lfm2_vl", "text_config": HYBRIDS["lfm2"], "projector_hidden_size": 8}
    save_model(tmp_path, config | {"vision_config": vision | {"model_type": "siglip2_vision_model"}})
    service = load(tmp_path, **OPTIONS)
    assert service.spec is not None
    assert divergence_from(logits_of(load_model(tmp_path)), service, PROMPTS[1:], new_tokens=3) < 1e-8


def test_qwen3_5_as_transformers_saves_its_text_model(tmp_path):
    """A fine-tune has the text model's config, and still the names of the whole model's tensors."""
    write_as_published(tmp_path, "qwen3_5")
    adapters.in_transformers(tmp_path).save_pretrained(tmp_path / "text")
    for file in tmp_path.glob("tokenizer*"):
        file.rename(tmp_path / "text" / file.name)
    assert "model.language_model.norm.weight" in load_file(tmp_path / "text/model.safetensors")
    service = load(tmp_path / "text", **OPTIONS)
    assert service.spec is not None
    assert divergence_from(in_transformers(tmp_path / "text"), service, PROMPTS[1:], new_tokens=3) < 1e-8


def test_nemotron_under_the_names_that_transformers_has_in_memory(tmp_path):
    model = adapters.in_transformers(write_hybrid(tmp_path, HYBRIDS["nemotron_h"]))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    assert divergence_from(logits_of(model), load(tmp_path, **OPTIONS), PROMPTS[1:], new_tokens=3) < 1e-8


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("granite", {"mamba_d_conv": 9}, "span 9 tokens"),
        ("lfm2", {"conv_L_cache": 9}, "span 9 tokens"),
        ("qwen3_5", {"linear_key_head_dim": 260}, "260 wide"),
    ],
    ids=named,
)
def test_what_the_decoder_lacks_falls_back_and_says_why(tmp_path, caplog, family, changes, reason):
    service = load(write_hybrid(tmp_path, HYBRIDS[family] | changes), dtype="fp32")
    assert service.spec is None
    assert reason in caplog.text
    assert divergence_from(in_transformers(tmp_path), service, [PROMPTS[1][:20]], new_tokens=1) < 1e-8


def test_a_model_with_no_attention_is_not_for_our_decoder(tmp_path):
    folder = write_hybrid(tmp_path, HYBRIDS["lfm2"] | {"layer_types": ["conv"] * 3})
    with pytest.raises(LoadError, match="recurrent layers and no attention"):
        load(folder, attention_backend="cpu")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {"output_gate_type": "sigmoid"}),
        ("qwen3_5", {"attn_output_gate": False}),
        ("granite", {"time_step_limit": [0.1, 1.0]}),
        ("nemotron_h", {"time_step_limit": [0.1, 1.0]}),
        ("nemotron_h", {"sliding_window": 9}),
        ("nemotron_h", {"attention_bias": True}),
    ],
    ids=named,
)
def test_what_transformers_would_ignore_is_refused(tmp_path, folders, family, changes):
    folder = shutil.copytree(folders[family], tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(LoadError, match=f"{named(changes)}.*transformers cannot be trusted"):
        load(folder)


def test_a_published_qwen3_5_falls_back_too(tmp_path):
    oracle = logits_of(write_as_published(tmp_path, "qwen3_5", linear_conv_kernel_dim=9))
    service = load(tmp_path, dtype="fp32")
    assert service.spec is None
    assert divergence_from(oracle, service, [PROMPTS[1][:20]], new_tokens=3) < 1e-8


@pytest.mark.parametrize(
    ("family", "ranks"),
    [("qwen3_5", 2), ("qwen3_next", 3), ("lfm2", 2), ("granite", 2), ("nemotron_h", 3), variation("nemotron_h", 2)],
)
def test_ranks_match_transformers_with_an_adapter_and_without(cpp, tmp_path, monkeypatch, folders, family, ranks):
    """With three ranks, or with Granite's one group, several share a key head."""
    base, prompt = folders[family], PROMPTS[1][:40]
    projections = r".*\.(in_proj\w*|q_proj|(linear_attn|conv)\.out_proj)"  # peft refuses Mamba's out_proj
    adapter = adapters.write_adapter(tmp_path, base, target_modules=projections)
    with on_threads(monkeypatch, base, ranks) as service:
        service.adapters.begin("tuned", adapter).result()
        plain, tuned = trace(service, [prompt] * 2, 3, adapters=[None, "tuned"])
    for (tokens, logits), oracle in [(plain, in_transformers(base)), (tuned, adapters.in_peft(adapter, base))]:
        assert divergence(oracle(tokens[:-1])[-3:], logits) < 1e-8
    assert divergence(plain[1], tuned[1]) > 1e-3


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("qwen3_5", "int4"), ("qwen3_next", "int8"), ("lfm2", "int4"), ("nemotron_h", "int4"), variation("lfm2", "int8")],
)
def test_quantized_weights_give_what_transformers_makes_of_the_same_rounding(tmp_path, folders, family, quantize):
    """The torch back end multiplies exactly. The C++ one rounds its inputs too, so it only comes close."""
    folder = shutil.copytree(folders[family], tmp_path / "rounded")
    options = {"quantize": quantize, "dtype": "fp32", "max_model_len": 128}
    exact, fastest = load(folder, attention_backend="torch", **options), load(folder, **options)
    weights, tensors = StoredWeights(Checkpoint(folders[family]), exact.spec), load_file(folder / "model.safetensors")
    for module in quantizable_modules(exact.spec):
        rounded = round_module(weights.read(module.weight), module, exact.spec, weights, torch.device("cpu"))
        tensors[module.weight] = rounded.dequantize().contiguous()
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    expected = in_transformers(folder)(PROMPTS[1])
    assert divergence(expected, every_logit(exact, PROMPTS[1])) < 1e-7
    assert statistics.median(map(divergence, expected, every_logit(fastest, PROMPTS[1]))) < 0.01


def test_a_checkpoint_with_every_projection_quantized_already(tmp_path):
    """That includes the two small ones which `quantize` leaves alone."""
    quantized, dense = quantizers.with_gptq(write_hybrid(tmp_path / "base", ALIGNED_QWEN), tmp_path)
    service = load(quantized, attention_backend="torch", **OPTIONS)
    assert any("in_proj_a.qweight" in name for name in Checkpoint(quantized).tensor_names)
    assert divergence_from(in_transformers(dense), service, PROMPTS[1:], new_tokens=3) < 1e-4
