"""Granite, and the hybrids with Mamba-2: Granite 4 and Nemotron-H."""

from __future__ import annotations

from utilities.checkpoint.gguf.architecture import Architecture, flattened, negated_exponential, squeezed_taps
from utilities.checkpoint.gguf.architectures import llama
from utilities.checkpoint.gguf.architectures.llama import EXPERTS, FUSED_QKV, INTERLEAVED, experts, like_llama, sizes
from utilities.checkpoint.gguf.architectures.moe import deepseek_experts
from utilities.checkpoint.gguf.model import Config, Model
from utilities.errors import LoadError

MAMBA_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
MAMBA_CHANGES = {**INTERLEAVED, "ssm_a": negated_exponential, "ssm_(a|d|norm)": flattened, "ssm_conv1d": squeezed_taps}
HYBRID_NAMES = {
    **llama.NAMES,
    **{module: f".mamba.{name}" for module, name in MAMBA_NAMES.items()},
    **dict.fromkeys(["ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp"], ".shared_mlp.input_linear"),
    **dict.fromkeys(["ffn_down", "ffn_down_shexp"], ".shared_mlp.output_linear"),
}
NEMOTRON_NAMES = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
    "attn_norm": ".norm",
    "attn_q": ".mixer.q_proj",
    "attn_k": ".mixer.k_proj",
    "attn_v": ".mixer.v_proj",
    "attn_output": ".mixer.o_proj",
    **{module: f".mixer.{name}" for module, name in MAMBA_NAMES.items()},
    "ffn_up": ".mixer.up_proj",
    "ffn_down": ".mixer.down_proj",
    **{module: f".{module}" for module in EXPERTS},
    "exp_probs_b.bias": ".mixer.gate.e_score_correction_bias",
    "ffn_up_shexp": ".mixer.shared_experts.up_proj",
    "ffn_down_shexp": ".mixer.shared_experts.down_proj",
    "ffn_latent_down": ".mixer.fc1_latent_proj",
    "ffn_latent_up": ".mixer.fc2_latent_proj",
    "nextn.eh_proj": ".eh_proj",
    "nextn.enorm": ".enorm",
    "nextn.hnorm": ".hnorm",
    "nextn.shared_head_norm": ".final_layernorm",
    "post_attention_norm": ".norm",
}


def _multipliers(model: Model) -> Config:
    return {
        "attention_multiplier": model.setting("attention.scale", model.head_dim**-0.5),
        "embedding_multiplier": model.setting("embedding_scale", 1.0),
        "residual_multiplier": model.setting("residual_scale", 1.0),
        "logits_scaling": model.setting("logit_scale", 1.0),
    }


def _has_rope(model: Model) -> bool:
    return bool(model.setting("rope.scaling.finetuned", True))  # the converter has borrowed this key to say so


def _granite(model: Model) -> Config:
    if not _has_rope(model):
        raise LoadError("is a Granite without RoPE, which we lack. Use its safetensors checkpoint")
    model.ignore("ssm.", "expert_shared_")  # Granite 4's converter describes them even where there are none
    mixture = experts(model, "num_local_experts")
    return like_llama(model, "granitemoe" if mixture else "granite") | _multipliers(model) | mixture


def _granite_hybrid(model: Model) -> Config:
    config = like_llama(model, "granitemoehybrid") | _multipliers(model)
    heads, width = model.setting("ssm.time_step_rank"), model.setting("ssm.inner_size")
    return config | {
        "layer_types": ["attention" if count else "mamba" for count in model.by_layer("attention.head_count_kv")],
        "position_embedding_type": "rope" if _has_rope(model) else "nope",
        "shared_intermediate_size": model.setting("expert_shared_feed_forward_length", config["intermediate_size"]),
        "num_local_experts": 0,
        **experts(model, "num_local_experts"),
        "mamba_n_heads": heads,
        "mamba_d_head": width // heads,
        "mamba_expand": width // model.hidden_size,
        "mamba_n_groups": model.setting("ssm.group_count"),
        "mamba_d_state": model.setting("ssm.state_size"),
        "mamba_d_conv": model.setting("ssm.conv_kernel"),
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_in.bias"),
    }


def _nemotron_h(model: Model) -> Config:
    """The tensors tell the layers' kinds and the MLP's size. The converter's keys for those can be wrong."""
    model.ignore("rope.")  # it has none, but its converter is Llama's
    telltales = {"M": "ssm_in.weight", "*": "attn_output.weight", "E": "ffn_gate_inp.weight"}
    kinds = {
        layer: kind for kind, name in telltales.items() for layer, has in enumerate(model.layers_with(name)) if has
    }
    pattern = "".join(kinds.get(layer, "-") for layer in range(model.layers))
    heads, eps = model.setting("ssm.time_step_rank"), model.setting("attention.layer_norm_epsilon", 1e-5)
    config = sizes(model) | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": model.setting("attention.layer_norm_rms_epsilon", eps),
        "mamba_num_heads": heads,
        "mamba_head_dim": model.setting("ssm.inner_size") // heads,
        "n_groups": model.setting("ssm.group_count"),
        "ssm_state_size": model.setting("ssm.state_size"),
        "conv_kernel": model.setting("ssm.conv_kernel"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "use_bias": model.has("ssm_in.bias"),
        **deepseek_experts(model),
        "moe_shared_expert_intermediate_size": model.setting("expert_shared_feed_forward_length", 0),
        "moe_latent_size": model.setting("moe_latent_size", 0) or None,
    }
    if "-" in pattern:
        config["intermediate_size"] = model.shape(f"blk.{pattern.index('-')}.ffn_up.weight")[0]
    return config


def _nemotron_draft_layer(module: str) -> str:
    """The draft head has a layer of attention and one of experts, which the converter folds into one."""
    is_second = module.startswith(("ffn_", "exp_probs_b", "post_attention_norm", "nextn.shared_head_norm"))
    return f"mtp.layers.{int(is_second)}"


GRANITE = Architecture(_granite, llama.NAMES, FUSED_QKV, INTERLEAVED)
GRANITE_HYBRID = Architecture(_granite_hybrid, HYBRID_NAMES, FUSED_QKV, MAMBA_CHANGES)
NEMOTRON_H = Architecture(
    _nemotron_h, NEMOTRON_NAMES, FUSED_QKV, MAMBA_CHANGES, layers="backbone.layers", draft_layer=_nemotron_draft_layer
)
