"""Every option of llm-foundry's MPT config, against llm-foundry itself."""

import json
import random
import shutil
from functools import reduce
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from handlers.mpt import ACTIVATIONS, MptService
from tests.support.checkpoints import LAYERED_MPT, VOCAB_SIZE, mpt_config, mpt_weights, randomised, write
from tests.support.driving import divergence_from, in_transformers, load, random_prompt, trace
from tests.support.foundry import FoundryError
from tests.support.tools import variation
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.quantization.formats import INT8
from utilities.quantization.rounding import quantize

TOLERANCE = 1e-4  # in the log-probability of any token
PROMPTS = [random_prompt(length, seed=length) for length in (45, 2)]
NEW_TOKENS = 3
LIMITS = {"dtype": "fp32", "max_rolling_batch_size": 2, "max_rolling_batch_prefill_tokens": 30, "num_threads": 1}


def merged(*configs):
    """Lay each config over the ones before it, section by section."""

    def overlay(base, changes):
        sections = {
            key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict)
        }
        return base | changes | {key: overlay(base[key], changes[key]) for key in sections}

    return reduce(overlay, configs, {})


def attn(**keys):
    return {"attn_config": keys}


def ffn(**keys):
    return {"ffn_config": keys}


def activation(name, **arguments):
    return ffn(ffn_act_fn={"name": name, **arguments})


def tuning(**keys):
    return attn(attn_temperature_tuning=keys)


def layers(*overrides):
    """Return `block_overrides` that give each layer its own changes to `attn_config`."""
    order = [{"name": f"layer {index}"} for index in range(len(overrides))]
    kinds = {f"layer {index}": attn(**keys) for index, keys in enumerate(overrides)}
    return {"n_layers": len(overrides), "block_overrides": {"order": order, "overrides": kinds}}


def key_paths(config, prefix=""):
    """Yield the path of each key, as `Foundry.config_keys` spells it."""
    for key, value in config.items():
        yield prefix + key
        if key == "block_overrides":
            for override in value.get("overrides", {}).values():
                yield from key_paths(override, "block_overrides.")
        elif isinstance(value, dict):
            yield from key_paths(value, f"{prefix}{key}.")


BASE = {"d_model": 48, "n_heads": 4, "n_layers": 2, "max_seq_len": 64, "vocab_size": VOCAB_SIZE}
BASE |= attn(attn_impl="torch")
ALIBI = {"learned_pos_emb": False, **attn(alibi=True)}
ROPE = {"learned_pos_emb": False, **attn(rope=True, rope_impl="hf")}
DAIL = merged(ROPE, attn(rope_impl="dail"))
FLASH = attn(attn_impl="flash")
UNFUSED = attn(fused_qkv=False)
GROUPED = attn(attn_type="grouped_query_attention", kv_n_heads=2)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SHARED_KV, REUSED_INPUT = {"reuse_kv_layer_idx": -1}, {"reuse_kv_x_layer_idx": -1}
NESTED_ORDER = {
    "repeat": 2,
    "order": [{"name": "default"}, {"repeat": 2, "order": [{"name": "local"}]}, {"name": "shared", "repeat": 1}],
    "overrides": {"local": attn(sliding_window_size=4), "shared": attn(reuse_kv_layer_idx=-3)},
}


class Option(NamedTuple):
    """A change to a config, and what else that config needs for the change to matter."""

    change: dict
    context: dict = {}  # noqa: RUF012


