"""Gemma 2 and 3: Llama's decoder, with a norm on each block's result and a mix of local and global attention.

EmbeddingGemma is Gemma 3 with attention in both directions.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from handlers.llama import LAYER, NAMES, QK_NORMS, llama_spec, llama_spec_with_two_ropes
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, require_defaults

DEFAULT_WINDOW = 4096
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
        is_bidirectional = getattr(config, "use_bidirectional_attention", False)
        if is_bidirectional:  # the window spans both sides, and versions of transformers halve it differently
            config.sliding_window = checkpoint.config.get("sliding_window", DEFAULT_WINDOW) // 2 + 1
        if checkpoint.is_multimodal:
            require_defaults(config, final_logit_softcapping=None)  # transformers' wrapper does not apply it
        is_gemma_2 = config.model_type == "gemma2"
        translate = partial(llama_spec, has_window=True) if is_gemma_2 else llama_spec_with_two_ropes
        soft_cap = config.attn_logit_softcapping if is_gemma_2 else None  # Gemma 3 has the key, and never applies it

        def adjust(layer: LayerSpec) -> LayerSpec:
            attention = replace(layer.attention, scale=config.query_pre_attn_scalar**-0.5, soft_cap=soft_cap)
            return replace(layer, attention=attention)

        spec = replace(
            translate(config, activation_key="hidden_activation").map_layers(adjust),
            names=GEMMA_NAMES if is_gemma_2 else replace(GEMMA_NAMES, qk_norms=QK_NORMS),
            layout=Layout(norm_offset=1),
            qk_norm_per_head=True,
            mlp_bias=False,
            embedding_scale=config.hidden_size**0.5,
            logit_soft_cap=config.final_logit_softcapping,
        )
        return spec.in_both_directions() if is_bidirectional else spec
