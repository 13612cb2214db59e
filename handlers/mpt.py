"""MPT, as MosaicML's llm-foundry defines it. handlers/mpt_config.py has the keys of its config."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

from handlers.mpt_config import AttentionOverride, MptConfig, read_mpt_config
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, UnsupportedError
from utilities.kernels.interface import Activation, Attention, Rope, TemperatureTuning
from utilities.model.modules import NormSpec
from utilities.model.positions import alibi_slopes, plain_rope, scaled_rope
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames, unsupported
from utilities.text.chat.templates import CHATML

LENGTH_VARIABLE = "MAXIMUM_INPUT_SEQUENCE_LENGTH"
HF_ROPE_SCALINGS = ("linear", "dynamic", "llama3")

# By their names in torch.nn.functional, to which llm-foundry adds `quick_gelu`.
ACTIVATIONS: dict[str, Activation] = {
    "celu": "elu",  # the two are the same while alpha is 1
    "elu": "elu",
    "gelu": "gelu",
    "hardswish": "hardswish",
    "leaky_relu": "leaky_relu",
    "mish": "mish",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu6": "relu6",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "tanh": "tanh",
}
DEFAULT_ACTIVATION_ARGUMENTS = {"alpha": 1.0, "approximate": "none", "negative_slope": 0.01}

# The keys that may leave their defaults without misleading transformers' MPT class. It ignores most others.
# This is in the form of pydantic's `exclude`: True stands for a whole key, and a set for some keys of a section.
SAFE_IN_TRANSFORMERS: dict[str, Any] = {
    **dict.fromkeys("d_model n_heads n_layers max_seq_len vocab_size learned_pos_emb layer_norm_epsilon".split(), True),
    **dict.fromkeys("no_bias attention_bias norm_type norm_eps".split(), True),  # within limits that are checked apart
    "attn_config": {"alibi", "attn_impl", "clip_qkv", "softmax_scale"},
}


class MptService(TextGenerationService):
    model_types = ("mpt",)
    end_tokens = ("<|im_end|>",)  # ends a turn of the chat models
    chat_format = CHATML

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = read_mpt_config(checkpoint)
        attention, hidden = config.attn_config, config.d_model
        if attention.kv_dim not in (None, hidden):
            raise unsupported("kv_dim", attention.kv_dim, "it is for cross-attention")
        if attention.qk_ln and attention.qk_gn:
            raise LoadError("config.json: only one of qk_ln and qk_gn can be set")
        norm = _norm(config, config.norm_type, config.effective_norm_eps)
        spec = DecoderSpec(
            names=_weight_names(config),
            vocab_size=config.vocab_size,
            hidden_size=hidden,
            mlp_size=config.ffn_config.ffn_hidden_size or int(hidden * config.expansion_ratio),
            layers=_layers(config),
            max_positions=config.max_seq_len,
            activation=_activation(config.ffn_config.ffn_act_fn),
            norm_eps=norm.eps,
            rms_norm=norm.rms,
            norm_bias=norm.bias,
            qkv_bias=config.has_qkv_bias,
            attention_output_bias=not config.no_bias,
            mlp_bias=not config.no_bias,
            qk_norm=_norm(config, attention.norm_type, attention.norm_eps),
            qk_norm_per_head=attention.qk_gn,
            clip_qkv=attention.clip_qkv or math.inf,
            logit_scale=hidden**-0.5 if config.logit_scale == "inv_sqrt_d_model" else config.logit_scale,
            logit_soft_cap=config.final_logit_softcapping,
            tied_head=config.tie_word_embeddings,
        )
        return _apply_length_variable(spec)

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        """Return whether the config has only the options of mpt-7b, and the few more that transformers reads."""
        try:
            config = read_mpt_config(checkpoint)
        except UnsupportedError:
            return False
        other_options = config.model_dump(exclude=SAFE_IN_TRANSFORMERS, exclude_defaults=True)
        other_attention_options = other_options.pop("attn_config")
        if other_options or other_attention_options:
            return False
        has_biases = not config.no_bias or config.has_qkv_bias
        same_norm = "layernorm" in config.norm_type and config.effective_norm_eps == config.layer_norm_epsilon
        return config.attn_config.alibi and same_norm and not has_biases


def _norm(config: MptConfig, norm_type: str, eps: float) -> NormSpec:
    rms = "rmsnorm" in norm_type
    return NormSpec(eps, rms, bias=not (rms or config.no_bias))


def _activation(function: dict[str, Any]) -> Activation:
    arguments = {
        key: value
        for key, value in function.items()
        if key not in ("name", "inplace") and (key, value) not in DEFAULT_ACTIVATION_ARGUMENTS.items()
    }
    name = function.get("name")
    if name == "gelu" and arguments == {"approximate": "tanh"}:
        return "gelu_tanh"
    if name not in ACTIVATIONS or arguments:
        raise unsupported("ffn_act_fn", function, f"it has {', '.join(ACTIVATIONS)}, with their default arguments")
    return ACTIVATIONS[name]


def _layers(config: MptConfig) -> list[LayerSpec]:
    """Return each layer's spec, with its block override applied."""
    shared_attention = _shared_attention(config)
    rope = _rope(config, shared_attention.head_dim) if config.attn_config.rope else None
    layers: list[LayerSpec] = []
    for index, layer in enumerate(config.layer_configs()):
        _check_override(config, layer, index)
        tuning = layer.attn_temperature_tuning
        attention = replace(
            shared_attention,
            window=None if layer.sliding_window_size == -1 else layer.sliding_window_size + 1,
            slopes=None if layer.nope else shared_attention.slopes,
            temperature_tuning=TemperatureTuning(tuning.floor_scale, tuning.attn_scale) if tuning.attn_scale else None,
        )
        spec = LayerSpec(attention, rope=None if layer.nope else rope)
        if layer.reuse_kv_layer_idx:
            source = index + layer.reuse_kv_layer_idx
            spec = replace(spec, kv_cache_from=_origin(source, layers[source].kv_cache_from))
        if layer.reuse_kv_x_layer_idx:
            source = index + layer.reuse_kv_x_layer_idx
            spec = replace(spec, kv_input_from=_origin(source, layers[source].kv_input_from))
        layers.append(spec)
    return layers