OPTIONS = {
    "no positions": Option({"learned_pos_emb": False}),
    "alibi": Option(attn(alibi=True), {"learned_pos_emb": False}),
    "alibi_bias_max": Option(attn(alibi_bias_max=16), ALIBI),
    "alibi with six heads": Option({"n_heads": 6}, ALIBI),
    "rope": Option(ROPE, {"learned_pos_emb": False}),
    "rope beside alibi": Option(ROPE, ALIBI),
    "rope_theta": Option(attn(rope_theta=500), ROPE),
    "linear rope": Option(attn(rope_hf_config={"type": "linear", "factor": 4.0}), ROPE),
    "llama3 rope": Option(attn(rope_hf_config={"type": "llama3", **LLAMA3}), ROPE),
    "multiquery": Option(attn(attn_type="multiquery_attention")),
    "grouped queries": Option(GROUPED),
    "unfused qkv": Option(UNFUSED),
    "wide heads": Option({"head_dim": 32}, merged(UNFUSED, ROPE)),
    "narrow heads": Option({"head_dim": 8}, UNFUSED),
    "clip_qkv": Option(attn(clip_qkv=1)),
    "softmax_scale": Option(attn(softmax_scale=0.5)),
    "qk_ln": Option(attn(qk_ln=True)),
    "qk_gn": Option(attn(qk_gn=True)),
    "qk_ln stays a LayerNorm beside rmsnorm": Option({"norm_type": "rmsnorm"}, attn(qk_ln=True)),
    "qk_gn keeps its eps beside norm_eps": Option({"norm_eps": 0.3}, attn(qk_gn=True)),
    "the QK norms' own type": Option(attn(norm_type="rmsnorm"), {"no_bias": True, **attn(qk_ln=True)}),
    "the QK norms' own eps": Option(attn(norm_eps=0.3), attn(qk_gn=True)),
    "sliding window": Option(attn(sliding_window_size=7)),
    "a window of one key": Option(attn(sliding_window_size=0)),
    "attention soft cap": Option(attn(attn_logit_softcapping=1.5), ALIBI),
    "temperature tuning": Option(tuning(attn_scale=0.3), tuning(floor_scale=5)),
    "no_bias": Option({"no_bias": True}),
    "attention_bias beside no_bias": Option({"attention_bias": True}, {"no_bias": True}),
    "no attention_bias": Option({"attention_bias": False}),
    "rmsnorm": Option({"norm_type": "rmsnorm"}, {"no_bias": True}),
    "low_precision_rmsnorm": Option({"norm_type": "low_precision_rmsnorm"}),
    "norm_eps": Option({"norm_eps": 0.1}),
    "fuse_norm_attn_norm": Option({"fuse_norm_attn_norm": True}),
    "expansion_ratio": Option({"expansion_ratio": 2.25}),
    "ffn_hidden_size": Option(ffn(ffn_hidden_size=70)),
    "mptglu": Option(ffn(ffn_type="mptglu")),
    **{name: Option(activation(name)) for name in ACTIVATIONS if name != "gelu"},
    "gelu by tanh": Option(activation("gelu", approximate="tanh")),
    "logit_scale": Option({"logit_scale": 0.5}),
    "logit_scale by name": Option({"logit_scale": "inv_sqrt_d_model"}),
    "final soft cap": Option({"final_logit_softcapping": 2.0}, {"logit_scale": 1.5}),
    "untied head": Option({"tie_word_embeddings": False}),
    "a window in one layer": Option(layers({"sliding_window_size": 5}, {})),
    "no window in one layer": Option(layers({}, {"sliding_window_size": -1}), attn(sliding_window_size=5)),
    "nope": Option(layers({}, {"nope": True}), ROPE),
    "half an override of tuning": Option(
        layers({"attn_temperature_tuning": {"attn_scale": 0.4}}, {"attn_temperature_tuning": {"floor_scale": 9}}),
        tuning(floor_scale=3, attn_scale=0.1),
    ),
    "shared KV": Option(layers({}, SHARED_KV), merged(ROPE, GROUPED, attn(qk_ln=True, clip_qkv=2))),
    "a chain of shared KV": Option(layers({}, SHARED_KV, SHARED_KV), layers({}, SHARED_KV, {})),
    "a reused input": Option(layers({}, REUSED_INPUT), UNFUSED),
    "a chain of reused inputs": Option(
        layers({}, REUSED_INPUT, REUSED_INPUT), merged(UNFUSED, layers({}, REUSED_INPUT, {}))
    ),
    "nested and repeated orders": Option({"block_overrides": NESTED_ORDER}, {"n_layers": 8}),
}

