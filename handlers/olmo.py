"""OLMo 2, 3 and OLMoE: Llama's decoder, with a norm across all the heads' queries and another across their keys."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.llama import LAYER, NAMES, QK_NORMS, llama_experts, llama_spec, llama_spec_with_two_ropes
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.positions import rope_from_config
from utilities.model.spec import DecoderSpec, require_defaults

OLMOE_NAMES = replace(NAMES, qk_norms=QK_NORMS)
# OLMo 2 and 3 normalise each block's result instead of its input.
OLMO_2_NAMES = replace(
    OLMOE_NAMES,
    attention_norm=None,
    attention_output_norm=LAYER + "post_attention_layernorm",
    mlp_norm=None,
    mlp_output_norm=LAYER + "post_feedforward_layernorm",
)


class OlmoService(TextGenerationService):
    model_types = ("olmo2", "olmo3", "olmoe")

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        if checkpoint.config["model_type"] == "olmo2":
            return _olmo_2_spec(checkpoint.config)
        if checkpoint.config["model_type"] == "olmo3":
            spec = llama_spec_with_two_ropes(config_class("olmo3")(**checkpoint.config))
            return replace(spec, names=OLMO_2_NAMES, mlp_bias=False)
        config = config_class("olmoe")(**checkpoint.config)
        require_defaults(config, clip_qkv=None)  # it clips after the norms, and our decoder before them
        routing = Routing(config.num_experts, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
        spec = replace(llama_spec(config), names=OLMOE_NAMES)
        return spec.with_experts(llama_experts(routing, config.intermediate_size))


def _olmo_2_spec(stored: dict[str, Any]) -> DecoderSpec:
    """Translate OLMo 2's config. Its RoPE is read as Llama's, since transformers 4's class refuses most scalings."""
    as_llama = config_class("llama")(**stored)
    config = config_class("olmo2")(**{key: value for key, value in stored.items() if key != "rope_scaling"})
    spec = llama_spec(config, rope=rope_from_config(as_llama, as_llama.head_dim))
    return replace(spec, names=OLMO_2_NAMES, mlp_bias=False)
