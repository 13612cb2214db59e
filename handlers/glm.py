"""GLM-4.5, 4.6 and 4.7: Llama's decoder, with RoPE on part of each head, and experts of which some are shared."""

from __future__ import annotations

from dataclasses import replace

from handlers.llama import LAYER, NAMES, QK_NORMS, deepseek_routing, head_dim_of, llama_experts, llama_spec
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class, count_mtp_layers
from utilities.checkpoint.reader import Checkpoint
from utilities.model.blocks.mlp import MlpBlock
from utilities.model.mtp import MtpHead
from utilities.model.positions import rope_from_config
from utilities.model.spec import DecoderSpec, unsupported

SHARED = LAYER + "mlp.shared_experts."


class GlmService(TextGenerationService):
    model_types = ("glm4_moe",)
    end_tokens = ("<|user|>", "<|observation|>")

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("glm4_moe")(**checkpoint.config)
        spec = replace(
            llama_spec(config, rope=rope_from_config(config, head_dim_of(config), allow_partial=True)),
            names=replace(NAMES, qk_norms=QK_NORMS if config.use_qk_norm else None),
            qk_norm_per_head=True,
            attention_output_bias=False,
            mlp_bias=False,
        )
        routing = deepseek_routing(config)
        if not config.n_shared_experts:
            raise unsupported("n_shared_experts", config.n_shared_experts)
        shared_size = config.n_shared_experts * config.moe_intermediate_size
        experts = replace(
            llama_experts(routing, config.moe_intermediate_size),
            choice_bias=LAYER + "mlp.gate.e_score_correction_bias",
            shared=MlpBlock(shared_size, SHARED + "up_proj", SHARED + "down_proj", SHARED + "gate_proj"),
        )
        if count_mtp_layers(checkpoint.config):
            spec = replace(spec, mtp=_mtp_head(spec.with_experts(experts)))
        return spec.with_experts(experts, range(config.first_k_dense_replace, config.num_hidden_layers))


def _mtp_head(sparse: DecoderSpec) -> MtpHead:
    """Describe the head for multi-token prediction, which is stored as one more layer."""
    index = len(sparse.layers)
    layer = LAYER.format(index)
    names = layer + "enorm", layer + "hnorm", layer + "eh_proj", layer + "shared_head.norm"
    return MtpHead(*names, layers=sparse.blocks[:1], first_layer=index)
