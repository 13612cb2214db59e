"""The families that have sinks, shared experts or per-layer inputs, and their like, against transformers and peft."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, Mxfp4Config

from tests.support.adapters import in_peft, write_adapter
from tests.support.checkpoints import NEWER_FAMILIES, write_model
from tests.support.driving import divergence, divergence_from, in_transformers, load, random_prompt, trace
from tests.support.ranks import LIMITS, on_threads
from tests.support.saving import edit_json, rewrite_tensors, save_model, with_mxfp4_experts
from tests.support.tools import variation
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.kernels.reference import TorchOperations
from utilities.loading.backend_selection import select_converter
from utilities.lora.merging import write_merged
from utilities.lora.peft import PeftAdapter
from utilities.model.saving import write_quantized
from utilities.quantization.formats import INT8, MXFP4

PROMPTS = [random_prompt(length, seed=length) for length in (1, 53)]
MINISTRAL_ROPE = NEWER_FAMILIES["ministral3"]["rope_parameters"]
# These leave the tensors as they are, so each can also be shown to matter.
BEHAVIOURS = [
    ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"llama_4_scaling_beta": 0.0}}),
    ("olmo3", {"rope_scaling": None}),
    ("mellum", {"norm_topk_prob": False}),
    ("glm4_moe", {"topk_group": 3}),
    ("glm4_moe", {"norm_topk_prob": False}),
    ("minimax_m2", {"rotary_dim": 16}),
    ("gemma4 e2b", {"sliding_window": 20}),
]
SHAPES = [
    ("glm4_moe", {"use_qk_norm": False, "n_shared_experts": 2, "first_k_dense_replace": 0}),
    ("gemma4 26b", {"enable_moe_block": False, "attention_bias": True}),
]


def named(value):
    return ",".join(value) if isinstance(value, dict) else value


def config_of(family):
    if NEWER_FAMILIES[family]["model_type"] not in CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {family}")
    return NEWER_FAMILIES[family]


def assert_matches(oracle, folder, **options):
    service = load(folder, **LIMITS | options)
    assert service.spec is not None
    assert divergence_from(oracle, service, PROMPTS, new_tokens=3) < 1e-8


@pytest.fixture(scope="module", params=NEWER_FAMILIES)
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), config_of(request.param))


def test_matches_transformers(model, any_backend):
    assert_matches(in_transformers(model), model, **any_backend)


def test_three_ranks_match_peft_and_transformers(tmp_path, monkeypatch, cpp, model):
    adapter = write_adapter(tmp_path, model)
    with on_threads(monkeypatch, model, 3, adapters={"a": adapter}) as service:
        (tokens, adapted), (plain_tokens, plain) = trace(service, PROMPTS[1:] * 2, 2, ["a", None])
    assert divergence(in_peft(adapter, model)(tokens[:-1])[-2:], adapted) < 1e-8
    assert divergence(in_transformers(model)(plain_tokens[:-1])[-2:], plain) < 1e-8
    assert divergence(plain[:1], adapted[:1]) > 1e-5


@pytest.mark.parametrize(("value", "limit"), [("int4", 0.5), variation("int8", 0.02)])
def test_rounded_weights_stay_close_and_keep_their_bits_when_saved_and_batched(tmp_path, cpp, model, value, limit):
    """A row's choice of experts may change, so it is the median row that is held to the limit."""
    service = load(model, quantize=value)
    saved = shutil.copytree(model, tmp_path / "saved", ignore=shutil.ignore_patterns("*.safetensors"))
    write_quantized(Checkpoint(model), service.spec, saved, select_converter(service.settings))
    ((tokens, logits),) = trace(service, PROMPTS[1:], 5)
    _, (_, packaged) = trace(load(saved, quantize=value, max_rolling_batch_prefill_tokens=20), PROMPTS, 5)
    assert torch.equal(logits, packaged)
    errors = sorted(map(divergence, in_transformers(model)(tokens[:-1])[-5:], logits))
    assert 1e-7 < errors[2] < limit


@pytest.mark.parametrize(("family", "changes"), BEHAVIOURS + SHAPES, ids=named)
def test_each_option_matches_transformers_and_matters(tmp_path, family, changes):
    oracle = in_transformers(write_model(tmp_path / "with", config_of(family) | changes))
    assert_matches(oracle, tmp_path / "with")
    if (family, changes) in BEHAVIOURS:
        without = in_transformers(write_model(tmp_path / "without", config_of(family)))
        assert divergence(oracle(PROMPTS[1]), without(PROMPTS[1])) > 1e-4


def test_gemma_4s_layers_that_write_no_cache_compute_only_the_sampled_rows(tmp_path, monkeypatch):
    service = load(write_model(tmp_path, config_of("gemma4 e2b")), attention_backend="torch")
    rows, attend = [], TorchOperations.attend
    monkeypatch.setattr(TorchOperations, "attend", lambda ops, x, *rest: rows.append(len(x)) or attend(ops, x, *rest))
    trace(service, PROMPTS[1:], 1)
    assert rows == [53, 53, 1, 1]


def test_gemma_4_as_transformers_saves_it_with_a_config_for_each_layer(tmp_path):
    assert_matches(in_transformers(save_model(tmp_path, config_of("gemma4 26b"))), tmp_path)


