"""Llama and its nearest descendants, and the parts that the other architectures share with them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from utilities.checkpoint.gguf.architecture import Architecture, Indices, consecutive
from utilities.checkpoint.gguf.model import ROPE_TENSORS, Config, Entry, Model, TensorName
from utilities.errors import LoadError

# transformers has no one name for these, so they keep GGUF's, and `match_checkpoint` puts those in the spec.
EXPERTS = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps", "ffn_down_exps")
NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": ".input_layernorm",
    "attn_q": ".self_attn.q_proj",
    "attn_k": ".self_attn.k_proj",
    "attn_v": ".self_attn.v_proj",
    "attn_q_norm": ".self_attn.q_norm",
    "attn_k_norm": ".self_attn.k_norm",
    "attn_output": ".self_attn.o_proj",
    "post_attention_norm": ".post_attention_layernorm",
    "ffn_norm": ".post_attention_layernorm",
    "ffn_gate": ".mlp.gate_proj",
    "ffn_up": ".mlp.up_proj",
    "ffn_down": ".mlp.down_proj",
    "post_ffw_norm": ".post_feedforward_layernorm",
    **{module: f".{module}" for module in EXPERTS},
}
YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}


def split_qkv(model: Model, layer: int, rows_per_query: int = 1) -> Mapping[str, Indices]:
    """Undo the converter's --fuse-qkv. In a layer without attention, the module of that name is something else."""
    if not (output := model.tensors.get(TensorName(layer, "attn_output", ".weight"))):
        return {}
    queries = output["shape"][1] * rows_per_query
    keys = (model.shape(f"blk.{layer}.attn_qkv.weight")[0] - queries) // 2
    return consecutive(attn_q=queries, attn_k=keys, attn_v=keys)


def interleaved_halves(model: Model, entry: Entry) -> Entry:
    """The converter interleaves the two halves of each head's queries and keys."""
    return {"interleaved_head_dim": model.head_dim}


FUSED_QKV = {"attn_qkv": split_qkv}
INTERLEAVED = {"attn_[qk]": interleaved_halves}


def sizes(model: Model) -> Config:
    """Return the keys that nearly every descendant of Llama has, but for RoPE's."""
    return {
        "hidden_size": model.hidden_size,
        "intermediate_size": max(model.by_layer("feed_forward_length", 0)),
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "max_position_embeddings": model.context,
        "attention_bias": model.has("attn_q.bias"),
        "mlp_bias": model.has("ffn_up.bias"),
        "pad_token_id": None,
    }


def like_llama(model: Model, model_type: str) -> Config:
    """Return the config of a model that has Llama's keys."""
    eps = model.setting("attention.layer_norm_rms_epsilon")
    return {"model_type": model_type, **sizes(model), "rms_norm_eps": eps, **rope(model)}


def experts(model: Model, count_key: str, size_key: str | None = None) -> Config:
    """Return the keys of a mixture of experts, or none for a dense model. The families disagree on two names."""
    if not (count := model.setting("expert_count", 0)):
        model.ignore("expert_")
        return {}
    config = {count_key: count, "num_experts_per_tok": model.setting("expert_used_count")}
    return config | ({size_key: model.setting("expert_feed_forward_length")} if size_key else {})


