"""MiniMax-M2: Mixtral's decoder, with norms across all the heads' queries and keys, and RoPE on part of each head."""

from __future__ import annotations

from dataclasses import replace

from handlers.llama import NAMES, QK_NORMS, llama_spec
from handlers.mixtral import MIXTRAL_MOE, mixtral_experts
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.positions import rope_from_config
from utilities.model.spec import DecoderSpec, require_defaults


class MiniMaxService(TextGenerationService):
    model_types = ("minimax_m2",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        stored = checkpoint.config
        if stored.get("rotary_dim"):  # the published key, which not every version of transformers reads
            stored = {"partial_rotary_factor": stored["rotary_dim"] / stored["head_dim"], **stored}
        config = config_class("minimax_m2")(**stored)
        require_defaults(config, scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True)
        spec = replace(
            llama_spec(config, rope=rope_from_config(config, config.head_dim, allow_partial=True)),
            names=replace(NAMES, qk_norms=QK_NORMS),
            qkv_bias=False,
            attention_output_bias=False,
        )
        routing = Routing(config.num_local_experts, config.num_experts_per_tok, sigmoid=True)
        experts = mixtral_experts(routing, config.intermediate_size)
        return spec.with_experts(replace(experts, choice_bias=MIXTRAL_MOE + "e_score_correction_bias"))