def test_gemma_4_as_published_with_keys_and_values_that_it_never_reads(tmp_path):
    oracle = in_transformers(write_model(tmp_path, config_of("gemma4 e2b")))
    unread = {f"model.layers.2.self_attn.{name}.weight": torch.ones(2) for name in ("k_proj", "v_proj", "k_norm")}
    rewrite_tensors(tmp_path, lambda tensors: tensors | unread)
    assert_matches(oracle, tmp_path)
    rewrite_tensors(tmp_path, lambda tensors: tensors | {"model.layers.1.self_attn.v_norm.weight": torch.ones(2)})
    with pytest.raises(LoadError, match=r"such as model\.layers\.1\.self_attn\.v_norm"):
        load(tmp_path)


def test_gemma_4_with_an_adapter_of_keys_and_values_that_it_never_reads(tmp_path):
    """A transformers that still had those modules let peft adapt them."""
    base = write_model(tmp_path / "base", config_of("gemma4 e2b"))
    adapter = write_adapter(tmp_path / "adapter", base, target_modules=["q_proj", "k_proj", "v_proj"])
    oracle, file = in_peft(adapter, base), adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    first = {name: tensor for name, tensor in tensors.items() if "layers.0." in name and "q_proj" not in name}

    def copy_to(layer):
        save_file(tensors | {name.replace(".0.", f".{layer}."): each.clone() for name, each in first.items()}, file)

    copy_to(2)
    ((tokens, logits),) = trace(load(base, adapters={"a": adapter}, **LIMITS), PROMPTS[1:], 2, ["a"])
    assert divergence(oracle(tokens[:-1])[-2:], logits) < 1e-8
    write_merged(PeftAdapter(adapter), Checkpoint(base), tmp_path)
    assert_matches(oracle, tmp_path)
    copy_to(4)
    with pytest.raises(LoadError, match=r"layers\.4.* matches no layer"):
        load(base, adapters={"a": adapter})


def write_fp8(plain, folder, block):
    """Copy a model with its layers' matrices in FP8, and leave in `plain` the values that those stand for."""
    generator, quantized = torch.Generator().manual_seed(0), {}

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"(_proj|\.w\d)\.weight", name)]:
            outputs, inputs = tensors[name].shape
            rows, columns = block or (outputs, inputs)
            scales = 2.0 ** -torch.randint(5, 9, (-(-outputs // rows), -(-inputs // columns)), generator=generator)
            by_weight = scales[torch.arange(outputs) // rows][:, torch.arange(inputs) // columns]
            quantized[name] = (tensors[name] / by_weight).to(torch.float8_e4m3fn)
            quantized[f"{name}_scale_inv"] = scales if block else scales.squeeze().bfloat16()
            if not block:
                quantized[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0).bfloat16()
            tensors[name] = quantized[name].float() * by_weight
        return tensors

    rewrite_tensors(plain, quantize)
    rewrite_tensors(shutil.copytree(plain, folder), lambda tensors: tensors | quantized)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return folder


@pytest.mark.parametrize(("family", "block"), [("ministral3", None), ("minimax_m2", [32, 32])], ids=str)
def test_fp8_as_it_is_published(tmp_path, family, block):
    """Ministral 3 has one scale for each matrix, inside a wrapper. Every expert is chosen, so that no choice flips."""
    experts = config_of(family).get("num_local_experts")
    plain = write_model(tmp_path / "plain", config_of(family) | ({"num_experts_per_tok": experts} if experts else {}))
    folder = write_fp8(plain, tmp_path / "fp8", block)
    if family == "ministral3":
        text = json.loads((folder / "config.json").read_text())
        wrapper = {"model_type": "mistral3", "quantization_config": text.pop("quantization_config")}
        (folder / "config.json").write_text(json.dumps(wrapper | {"text_config": text}))
        rewrite_tensors(folder, lambda tensors: {f"language_model.{name}": each for name, each in tensors.items()})
    service = load(folder, **LIMITS)
    assert set(service.spec.quantization.formats.values()) == {INT8}
    assert divergence_from(in_transformers(plain), service, PROMPTS, new_tokens=3) < 0.01  # as int8 leaves it


@pytest.mark.parametrize("family", ["minimax_m2", "glm4_moe"])
def test_experts_load_under_the_names_that_transformers_has_in_memory(tmp_path, family):
    oracle = in_transformers(write_model(tmp_path, config_of(family)))
    state = {name: each.clone() for name, each in AutoModelForCausalLM.from_pretrained(tmp_path).state_dict().items()}
    rewrite_tensors(tmp_path, lambda _: state)
    assert_matches(oracle, tmp_path)


def test_gpt_oss_in_mxfp4_stays_in_four_bits(tmp_path, monkeypatch, any_backend):
    """transformers widens the weights without loss. The C++ kernels round what those multiply to int8."""
    sizes = {"hidden_size": 96, "intermediate_size": 160}
    folder = with_mxfp4_experts(write_model(tmp_path, config_of("gpt_oss") | sizes))
    widened = AutoModelForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    oracle = torch.no_grad()(lambda tokens: widened(torch.tensor([tokens])).logits[0])
    limit = 1e-3 if any_backend["attention_backend"] == "cpu" else 1e-8
    service = load(folder, **LIMITS, **any_backend)
    assert set(service.spec.quantization.formats.values()) == {MXFP4}
    assert divergence_from(oracle, service, PROMPTS, new_tokens=3) < limit
    if any_backend["attention_backend"] != "triton":  # three ranks cut its blocks
        with on_threads(monkeypatch, folder, 3, **any_backend) as split:
            assert divergence_from(oracle, split, PROMPTS, new_tokens=3) < limit


def test_another_limit_in_gpt_oss_is_left_to_transformers(tmp_path, caplog):
    assert load(write_model(tmp_path, config_of("gpt_oss") | {"swiglu_limit": 5.0})).spec is None
    assert "the config sets swiglu_limit" in caplog.text