def _origin(source: int, sources_origin: int | None) -> int:
    """Return the layer where a chain of reuse begins. The layer that is reused may itself reuse an earlier one."""
    return source if sources_origin is None else sources_origin


def _check_override(config: MptConfig, layer: AttentionOverride, index: int) -> None:
    """Refuse the overrides that llm-foundry refuses, since nothing says what they would mean."""
    attention = config.attn_config
    offset = layer.reuse_kv_layer_idx or layer.reuse_kv_x_layer_idx or 0
    if layer.reuse_kv_layer_idx and layer.reuse_kv_x_layer_idx:
        problem = "sets both reuse_kv_layer_idx and reuse_kv_x_layer_idx"
    elif index + offset < 0:
        problem = f"reuses layer {index + offset}, which does not exist"
    elif layer.reuse_kv_x_layer_idx and attention.fused_qkv:
        problem = "sets reuse_kv_x_layer_idx, which needs fused_qkv to be false"
    elif layer.nope and config.has_learned_positions:
        problem = "sets nope, which cannot undo learned_pos_emb"
    elif layer.nope and attention.alibi and attention.attn_impl != "flash":
        problem = "sets nope, which turns ALiBi off only if attn_impl is flash"
    else:
        return
    raise LoadError(f"config.json: layer {index} of block_overrides {problem}")


