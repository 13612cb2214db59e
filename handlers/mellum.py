"""Mellum 2: Qwen3-MoE's decoder, with a mix of local and global attention that each have their own RoPE."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.llama import NAMES, QK_NORMS, llama_experts, llama_spec_with_two_ropes
from handlers.qwen import qwen_mtp_head
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class, count_mtp_layers
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.spec import DecoderSpec


class MellumService(TextGenerationService):
    model_types = ("mellum",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        stored = checkpoint.config
        spec = _spec(stored)
        if not count_mtp_layers(stored):
            return spec
        mtp_layer = {
            "num_hidden_layers": 1,
            "layer_types": stored.get("mtp_layer_types") or ["sliding_attention"],
            "mlp_layer_types": stored.get("mtp_mlp_layer_types") or ["sparse"],
        }
        return replace(spec, mtp=qwen_mtp_head(_spec(stored | mtp_layer).blocks[0]))


def _spec(stored: dict[str, Any]) -> DecoderSpec:
    config = config_class("mellum")(**stored)
    names = replace(NAMES, qk_norms=QK_NORMS)
    spec = replace(llama_spec_with_two_ropes(config), names=names, qk_norm_per_head=True, mlp_bias=False)
    routing = Routing(config.num_experts, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    sparse_layers = {index for index, kind in enumerate(config.mlp_layer_types) if kind == "sparse"}
    return spec.with_experts(llama_experts(routing, config.moe_intermediate_size), sparse_layers)
