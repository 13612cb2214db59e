"""LitGPT's checkpoints, which have one config and one set of names for all their models."""

from __future__ import annotations

import math
from typing import Any

import torch

from handlers.services.generation import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Activation, Attention, Rope
from utilities.model.positions import scaled_rope
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, WeightNames, unsupported
from utilities.text.chat.templates import LLAMA_2

LAYER = "transformer.h.{}."
CONVERSION_HINT = "convert it with litgpt convert_from_litgpt"
DEFAULTS: dict[str, Any] = {
    "bias": True,
    "block_size": 4096,
    "mlp_class_name": "GptNeoxMLP",
    "norm_class_name": "LayerNorm",
    "norm_eps": 1e-5,
    "padding_multiple": 512,
    "parallel_residual": True,
    "rope_base": 10000,
    "rope_condense_ratio": 1,
    "rotary_percentage": 0.25,
}
ALLOWED: dict[str, Any] = {
    "mlp_class_name": ("GptNeoxMLP", "LLaMAMLP"),
    "norm_class_name": ("LayerNorm", "RMSNorm"),
    "norm_1": (True,),
    "norm_2": (True,),
}
UNSUPPORTED = """
    attention_logit_softcapping final_logit_softcapping latent_attention n_expert post_attention_norm post_mlp_norm
    rope_local_base_freq scale_embeddings
    """.split()


class LitGptService(TextGenerationService):
    model_types = ("litgpt",)
    end_tokens = ("<|eot_id|>",)
    chat_format = LLAMA_2

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = DEFAULTS | {key: value for key, value in checkpoint.config.items() if value is not None}
        _refuse_unsupported(config)
        hidden, heads, biased = config["n_embd"], config["n_head"], config["bias"]
        head_dim = config.get("head_size") or hidden // heads
        by_group = LAYER.format(0) + "attn.attn.weight" in checkpoint.tensor_names  # up to LitGPT 0.5.4
        names = _weight_names(config, by_group)
        rms_norm = config["norm_class_name"] == "RMSNorm"
        gelu: Activation = "gelu_tanh" if config.get("gelu_approximate") == "tanh" else "gelu"
        attention = Attention(
            heads=heads,
            kv_heads=config.get("n_query_groups", heads),
            head_dim=head_dim,
            scale=config.get("attention_scores_scalar", head_dim) ** -0.5,
            window=config.get("sliding_window_size"),
        )
        layer = LayerSpec(attention, _rope(config, int(config["rotary_percentage"] * head_dim)))
        return DecoderSpec(
            names=names,
            layout=Layout(qkv_by_group=by_group, interleaved_rope=config.get("rope_interleave", False)),
            vocab_size=_padded_vocab_size(config),
            hidden_size=hidden,
            mlp_size=config.get("intermediate_size") or 4 * hidden,
            layers=[layer] * config["n_layer"],
            max_positions=config["block_size"],
            activation="silu" if names.mlp_gate else gelu,
            norm_eps=config["norm_eps"],
            rms_norm=rms_norm,
            norm_bias=not rms_norm,
            qkv_bias=biased or config.get("attn_bias", False),
            attention_output_bias=biased,
            mlp_bias=biased,
            head_bias=config.get("lm_head_bias", False),
            qk_norm_per_head=config.get("norm_qk_type", "default") == "default",
            parallel_residual=config["parallel_residual"],
            tied_head=_head_is_the_embedding(checkpoint, names),
        )

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        return False


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if (key in UNSUPPORTED and value) or value not in ALLOWED.get(key, [value]):
            raise unsupported(key, value, CONVERSION_HINT)
    if "Gemma" in config.get("name", ""):  # LitGPT adds 1 to each norm's weight in a model of this name
        raise unsupported("name", config["name"], CONVERSION_HINT)
    if config.get("rope_interleave") and config.get("norm_qk"):
        raise unsupported("rope_interleave", "true beside norm_qk", CONVERSION_HINT)
    windowed = config.get("sliding_window_indices", [config.get("sliding_window_layer_placing", 1) in (1, "all")])
    if config.get("sliding_window_size") and not all(windowed):
        raise unsupported("sliding_window_indices", "only some layers", CONVERSION_HINT)


def _padded_vocab_size(config: dict[str, Any]) -> int:
    if config.get("padded_vocab_size"):
        return int(config["padded_vocab_size"])
    multiple: int = config["padding_multiple"]
    return multiple * math.ceil(int(config["vocab_size"]) / multiple)


def _head_is_the_embedding(checkpoint: Checkpoint, names: WeightNames) -> bool:
    """Compare the two tensors, because LitGPT stores the head even when it is tied."""
    if not checkpoint.tensor_names:
        return False
    return torch.equal(checkpoint.read(f"{names.embedding}.weight"), checkpoint.read(f"{names.head}.weight"))


def _rope(config: dict[str, Any], columns: int) -> Rope:
    """Build the RoPE. LitGPT's `rope_adjustments` are transformers' scalings under other names."""
    if columns < 2 or columns % 2:
        raise unsupported("rotary_percentage", config["rotary_percentage"], "it must turn an even number of columns")
    scaling = dict(config.get("rope_adjustments") or {})
    if "beta_fast" in scaling or "beta_slow" in scaling:
        raise unsupported("rope_adjustments", "YaRN", CONVERSION_HINT)
    if scaling:
        scaling["rope_type"] = "llama3" if "low_freq_factor" in scaling else "linear"
    if "original_max_seq_len" in scaling:
        scaling["original_max_position_embeddings"] = scaling.pop("original_max_seq_len")
    rope = scaled_rope(config["rope_base"], scaling, columns, config["block_size"])
    return Rope(rope.frequencies / config["rope_condense_ratio"])


def _weight_names(config: dict[str, Any], by_group: bool) -> WeightNames:
    gated = config["mlp_class_name"] == "LLaMAMLP"
    return WeightNames(
        embedding="transformer.wte",
        attention_norm=LAYER + "norm_1",
        qkv=(LAYER + ("attn.attn" if by_group else "attn.qkv"),),
        qk_norms=(LAYER + "attn.norm_q", LAYER + "attn.norm_k") if config.get("norm_qk") else None,
        attention_output=LAYER + "attn.proj",
        mlp_norm=None if config.get("shared_attention_norm") else LAYER + "norm_2",
        mlp_gate=LAYER + "mlp.fc_1" if gated else None,
        mlp_up=LAYER + ("mlp.fc_2" if gated else "mlp.fc"),
        mlp_down=LAYER + "mlp.proj",
        final_norm="transformer.ln_f",
        head="lm_head",
    )
