"""Descendants of Llama that always have experts: GLM-4.5, gpt-oss, Mellum, MiniMax-M2 and OLMoE."""

from __future__ import annotations

from utilities.checkpoint.gguf.architecture import Architecture
from utilities.checkpoint.gguf.architectures.llama import (
    FUSED_QKV,
    NAMES,
    experts,
    layer_types,
    like_llama,
    pop_rope_section,
    rotated_share,
)
from utilities.checkpoint.gguf.architectures.qwen import DRAFT_NAMES, draft_layer
from utilities.checkpoint.gguf.model import Config, Model

SOFTMAX, SIGMOID = 1, 2  # values of `expert_gating_func`
GLM_NAMES = NAMES | {
    "exp_probs_b.bias": ".mlp.gate.e_score_correction_bias",
    "ffn_gate_shexp": ".mlp.shared_experts.gate_proj",
    "ffn_up_shexp": ".mlp.shared_experts.up_proj",
    "ffn_down_shexp": ".mlp.shared_experts.down_proj",
    "nextn.eh_proj": ".eh_proj",
    "nextn.enorm": ".enorm",
    "nextn.hnorm": ".hnorm",
    "nextn.shared_head_norm": ".shared_head.norm",
    "nextn.embed_tokens": ".embed_tokens",
    "nextn.shared_head_head": ".shared_head.head",
}
GPT_OSS_NAMES = NAMES | {
    "attn_sinks.weight": ".self_attn.sinks",
    **{f"ffn_{part}_exps.bias": f".ffn_{part}_exps.weight_bias" for part in ("gate", "up", "gate_up", "down")},
}


def deepseek_experts(model: Model) -> Config:
    """Return DeepSeek-V3's keys for experts, which GLM and Nemotron have too."""
    model.expect("expert_gating_func", SIGMOID)
    groups = model.setting("expert_group_count", 0) or 1
    return experts(model, "n_routed_experts", "moe_intermediate_size") | {
        "n_shared_experts": model.setting("expert_shared_count", 1),
        "norm_topk_prob": model.setting("expert_weights_norm", False),
        "routed_scaling_factor": model.setting("expert_weights_scale", 0) or 1.0,
        "n_group": groups,
        "topk_group": model.setting("expert_group_used_count", 0) or groups,
    }


def _glm(model: Model) -> Config:
    return {
        **like_llama(model, "glm4_moe"),
        **deepseek_experts(model),
        "partial_rotary_factor": rotated_share(model),
        "use_qk_norm": model.has("attn_q_norm.weight"),
        "first_k_dense_replace": model.setting("leading_dense_block_count", 0),
    }


def _gpt_oss(model: Model) -> Config:
    config = like_llama(model, "gpt_oss") | experts(model, "num_local_experts", "intermediate_size")
    if "rope_scaling" in config:
        config["rope_scaling"].setdefault("truncate", False)  # the published files are older than that key
    window = model.setting("attention.sliding_window")
    windows = {"sliding_window": window, "layer_types": layer_types(model, period=2)}
    section = pop_rope_section(config)  # without one, transformers would scale RoPE
    return config | windows | {"rope_parameters": section}


def _mellum(model: Model) -> Config:
    model.expect("expert_gating_func", SOFTMAX)
    config = like_llama(model, "mellum") | experts(model, "num_experts", "moe_intermediate_size")
    full, kinds = pop_rope_section(config), layer_types(model, period=4)
    local = {"rope_type": "default", "rope_theta": model.setting("rope.freq_base_swa", full["rope_theta"])}
    return config | {
        "norm_topk_prob": model.setting("expert_weights_norm", True),
        "sliding_window": model.setting("attention.sliding_window", None),
        "layer_types": kinds[: model.layers],
        "mtp_layer_types": kinds[model.layers :] or None,
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
    }


def _minimax(model: Model) -> Config:
    model.expect("expert_gating_func", SIGMOID)
    return like_llama(model, "minimax_m2") | experts(model, "num_local_experts", "intermediate_size")


def _olmoe(model: Model) -> Config:
    return like_llama(model, "olmoe") | experts(model, "num_experts") | {"norm_topk_prob": False}


GLM = Architecture(_glm, GLM_NAMES, FUSED_QKV)
GPT_OSS = Architecture(_gpt_oss, GPT_OSS_NAMES, FUSED_QKV, overflows_fp16=True)
MELLUM = Architecture(_mellum, NAMES | DRAFT_NAMES, FUSED_QKV, draft_layer=draft_layer)
MINIMAX = Architecture(_minimax, NAMES | {"exp_probs_b.bias": ".block_sparse_moe.e_score_correction_bias"}, FUSED_QKV)
OLMOE = Architecture(_olmoe, NAMES, FUSED_QKV)