# Settings that leave the logits as they are. llm-foundry runs each, so that is checked rather than assumed.
WITHOUT_EFFECT = {
    "for training": {
        "resid_pdrop": 0.1,
        "emb_pdrop": 0.1,
        "embedding_fraction": 0.1,
        "init_device": "cpu",
        "init_config": {"name": "baseline_", "init_std": 0.02},
        **merged(ALIBI, attn(attn_pdrop=0.1, attn_uses_sequence_id=True, seq_parallel_world_size=None)),
    },
    "for llm-foundry's own loop": {"use_cache": True, "fc_type": "torch", **ffn(fc_type={"name": "overwritten"})},
    "layernorm, in any case": {"norm_type": "LayerNorm"},
    "dynamic rope, within max_seq_len": merged(ROPE, attn(rope_hf_config={"type": "dynamic", "factor": 4.0})),
    "rope's sections without rope": attn(rope_dail_config={"type": "xpos", "xpos_scale_base": 9}, rope_theta=5),
    "kv_dim at d_model": attn(kv_dim=48, fused_qkv=False),
    "clip_qkv at 0": attn(clip_qkv=0),
    "gelu's default argument": activation("gelu", approximate="none"),
    "default arguments": activation("leaky_relu", negative_slope=0.01, inplace=True),
}

# What llm-foundry runs only on a GPU, and the config that it runs on a CPU to the same effect.
GPU_ONLY = {
    "flash": (merged(ALIBI, attn(sliding_window_size=7, attn_logit_softcapping=1.5)), FLASH),
    "dail rope": (
        merged(ROPE, attn(rope_theta=500)),
        attn(rope_impl="dail", rope_hf_config={"type": "linear", "factor": 2.0}),
    ),
    "nope turns ALiBi off under flash": (
        {"learned_pos_emb": False},
        merged(ALIBI, FLASH, layers({"nope": True}, {"nope": True})),
    ),
    "triton_rmsnorm": ({"norm_type": "rmsnorm"}, {"norm_type": "triton_rmsnorm"}),
    "Transformer Engine's linear layer": ({}, {"fc_type": {"name": "te"}}),
    "skipping the padding": ({}, {"use_pad_tok_in_ffn": False}),
}

