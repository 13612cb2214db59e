"""Gemma 2 and 3: Llama's decoder, with a norm on each block's result and a mix of local and global attention."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.llama import LAYER, NAMES, QK_NORMS, llama_spec
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Rope
from utilities.model.positions import rope_from_config, scaled_rope
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, require_defaults, unsupported

GEMMA_NAMES = replace(
    NAMES,
    attention_output_norm=LAYER + "post_attention_layernorm",
    mlp_norm=LAYER + "pre_feedforward_layernorm",
    mlp_output_norm=LAYER + "post_feedforward_layernorm",
)


class GemmaService(TextGenerationService):
    model_types = ("gemma2", "gemma3_text")
    end_tokens = ("<end_of_turn>",)  # the first instruct checkpoints left it out of their configs

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class(checkpoint.config["model_type"])(**checkpoint.config)
        if getattr(config, "use_bidirectional_attention", False):
            raise unsupported("use_bidirectional_attention", True)
        if checkpoint.is_multimodal:
            require_defaults(config, final_logit_softcapping=None)  # transformers' wrapper does not apply it
        is_gemma_2 = config.model_type == "gemma2"
        rope = rope_from_config(config, config.head_dim) if is_gemma_2 else _gemma_3_rope(config, "full_attention")
        local_rope = rope if is_gemma_2 else _gemma_3_rope(config, "sliding_attention")
        soft_cap = config.attn_logit_softcapping if is_gemma_2 else None  # Gemma 3 has the key, and never applies it

        def adjust(layer: LayerSpec) -> LayerSpec:
            attention = replace(layer.attention, scale=config.query_pre_attn_scalar**-0.5, soft_cap=soft_cap)
            return LayerSpec(attention, local_rope if attention.window else rope)

        return replace(
            llama_spec(config, has_window=True, rope=rope, activation_key="hidden_activation").map_layers(adjust),
            names=GEMMA_NAMES if is_gemma_2 else replace(GEMMA_NAMES, qk_norms=QK_NORMS),
            layout=Layout(norm_offset=1),
            qk_norm_per_head=True,
            mlp_bias=False,
            embedding_scale=config.hidden_size**0.5,
            logit_soft_cap=config.final_logit_softcapping,
        )


def _gemma_3_rope(config: Any, layer_type: str) -> Rope:
    """Return the RoPE of one kind of layer. transformers 5 has a section for each kind, and 4 has separate keys."""
    if section := (getattr(config, "rope_parameters", None) or {}).get(layer_type):
        theta, scaling = section["rope_theta"], section
    elif layer_type == "sliding_attention":
        theta, scaling = config.rope_local_base_freq, None
    else:
        theta, scaling = config.rope_theta, config.rope_scaling
    return scaled_rope(theta, scaling, config.head_dim, config.max_position_embeddings)
