"""Mixtral: Mistral's decoder, with a mixture of experts in every layer."""

from __future__ import annotations

from dataclasses import replace

from handlers.llama import LAYER, llama_spec, require_one_window
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.spec import DecoderSpec
from utilities.text.chat.templates import LLAMA_2

MIXTRAL_MOE = LAYER + "block_sparse_moe."


class MixtralService(TextGenerationService):
    model_types = ("mixtral",)
    chat_format = LLAMA_2

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("mixtral")(**checkpoint.config)
        require_one_window(config)
        routing = Routing(config.num_local_experts, config.num_experts_per_tok)
        spec = replace(llama_spec(config, has_window=True), qkv_bias=False, attention_output_bias=False)
        return spec.with_experts(mixtral_experts(routing, config.intermediate_size))


def mixtral_experts(routing: Routing, mlp_size: int) -> ExpertsBlock:
    """Describe experts that are stored as Mixtral's are."""
    gate, up, down = (f"{MIXTRAL_MOE}experts.{{}}.{part}.weight" for part in ("w1", "w3", "w2"))
    return ExpertsBlock(routing, mlp_size, router=MIXTRAL_MOE + "gate.weight", gate=gate, up=up, down=down)