# Each with what its error must name.
REFUSED = [
    (attn(prefix_lm=True), "prefix_lm"),
    (attn(attn_type="novel"), "attn_type"),
    (attn(attn_type="grouped_query_attention"), "kv_n_heads"),
    (merged(GROUPED, attn(kv_n_heads=3)), "3 KV heads"),
    (attn(kv_dim=32, fused_qkv=False), "kv_dim"),
    (attn(qk_ln=True, qk_gn=True), "qk_ln and qk_gn"),
    (attn(clip_qkv=-1), "clip_qkv"),
    (attn(sliding_window_size=-2), "sliding_window_size"),
    (attn(attn_logit_softcapping=0), "attn_logit_softcapping"),
    (tuning(floor_scale=0, attn_scale=0.1), "floor_scale"),
    (attn(nope=True), "nope"),
    (attn(reuse_kv_layer_idx=0), "reuse_kv_layer_idx"),
    (attn(reuse_kv_x_layer_idx=0), "reuse_kv_x_layer_idx"),
    (merged(ROPE, attn(rope_impl="novel")), "rope_impl"),
    (merged(ROPE, attn(rope_hf_config={"type": "yarn"})), "rope_hf_config.type"),
    (merged(DAIL, attn(rope_dail_config={"type": "xpos"})), "xpos"),
    (merged(DAIL, attn(rope_dail_config={"pos_idx_in_fp32": False})), "pos_idx_in_fp32"),
    (merged(DAIL, UNFUSED, {"head_dim": 8}), "head_dim"),
    (ffn(ffn_type="mb_dmoe", moe_num_experts=4), "ffn_type"),
    (ffn(ffn_type="te_ln_mlp"), "te_ln_mlp"),
    (activation("softplus"), "ffn_act_fn.*softplus"),
    (activation("leaky_relu", negative_slope=0.2), "negative_slope"),
    (activation("celu", alpha=2.0), "alpha"),
    ({"norm_type": "novel"}, "norm_type"),
    ({"fc_type": "novel"}, "fc_type"),
    ({"logit_scale": "novel"}, "logit_scale"),
    ({"final_logit_softcapping": 0}, "final_logit_softcapping"),
    ({"d_model": None}, "d_model"),
    (attn(novel=1), "attn_config.novel"),
    (ffn(novel=1), "ffn_config.novel"),
    (tuning(novel=1), "attn_temperature_tuning.novel"),
    (merged(ROPE, attn(rope_hf_config={"partial_rotary_factor": 0.5})), "partial_rotary_factor"),
    ({"fc_type": {"name": "te", "return_bias": True}}, "fc_type.return_bias"),
    (layers({}, {"softmax_scale": 2.0}), "layer 1.attn_config.softmax_scale"),
]
# llm-foundry refuses these too.
BAD_OVERRIDES = [
    (layers(SHARED_KV, {}), "layer 0 .* reuses layer -1"),
    (layers({}, {"reuse_kv_layer_idx": 0}), "reuse_kv_layer_idx"),
    (merged(UNFUSED, layers({}, SHARED_KV | REUSED_INPUT)), "both reuse_kv_layer_idx and"),
    (layers({}, REUSED_INPUT), "fused_qkv"),
    (layers({}, {"nope": True}), "nope.*learned_pos_emb"),
    (merged(ALIBI, layers({}, {"nope": True})), "nope.*attn_impl"),
    (layers({}, {}) | {"n_layers": 3}, "2 layers, but n_layers is 3"),
    (merged(layers({}, {}), {"block_overrides": {"order": [{"name": "novel", "repeat": 2}]}}), "define 'novel'"),
    (merged(layers({}, {}), {"block_overrides": {"order": [{"repeat": 2}]}}), "a name or an order"),
    (merged(layers({}, {}), {"block_overrides": {"overrides": {"default": {}}}}), "redefine 'default'"),
    (merged(layers({}, {}), {"block_overrides": {"overrides": {"layer 0": {"no_bias": True}}}}), "layer 0.no_bias"),
]


def largest_error(oracle, service, adapter=None):
    """Return the largest difference from the oracle in any log-probability, over a generation from each prompt."""
    errors = []
    for tokens, logits in trace(service, PROMPTS, NEW_TOKENS, [adapter] * len(PROMPTS)):
        expected = oracle(tokens[:-1])[-NEW_TOKENS:]
        errors.append((expected.double().log_softmax(-1) - logits.double().log_softmax(-1)).abs().max())
    return float(torch.stack(errors).max())


def rewrite_config(folder, config):
    (folder / "config.json").write_text(json.dumps({"model_type": "mpt", **config}))
    return folder


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def assert_agrees(foundry, tmp_path, every_backend):
    def check(config):
        folder = foundry.write(tmp_path / "model", config)
        oracle = foundry.oracle(folder)
        for backend in every_backend:
            assert largest_error(oracle, load(folder, **LIMITS, **backend)) < TOLERANCE, (backend, config)
        return folder, oracle

    return check


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_alone_agrees_and_dropping_it_would_be_caught(assert_agrees, foundry, tmp_path, name):
    without_it = merged(BASE, OPTIONS[name].context)
    folder, oracle = assert_agrees(merged(without_it, OPTIONS[name].change))
    if name == "untied head":  # a stored head that differs from the embedding is used whatever the config says
        return
    dropped = rewrite_config(shutil.copytree(folder, tmp_path / "without"), merged({"no_bias": False}, without_it))
    try:
        service = load(dropped, attention_backend="torch", **LIMITS)
    except LoadError:  # the tensors no longer fit
        with pytest.raises(FoundryError, match="loading state_dict"):
            foundry.oracle(dropped)(PROMPTS[0])
    else:
        assert largest_error(oracle, service) > 5 * TOLERANCE


