"""LFM2 and LFM2 MoE: a short convolution in most layers, and attention in the others."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from handlers.llama import LAYER, NAMES, llama_spec
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.blocks.short_convolution import ShortConvolutionBlock
from utilities.model.spec import DecoderSpec
from utilities.text.chat.templates import CHATML

MLP = LAYER + "feed_forward."
LFM2_NAMES = replace(
    NAMES,
    attention_norm=LAYER + "operator_norm",
    qk_norms=(LAYER + "self_attn.q_layernorm", LAYER + "self_attn.k_layernorm"),
    attention_output=LAYER + "self_attn.out_proj",
    mlp_norm=LAYER + "ffn_norm",
    mlp_gate=MLP + "w1",
    mlp_up=MLP + "w3",
    mlp_down=MLP + "w2",
    final_norm="model.embedding_norm",  # which follows the last layer, despite its name
)


class Lfm2Service(TextGenerationService):
    model_types = ("lfm2", "lfm2_moe")
    chat_format = CHATML

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class(checkpoint.config["model_type"])(**checkpoint.config)
        config.update(
            {"rms_norm_eps": config.norm_eps, "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
        )
        spec = replace(llama_spec(config), names=LFM2_NAMES, qk_norm_per_head=True)
        if config.model_type == "lfm2":
            spec = replace(spec, mlp_size=_mlp_size(config))
        else:
            spec = spec.with_experts(_experts(config), range(config.num_dense_layers, len(spec.layers)))
        convolution = ShortConvolutionBlock(
            module=LAYER + "conv",
            channels=config.hidden_size,
            taps=config.conv_L_cache,
            convolution_bias=config.conv_bias,
            bias=config.conv_bias,
        )
        return spec.with_mixers(config.layer_types, {"conv": convolution, "full_attention": None})


def _mlp_size(config: Any) -> int:
    """Return the MLP's real size. The config may state that of an MLP without a gate and with as many weights."""
    size: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            multiple = config.block_multiple_of
            size = math.ceil(int(config.block_ffn_dim_multiplier * size) / multiple) * multiple
    return size


def _experts(config: Any) -> ExpertsBlock:
    routing = Routing(
        config.num_experts,
        config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        sigmoid=True,
        scale=config.routed_scaling_factor,
        eps=1e-6,
    )
    gate, up, down = (f"{MLP}experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2"))
    choice_bias = MLP + "expert_bias" if config.use_expert_bias else None
    return ExpertsBlock(
        routing, config.moe_intermediate_size, MLP + "gate.weight", gate, up, down, choice_bias=choice_bias
    )
