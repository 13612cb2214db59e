"""MPT, as llm-foundry defines it. transformers' MPT config drops or rejects several of these options."""

from __future__ import annotations

import math
import os
from typing import Any

from handlers.service import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.kernels.interface import Attention
from utilities.model.positions import alibi_slopes
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames, find_activation, unsupported
from utilities.text.chat_templates import CHATML

LENGTH_VARIABLE = "MAXIMUM_INPUT_SEQUENCE_LENGTH"
LAYER = "transformer.blocks.{}."
NORM_TYPES = ("layernorm", "low_precision_layernorm", "rmsnorm", "low_precision_rmsnorm", "triton_rmsnorm")
UNSUPPORTED = (
    "prefix_lm",
    "rope",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "block_overrides",
    "kv_dim",
    "nope",
)
DEFAULTS = {
    "alibi_bias_max": 8,
    "attn_type": "multihead_attention",
    "expansion_ratio": 4,
    "ffn_act_fn": {"name": "gelu"},
    "ffn_type": "mptmlp",
    "fused_qkv": True,
    "learned_pos_emb": True,
    "norm_type": "low_precision_layernorm",
    "sliding_window_size": -1,
    "tie_word_embeddings": True,
}


class MptService(TextGenerationService):
    model_types = ("mpt",)
    end_tokens = ("<|im_end|>",)  # ends a turn of the chat models
    chat_format = CHATML

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = _flat_config(checkpoint)
        _refuse_unsupported(config)
        hidden, heads = config["d_model"], config["n_heads"]
        head_dim = config.get("head_dim") or hidden // heads
        rms_norm = "rmsnorm" in config["norm_type"]
        biased = not config["no_bias"]
        activation = config["ffn_act_fn"]["name"]
        if config["ffn_act_fn"].get("approximate") == "tanh":
            activation = "gelu_pytorch_tanh"
        logit_scale = config.get("logit_scale", 1.0)
        attention = Attention(
            heads=heads,
            kv_heads=_kv_heads(config),
            head_dim=head_dim,
            scale=config.get("softmax_scale", head_dim**-0.5),
            slopes=alibi_slopes(heads, config["alibi_bias_max"]) if config["alibi"] else None,
        )
        return DecoderSpec(
            names=_weight_names(config),
            vocab_size=config["vocab_size"],
            hidden_size=hidden,
            mlp_size=config.get("ffn_hidden_size") or int(hidden * config["expansion_ratio"]),
            layers=[LayerSpec(attention)] * config["n_layers"],
            max_positions=_max_positions(config),
            activation=find_activation(activation, "ffn_act_fn"),
            norm_eps=config.get("norm_eps", config.get("layer_norm_epsilon", 1e-5)),
            rms_norm=rms_norm,
            norm_bias=biased and not rms_norm,
            qkv_bias=config.get("attention_bias", biased),
            attention_output_bias=config.get("attention_bias", biased),
            mlp_bias=biased,
            qk_norm_per_head=config.get("qk_gn", False),
            clip_qkv=config.get("clip_qkv") or math.inf,
            logit_scale=hidden**-0.5 if logit_scale == "inv_sqrt_d_model" else float(logit_scale),
            tied_head=config["tie_word_embeddings"],
        )

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        """Whether the config has only mpt-7b's options. transformers' MPT class silently ignores most others."""
        config = _flat_config(checkpoint)
        plain = DEFAULTS | {"alibi": True, "no_bias": True, "learned_pos_emb": False, "norm_type": config["norm_type"]}
        extras = (*UNSUPPORTED, "qk_ln", "qk_gn", "logit_scale", "norm_eps", "head_dim", "attention_bias")
        as_plain = all(config[key] == value for key, value in plain.items()) and "layernorm" in config["norm_type"]
        return as_plain and not any(config.get(key) for key in (*extras, "attn_temperature_tuning", "ffn_hidden_size"))


def _flat_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return config.json with its sections merged, its nulls dropped and llm-foundry's defaults filled in."""
    defaults = {
        # llm-foundry and transformers disagree on these two defaults, so the tensors decide.
        "alibi": "transformer.wpe.weight" not in checkpoint.tensor_names,
        "no_bias": LAYER.format(0) + "ffn.up_proj.bias" not in checkpoint.tensor_names,
        **DEFAULTS,
    }
    sections = (
        checkpoint.config,
        checkpoint.config.get("attn_config") or {},
        checkpoint.config.get("ffn_config") or {},
    )
    config = defaults | {key: value for section in sections for key, value in section.items() if value is not None}
    config["learned_pos_emb"] = config["learned_pos_emb"] and not config["alibi"]  # ALiBi checkpoints set both
    return config


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for key in UNSUPPORTED:
        if config.get(key):
            raise unsupported(key, config[key])
    if config.get("attn_temperature_tuning", {}).get("attn_scale"):
        raise unsupported("attn_temperature_tuning", config["attn_temperature_tuning"])
    allowed = {"norm_type": NORM_TYPES, "ffn_type": ("mptmlp", "mptglu"), "sliding_window_size": (-1,)}
    for key, values in allowed.items():
        if config[key] not in values:
            raise unsupported(key, config[key])


def _kv_heads(config: dict[str, Any]) -> int:
    match config["attn_type"]:
        case "multihead_attention":
            return int(config["n_heads"])
        case "multiquery_attention":
            return 1
        case "grouped_query_attention":
            return int(config["kv_n_heads"])
    raise unsupported("attn_type", config["attn_type"])


def _max_positions(config: dict[str, Any]) -> int:
    """Return the trained length, or the one that JumpStart's environment variable asks for."""
    trained: int = config["max_seq_len"]
    asked = os.environ.get(LENGTH_VARIABLE, "").strip()
    if not asked:
        return trained
    if not asked.isdecimal() or int(asked) < 2:
        raise LoadError(f"{LENGTH_VARIABLE} should be an integer of at least 2, got {asked!r}")
    if int(asked) > trained and config["learned_pos_emb"]:
        raise LoadError(f"{LENGTH_VARIABLE} is {asked}, but the model has only {trained} learned positions")
    return int(asked)


def _weight_names(config: dict[str, Any]) -> WeightNames:
    attention, mlp = LAYER + "attn.", LAYER + "ffn."
    return WeightNames(
        embedding="transformer.wte",
        positions="transformer.wpe" if config["learned_pos_emb"] else None,
        attention_norm=LAYER + "norm_1",
        qkv=(attention + "Wqkv",) if config["fused_qkv"] else (attention + "Wq", attention + "Wk", attention + "Wv"),
        qk_norms=(attention + "q_ln", attention + "k_ln") if config.get("qk_ln") or config.get("qk_gn") else None,
        attention_output=attention + "out_proj",
        mlp_norm=LAYER + "norm_2",
        mlp_gate=mlp + "gate_proj" if config["ffn_type"] == "mptglu" else None,
        mlp_up=mlp + "up_proj",
        mlp_down=mlp + "down_proj",
        final_norm="transformer.norm_f",
        head="lm_head",
    )