@pytest.mark.parametrize("name", WITHOUT_EFFECT)
def test_settings_without_effect(assert_agrees, name):
    assert_agrees(merged(BASE, WITHOUT_EFFECT[name]))


def random_config(seed):
    """Return a valid config in which every option is drawn at random, and so is each layer's override."""
    generator = random.Random(seed)

    def one_of(*names):
        return merged(*reversed(OPTIONS[generator.choice(names)]))

    def maybe(*names):
        return one_of(*names) if generator.random() < 0.5 else {}

    config = merged(
        BASE,
        maybe("no_bias"),
        maybe("attention_bias beside no_bias", "no attention_bias"),
        maybe("multiquery", "grouped queries"),
        maybe("unfused qkv", "narrow heads", "wide heads"),
        maybe("qk_ln", "qk_gn", "the QK norms' own type", "the QK norms' own eps"),
        maybe("rmsnorm", "low_precision_rmsnorm"),
        maybe("expansion_ratio", "ffn_hidden_size"),
        maybe("gelu by tanh", *sorted(ACTIVATIONS.keys() - {"gelu"})),
        maybe("logit_scale", "logit_scale by name"),
        maybe("alibi", "alibi_bias_max", "alibi with six heads"),
        maybe("rope", "rope_theta", "linear rope", "llama3 rope"),
        *map(maybe, ["clip_qkv", "softmax_scale", "sliding window", "temperature tuning", "norm_eps", "mptglu"]),
        *map(maybe, ["fuse_norm_attn_norm", "final soft cap", "untied head"]),
        attn(attn_logit_softcapping=generator.choice([None, 2.0])),
    )
    attention = config["attn_config"]

    def random_override(index):
        choices = [{"sliding_window_size": generator.choice([-1, 3, 33])}]
        choices.append({"attn_temperature_tuning": {"floor_scale": 7, "attn_scale": 0.2}})
        if attention.get("rope") and not attention.get("alibi"):
            choices.append({"nope": True})
        if index > 0:
            can_reuse_input = attention.get("fused_qkv") is False
            key = (
                generator.choice(["reuse_kv_layer_idx", "reuse_kv_x_layer_idx"])
                if can_reuse_input
                else "reuse_kv_layer_idx"
            )
            choices.append({key: -generator.randint(1, index)})
        return merged(*(choice for choice in choices if generator.random() < 0.5))

    return merged(config, layers(*map(random_override, range(generator.randint(2, 5)))))


@pytest.mark.parametrize("seed", [*range(10), *map(variation, range(10, 40))])
def test_random_combinations(assert_agrees, seed):
    assert_agrees(random_config(seed))


@pytest.mark.parametrize("name", GPU_ONLY)
def test_what_needs_a_gpu_in_foundry_matches_its_equivalent(foundry, tmp_path, any_backend, name):
    on_a_cpu, on_a_gpu = GPU_ONLY[name]
    folder = foundry.write(tmp_path / "cpu", merged(BASE, on_a_cpu))
    changed = rewrite_config(shutil.copytree(folder, tmp_path / "gpu"), merged(saved_config(folder), on_a_gpu))
    assert largest_error(foundry.oracle(folder), load(changed, **LIMITS, **any_backend)) < TOLERANCE


def test_dail_rope_turns_as_many_columns_of_a_wide_head_as_of_an_ordinary_one(tmp_path):
    def frequencies(*changes):
        checkpoint = Checkpoint(rewrite_config(tmp_path, merged(BASE, *changes)), with_weights=False)
        return MptService().decoder_spec(checkpoint).layers[0].rope.frequencies.tolist()

    assert frequencies(DAIL, UNFUSED, {"head_dim": 32}) == frequencies(ROPE) != frequencies(ROPE, {"head_dim": 32})


