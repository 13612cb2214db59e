"""Phi-3, Phi-3.5 and Phi-4: Llama's decoder, stored with fused projections, and with LongRoPE in the long models."""

from __future__ import annotations

from dataclasses import replace

from handlers.llama import LAYER, NAMES, head_dim_of, llama_spec, require_one_window
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.model.positions import rope_from_config
from utilities.model.spec import DecoderSpec, Layout

PHI_NAMES = replace(NAMES, qkv=(LAYER + "self_attn.qkv_proj",), mlp_gate=None, mlp_up=LAYER + "mlp.gate_up_proj")


class PhiService(TextGenerationService):
    model_types = ("phi3",)
    end_tokens = ("<|end|>",)  # ends a turn of the instruct models

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("phi3")(**checkpoint.config)
        require_one_window(config)
        return replace(
            llama_spec(config, has_window=True, rope=rope_from_config(config, head_dim_of(config), allow_partial=True)),
            names=PHI_NAMES,
            layout=Layout(fused_gate_up=True),
            qkv_bias=False,
            attention_output_bias=False,
            mlp_bias=False,
        )