def _shared_attention(config: MptConfig) -> Attention:
    """Return the part of attention that no block override can change."""
    attention, heads = config.attn_config, config.n_heads
    kv_heads = {"multihead_attention": heads, "multiquery_attention": 1}.get(attention.attn_type, attention.kv_n_heads)
    if kv_heads is None:
        raise LoadError("config.json: grouped_query_attention needs attn_config.kv_n_heads")
    default_scale = (config.d_model / heads) ** -0.5  # even where `head_dim` gives the heads another size
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.head_dim or config.d_model // heads,
        scale=default_scale if attention.softmax_scale is None else attention.softmax_scale,
        slopes=alibi_slopes(heads, attention.alibi_bias_max) if attention.alibi else None,
        soft_cap=attention.attn_logit_softcapping,
    )


def _rope(config: MptConfig, head_dim: int) -> Rope:
    """Return the RoPE of transformers (`hf`) or of flash-attn (`dail`). Both pair the two halves of what they turn."""
    attention = config.attn_config
    if attention.rope_impl == "hf":
        scaling = attention.rope_hf_config.model_dump(exclude_none=True)
        rope_type = scaling.pop("type")
        if rope_type == "no_scaling":
            return plain_rope(attention.rope_theta, head_dim)
        if rope_type not in HF_ROPE_SCALINGS:
            raise unsupported("rope_hf_config.type", rope_type, f"it has {', '.join(HF_ROPE_SCALINGS)}")
        return scaled_rope(attention.rope_theta, {"rope_type": rope_type, **scaling}, head_dim, config.max_seq_len)
    if attention.rope_impl != "dail":
        raise unsupported("rope_impl", attention.rope_impl, "it has hf and dail")
    if attention.rope_dail_config.type != "original":
        raise unsupported("rope_dail_config.type", attention.rope_dail_config.type)
    if not attention.rope_dail_config.pos_idx_in_fp32:
        raise unsupported("rope_dail_config.pos_idx_in_fp32", False, "it rounds positions to an unrecorded type")
    columns = config.d_model // config.n_heads  # whatever `head_dim` says, so a wider head is turned only in part
    if columns > head_dim:
        raise LoadError(f"config.json: with rope_impl dail, head_dim should be at least {columns}, got {head_dim}")
    return plain_rope(attention.rope_theta, columns)


def _apply_length_variable(spec: DecoderSpec) -> DecoderSpec:
    """Return the spec with the length that JumpStart's environment variable asks for, if it is set."""
    asked = os.environ.get(LENGTH_VARIABLE, "").strip()
    if not asked:
        return spec
    if not asked.isdecimal() or int(asked) < 2:
        raise LoadError(f"{LENGTH_VARIABLE} should be an integer of at least 2, got {asked!r}")
    if int(asked) > spec.reachable_positions:
        kind = "learned" if spec.names.positions else "RoPE"
        raise LoadError(
            f"{LENGTH_VARIABLE} is {asked}, but the model has only {spec.reachable_positions} {kind} positions"
        )
    return replace(spec, max_positions=int(asked))


def _weight_names(config: MptConfig) -> WeightNames:
    block = "transformer.blocks.{}."
    first_half = block + "norm_attn_norm." if config.fuse_norm_attn_norm else block
    attention, mlp = first_half + "attn.", block + "ffn."
    separate_qkv = (attention + "Wq", attention + "Wk", attention + "Wv")
    has_qk_norms = config.attn_config.qk_ln or config.attn_config.qk_gn
    return WeightNames(
        embedding="transformer.wte",
        positions="transformer.wpe" if config.has_learned_positions else None,
        attention_norm=first_half + "norm_1",
        qkv=(attention + "Wqkv",) if config.attn_config.fused_qkv else separate_qkv,
        lone_query=attention + "Wq",
        qk_norms=(attention + "q_ln", attention + "k_ln") if has_qk_norms else None,
        attention_output=attention + "out_proj",
        mlp_norm=first_half + "norm_2",
        mlp_gate=mlp + "gate_proj" if config.ffn_config.ffn_type == "mptglu" else None,
        mlp_up=mlp + "up_proj",
        mlp_down=mlp + "down_proj",
        final_norm="transformer.norm_f",
        head="lm_head",
    )