def test_fused_qkv_with_head_dim_means_what_the_separate_projections_do(foundry, tmp_path):
    """llm-foundry builds and saves this model, but its forward pass cuts the fused rows at the wrong place."""
    folder = foundry.write(tmp_path / "separate", merged(BASE, UNFUSED, {"head_dim": 32}))
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if ".Wq." in name]:
        parts = [weights.pop(name.replace("Wq", part)) for part in ("Wq", "Wk", "Wv")]
        weights[name.replace("Wq", "Wqkv")] = torch.cat(parts)
    fused = write(tmp_path / "fused", merged(saved_config(folder), attn(fused_qkv=True)), weights)
    assert largest_error(foundry.oracle(folder), load(fused, **LIMITS)) < TOLERANCE


@pytest.mark.parametrize(("changes", "named"), REFUSED + BAD_OVERRIDES)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(LoadError, match=named):
        load(write(tmp_path, merged(BASE, {"model_type": "mpt"}, attn(alibi=False), changes), {}))


def test_foundry_refuses_the_bad_overrides_too(foundry, tmp_path):
    for changes, _ in BAD_OVERRIDES:
        with pytest.raises(FoundryError):
            foundry.write(tmp_path, merged(BASE, changes))


def test_every_key_of_foundry_is_tested_or_refused(foundry):
    configs = [BASE, *WITHOUT_EFFECT.values()]
    configs += [config for pair in (*OPTIONS.values(), *GPU_ONLY.values()) for config in pair]
    configs += [changes for changes, _ in REFUSED]
    keys = foundry.config_keys()
    assert {"head_dim", "attn_config.kv_n_heads", "block_overrides.attn_config.nope"} <= keys
    assert keys - {path for config in configs for path in key_paths(config)} == set()


# Shrunk from the configs of published checkpoints, which lack the newer keys and have some that llm-foundry dropped.
OLD_KEYS = {"verbose": 0, "tokenizer_name": "EleutherAI/gpt-neox-20b", "init_device": "meta", "emb_pdrop": 0}
PUBLISHED = {
    "mpt-7b": mpt_config(attn_config={"attn_pdrop": 0, "attn_uses_sequence_id": False}, **OLD_KEYS),
    "storywriter": mpt_config(attn_config={"alibi_bias_max": 16, "clip_qkv": 2}, max_seq_len=65536),
    "sea-lion": mpt_config(attn_config={"alibi": False, "qk_ln": True, "attn_impl": "triton"}, no_bias=False),
    "replit": mpt_config(d_model=480, n_heads=6, fc_type="torch", **GROUPED, **ffn(ffn_type="mptmlp", fc_type="torch")),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_configs_as_they_were_published(foundry, tmp_path, backend, name):
    published = PUBLISHED[name]
    current = merged(published, attn(attn_impl="torch"), {"init_device": "cpu"})
    del current["attn_config"]["prefix_lm"]
    folder = foundry.write(tmp_path / "current", current)
    service = load(
        rewrite_config(shutil.copytree(folder, tmp_path / "old"), published), attention_backend=backend, dtype="fp32"
    )
    assert largest_error(foundry.oracle(folder), service) < TOLERANCE
    assert divergence_from(foundry.oracle(folder), service, [random_prompt(300)]) < 1e-9


def test_rope_without_a_word_on_alibi_has_none(foundry, tmp_path):
    config = merged(BASE, attn(rope=True, rope_impl="hf"))
    folder = rewrite_config(foundry.write(tmp_path, config), config)
    assert largest_error(foundry.oracle(folder), load(folder, **LIMITS)) < TOLERANCE


def test_dropping_any_one_bias_would_be_caught(foundry, tmp_path):
    config = merged(BASE, attn(qk_ln=True), ROPE)
    service = load(foundry.write(tmp_path, config), **LIMITS)
    weights = load_file(tmp_path / "model.safetensors")
    for bias in [name for name in weights if name.endswith(".bias")]:
        without_it = write(tmp_path / "without", saved_config(tmp_path), weights | {bias: weights[bias] * 0})
        assert largest_error(foundry.oracle(without_it), service) > 1e-2, bias


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.bfloat16, "auto"), (torch.float16, "auto"), (torch.float32, "half")]
)
def test_sixteen_bit_weights_stay_close(foundry, tmp_path, backend, stored, dtype):
    config = mpt_config(attn_config={"alibi": False, "qk_ln": True}, no_bias=False)
    del config["attn_config"]["prefix_lm"]
    folder = write(tmp_path, config, {name: tensor.to(stored) for name, tensor in mpt_weights(config).items()})
    service = load(folder, attention_backend=backend, dtype=dtype)
    assert service.backend.dtype.itemsize == 2
    assert divergence_from(foundry.oracle(folder), service, [*PROMPTS, random_prompt(300)]) < 1e-4


