"""Gemma 2, 3 and 4."""

from __future__ import annotations

from dataclasses import replace

from utilities.checkpoint.gguf.architecture import Architecture, one_added
from utilities.checkpoint.gguf.architectures import llama
from utilities.checkpoint.gguf.architectures.llama import FUSED_QKV, layer_types, like_llama, sizes
from utilities.checkpoint.gguf.model import Config, Model
from utilities.errors import LoadError

NAMES = llama.NAMES | {"ffn_norm": ".pre_feedforward_layernorm"}
GEMMA_4_NAMES = NAMES | {
    "layer_output_scale.weight": ".layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": ".per_layer_input_gate",
    "proj": ".per_layer_projection",
    "post_norm": ".post_per_layer_input_norm",
    "ffn_gate_inp.scale": ".router.scale",
    "ffn_down_exps.scale": ".router.per_expert_scale",
    "post_ffw_norm_1": ".post_feedforward_layernorm_1",
    "pre_ffw_norm_2": ".pre_feedforward_layernorm_2",
    "post_ffw_norm_2": ".post_feedforward_layernorm_2",
}
STOPPED = 1e20  # the converter divides a frequency by more than this to stop it


def _query_scalar(model: Model, layers_of_27b: int) -> int:
    """The largest models, known by their layers, scale attention by the hidden size and not by the head's."""
    return model.hidden_size // model.heads if model.layers == layers_of_27b else model.head_dim


def _gemma_2(model: Model) -> Config:
    """The first files leave the window and the caps to llama.cpp's defaults."""
    return like_llama(model, "gemma2") | {
        "query_pre_attn_scalar": _query_scalar(model, layers_of_27b=46),
        "sliding_window": model.setting("attention.sliding_window", 4096),
        "attn_logit_softcapping": model.setting("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": model.setting("final_logit_softcapping", 30.0),
    }


def _gemma_3(model: Model) -> Config:
    return like_llama(model, "gemma3_text") | {
        "query_pre_attn_scalar": _query_scalar(model, layers_of_27b=62),
        "sliding_window": model.setting("attention.sliding_window", None),
        "layer_types": layer_types(model, period=6),
        "rope_local_base_freq": model.setting("rope.freq_base_swa", 10000.0),
        "attn_logit_softcapping": model.setting("attn_logit_softcapping", None),
        "final_logit_softcapping": model.setting("final_logit_softcapping", None),
    }


def _gemma_4(model: Model) -> Config:
    """GGUF's plain keys are for the global layers, and transformers' for the local ones."""
    kinds, mlp_sizes = layer_types(model, period=6), model.by_layer("feed_forward_length")
    kv_heads = dict(zip(kinds, model.by_layer("attention.head_count_kv"), strict=True))
    keys_and_values = zip(model.layers_with("attn_k.weight"), model.layers_with("attn_v.weight"), strict=True)
    config = sizes(model) | {
        "model_type": "gemma4_text",
        "rms_norm_eps": model.setting("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": model.setting("final_logit_softcapping", None),
        "layer_types": kinds,
        "sliding_window": model.setting("attention.sliding_window"),
        "head_dim": model.setting("attention.key_length_swa"),
        "global_head_dim": model.head_dim,
        "num_key_value_heads": kv_heads.get("sliding_attention", model.kv_heads),
        "num_global_key_value_heads": kv_heads.get("full_attention"),
        "attention_k_eq_v": (True, False) in keys_and_values,
        "num_kv_shared_layers": model.setting("attention.shared_kv_layers", 0),
        "rope_parameters": _gemma_4_ropes(model),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": model.setting("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": model.shape("token_embd.weight")[0],
    }
    if mixture := llama.experts(model, "num_experts", "moe_intermediate_size"):
        config |= {"enable_moe_block": True, "top_k_experts": mixture.pop("num_experts_per_tok"), **mixture}
    return config


def _gemma_4_ropes(model: Model) -> Config:
    """Return the RoPE of each kind of layer. That of the global ones turns only its fastest pairs."""
    model.expect("rope.dimension_count", model.head_dim)
    model.expect("rope.dimension_count_swa", model.setting("attention.key_length_swa"))
    divisors = model.rope_divisors["rope_freqs.weight"]
    turning = divisors.count(1)
    if min(divisors[turning:], default=STOPPED) < STOPPED:
        raise LoadError("has rope_freqs that do more than stop the slowest pairs. Use its safetensors checkpoint")
    return {
        "sliding_attention": {"rope_type": "default", "rope_theta": model.setting("rope.freq_base_swa", 10000.0)},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": model.setting("rope.freq_base"),
            "partial_rotary_factor": turning / len(divisors),
        },
    }


GEMMA_2 = Architecture(_gemma_2, NAMES, FUSED_QKV, changes={".*norm": one_added}, overflows_fp16=True)
GEMMA_3 = replace(GEMMA_2, config=_gemma_3)
GEMMA_4 = Architecture(_gemma_4, GEMMA_4_NAMES, FUSED_QKV, overflows_fp16=True)
