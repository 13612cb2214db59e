"""LFM2, dense or with experts."""

from __future__ import annotations

from utilities.checkpoint.gguf.architecture import Architecture, squeezed_taps
from utilities.checkpoint.gguf.architectures import llama
from utilities.checkpoint.gguf.architectures.llama import FUSED_QKV, experts, like_llama
from utilities.checkpoint.gguf.architectures.moe import SIGMOID
from utilities.checkpoint.gguf.model import Config, Model

NAMES = llama.NAMES | {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": ".operator_norm",
    "attn_q_norm": ".self_attn.q_layernorm",
    "attn_k_norm": ".self_attn.k_layernorm",
    "attn_output": ".self_attn.out_proj",
    "shortconv.in_proj": ".conv.in_proj",
    "shortconv.conv": ".conv.conv",
    "shortconv.out_proj": ".conv.out_proj",
    "ffn_norm": ".ffn_norm",
    "ffn_gate": ".feed_forward.w1",
    "ffn_up": ".feed_forward.w3",
    "ffn_down": ".feed_forward.w2",
    "exp_probs_b.bias": ".feed_forward.expert_bias",
}


def _lfm2(model: Model) -> Config:
    config = like_llama(model, "lfm2")
    config |= {
        "norm_eps": config.pop("rms_norm_eps"),
        "layer_types": ["full_attention" if heads else "conv" for heads in model.by_layer("attention.head_count_kv")],
        "conv_L_cache": model.setting("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,  # the converter has done so
    }
    if not (mixture := experts(model, "num_experts", "moe_intermediate_size")):
        return config
    model.expect("expert_gating_func", SIGMOID)
    return {
        **config,
        **mixture,
        "model_type": "lfm2_moe",
        "num_dense_layers": model.setting("leading_dense_block_count", 0),
        "use_expert_bias": model.has("exp_probs_b.bias"),
    }


LFM2 = Architecture(_lfm2, NAMES, FUSED_QKV, changes={r"shortconv\.conv": squeezed_taps})