def test_every_kind_of_layer_in_int8(foundry, tmp_path, any_backend):
    """The weights are rounded to values that int8 holds exactly, so that only the kernels' own error is left."""
    folder = foundry.write(tmp_path, LAYERED_MPT)
    weights = load_file(folder / "model.safetensors")
    for name, tensor in weights.items():
        if tensor.ndim == 2:
            weights[name] = quantize(tensor, INT8, tensor.device).dequantize().contiguous()
    write(folder, saved_config(folder), weights)
    service = load(folder, quantize="int8", **LIMITS, **any_backend)
    assert divergence_from(foundry.oracle(folder), service, PROMPTS, NEW_TOKENS) < 1e-6


def test_every_kind_of_layer_with_a_lora_adapter(foundry, tmp_path, any_backend):
    """llm-foundry runs the weights that the adapter would give if it were merged."""
    base, adapter, rank = foundry.write(tmp_path / "base", LAYERED_MPT), tmp_path / "adapter", 4
    weights = load_file(base / "model.safetensors")
    lora = {}
    for name in [name for name, tensor in weights.items() if ".blocks." in name and tensor.ndim == 2]:
        outputs, inputs = weights[name].shape
        down, up = randomised({"down": (rank, inputs), "up": (outputs, rank)}).values()
        weights[name] = weights[name] + up @ down / rank
        module = f"base_model.model.{name.removesuffix('.weight')}"
        lora |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 1}))
    save_file(lora, adapter / "adapter_model.safetensors")

    service = load(base, adapters={"a": adapter}, **LIMITS, **any_backend)
    adapted = foundry.oracle(write(tmp_path / "merged", saved_config(base), weights))
    assert largest_error(adapted, service, "a") < TOLERANCE
    assert largest_error(foundry.oracle(base), service) < TOLERANCE
    assert largest_error(adapted, service) > 1e-2


def test_transformers_is_trusted_with_only_the_options_that_it_gets_right(foundry, tmp_path):
    """Each option is added to mpt-7b's settings, in a config with all the keys that llm-foundry saves."""
    mpt_7b = merged(BASE, ALIBI, {"no_bias": True}, attn(attn_pdrop=0))
    options = {name: merged(option.context, option.change) for name, option in OPTIONS.items()}
    options |= {"biases": {"no_bias": False}, "learned positions": {"learned_pos_emb": True, **attn(alibi=False)}}
    options |= {"clip_qkv": attn(clip_qkv=1.0)}  # transformers 5 takes no integer here
    saved = saved_config(foundry.write(tmp_path, mpt_7b))

    def is_trusted(changes):
        return MptService().transformers_is_faithful(Checkpoint(rewrite_config(tmp_path, merged(saved, changes))))

    trusted = {name for name, changes in options.items() if is_trusted(changes)}
    as_mpt_7b = {"no positions", "alibi", "no_bias", "no attention_bias"}
    assert trusted == {*as_mpt_7b, "alibi with six heads", "clip_qkv", "softmax_scale"}
    assert not is_trusted(attn(novel=1))
    for name in trusted:
        folder = foundry.write(tmp_path, merged(mpt_7b, options[name]))
        expected, actual = foundry.oracle(folder)(PROMPTS[0]), in_transformers(folder)(PROMPTS[0])
        assert (expected - actual).abs().max() < TOLERANCE, name
