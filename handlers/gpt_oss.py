"""gpt-oss: Llama's decoder, with attention sinks, a mix of local and global attention, and experts with biases."""

from __future__ import annotations

from dataclasses import replace

from handlers.llama import LAYER, llama_spec
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import SWIGLU_LIMIT, Routing
from utilities.model.blocks.attention import AttentionBlock
from utilities.model.blocks.base import Block
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.spec import DecoderSpec, require_defaults


class GptOssService(TextGenerationService):
    model_types = ("gpt_oss",)
    end_tokens = ("<|return|>", "<|call|>")

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("gpt_oss")(**checkpoint.config)
        require_defaults(config, swiglu_alpha=1.702, swiglu_limit=SWIGLU_LIMIT)
        experts = ExpertsBlock(
            Routing(config.num_local_experts, config.num_experts_per_tok),
            mlp_size=config.intermediate_size,
            router=LAYER + "mlp.router.weight",
            gate=None,
            up=LAYER + "mlp.experts.gate_up_proj",
            down=LAYER + "mlp.experts.down_proj",
            interleaved=True,
            transposed=True,
            bias=True,
        )
        spec = replace(llama_spec(config, has_window=True), activation="swiglu_oai")
        return spec.with_experts(experts).map_blocks(_with_sinks)


def _with_sinks(block: Block) -> Block:
    return replace(block, sinks=LAYER + "self_attn.sinks") if isinstance(block, AttentionBlock) else block
