"""Granite and Granite MoE: Llama's decoder, with constant multipliers on its parts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.llama import LAYER, llama_spec
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.spec import DecoderSpec, LayerSpec

MOE = LAYER + "block_sparse_moe."


class GraniteService(TextGenerationService):
    model_types = ("granite", "granitemoe")

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class(checkpoint.config["model_type"])(**checkpoint.config)
        spec = granite_spec(config)
        return spec if config.model_type == "granite" else spec.with_experts(granite_experts(config))


def granite_spec(config: Any) -> DecoderSpec:
    def with_scale(layer: LayerSpec) -> LayerSpec:
        return replace(layer, attention=replace(layer.attention, scale=config.attention_multiplier))

    return replace(
        llama_spec(config).map_layers(with_scale),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def granite_experts(config: Any) -> ExpertsBlock:
    return ExpertsBlock(
        Routing(config.num_local_experts, config.num_experts_per_tok),
        mlp_size=config.intermediate_size,
        router=MOE + "router.layer.weight",
        gate=None,
        up=MOE + "input_linear.weight",
        down=MOE + "output_linear.weight",
    )