def layer_types(model: Model, period: int) -> list[str]:
    """Return which layers have the window, draft layers too. By default it is all but one in every `period`."""
    has_window = bool(model.setting("attention.sliding_window", 0))
    pattern = model.stored("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern > 0 for layer in range(model.layers + model.draft_layers)]
    return ["sliding_attention" if has_window and local else "full_attention" for local in pattern]


def rope(model: Model) -> Config:
    """Return RoPE's keys as transformers 4 has them, which most families read under 5 too."""
    config = {"rope_theta": model.setting("rope.freq_base", 10000.0)}
    if (share := rotated_share(model)) != 1:
        config["partial_rotary_factor"] = share
    factor = model.setting("rope.scaling.factor", model.setting("rope.scale_linear", 0)) or 1.0
    kind = model.setting("rope.scaling.type", "none" if factor == 1 else "linear")
    original = model.setting("rope.scaling.original_context_length", model.context)
    plain, short, long = map(model.rope_divisors.get, ROPE_TENSORS)
    if plain:  # Llama 3's scaling, stored as a divisor for each frequency, which is what LongRoPE's config can say
        short, long, original = plain, plain, model.context
    if short:
        model.ignore("rope.scaling.attn_factor")  # it follows from the two lengths
        scaling: Config = {"type": "longrope", "short_factor": short, "long_factor": long}
        return config | {"rope_scaling": scaling, "original_max_position_embeddings": original}
    if kind == "yarn":
        scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        scaling |= {name: value for name, key in YARN_KEYS.items() if (value := model.setting(key, None)) is not None}
        return config | {"rope_scaling": scaling | ({"mscale": 1.0} if scaling.get("mscale_all_dim") else {})}
    if kind == "linear":
        return config | {"rope_scaling": {"rope_type": kind, "factor": factor}}
    if kind != "none":
        raise LoadError(f"has the RoPE scaling {kind!r} without its factors. Use its safetensors checkpoint")
    return config


def rotated_share(model: Model) -> float:
    """Return how much of each head RoPE turns."""
    return float(model.setting("rope.dimension_count", model.head_dim) / model.head_dim)


def pop_rope_section(config: Config) -> Config:
    """Take RoPE's keys out of a config, as a section of `rope_parameters`, for a family that reads only those."""
    return {"rope_type": "default", "rope_theta": config.pop("rope_theta"), **config.pop("rope_scaling", {})}


def _llama(model: Model) -> Config:
    if model.has("ffn_gate.0.weight"):
        raise LoadError("has its experts in a layout that llama.cpp too has dropped. Use a newer GGUF file")
    mixture = experts(model, "num_local_experts")
    return like_llama(model, "mixtral" if mixture else "llama") | mixture


def _mistral_3(model: Model) -> Config:
    """Ministral 3 scales its queries. Mistral Small 3 has this architecture too, and is a plain Llama."""
    if not (strength := model.setting("attention.temperature_scale", 0)):
        return _llama(model)
    config = like_llama(model, "ministral3")
    original = model.setting("rope.scaling.original_context_length", model.context)
    section = pop_rope_section(config) | {"original_max_position_embeddings": original}
    return config | {"rope_parameters": section | {"llama_4_scaling_beta": strength}}


def _olmo(model: Model) -> Config:
    """OLMo 3 is OLMo 2 with a window."""
    if not (window := model.setting("attention.sliding_window", 0)):
        return like_llama(model, "olmo2")
    config = like_llama(model, "olmo3")
    model.expect("rope.freq_base_swa", config["rope_theta"])
    if factor := model.setting("rope.scaling.attn_factor", None):  # where the first files have YaRN's
        config["rope_scaling"]["attention_factor"] = factor
    return config | {"sliding_window": window, "layer_types": layer_types(model, period=4)}


def _phi_3(model: Model) -> Config:
    return like_llama(model, "phi3") | {"sliding_window": model.setting("attention.sliding_window", 0) or None}


def _smollm_3(model: Model) -> Config:
    has_rope = model.by_layer("attention.rope_pattern", [(layer + 1) % 4 > 0 for layer in range(model.layers)])
    return like_llama(model, "smollm3") | {"no_rope_layers": list(map(int, has_rope))}


LLAMA = Architecture(_llama, NAMES, FUSED_QKV, INTERLEAVED)
MISTRAL_3 = replace(LLAMA, config=_mistral_3)
SMOLLM_3 = replace(LLAMA, config=_smollm_3)
OLMO = Architecture(_olmo, NAMES, FUSED_QKV)
PHI_3 = Architecture(_phi_3, NAMES | {"attn_qkv": ".self_attn.qkv_proj", "ffn_up": ".mlp.gate_up_proj"})
