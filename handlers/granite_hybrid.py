"""Granite 4: Granite's multipliers, Mamba-2 or attention in each layer, and an MLP beside any experts."""

from __future__ import annotations

from dataclasses import replace

from handlers.granite import granite_experts, granite_spec
from handlers.llama import LAYER
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.model.blocks.mamba import MambaBlock, time_step_limit
from utilities.model.blocks.mlp import MlpBlock
from utilities.model.spec import DecoderSpec, Layout, unsupported

UP, DOWN = LAYER + "shared_mlp.input_linear", LAYER + "shared_mlp.output_linear"


class GraniteHybridService(TextGenerationService):
    model_types = ("granitemoehybrid",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class(checkpoint.config["model_type"])(**checkpoint.config)
        if limits := time_step_limit(checkpoint.config):
            raise unsupported("time_step_limit", limits)
        spec = granite_spec(config)
        spec = replace(
            spec,
            names=replace(spec.names, mlp_gate=None, mlp_up=UP, mlp_down=DOWN),
            layout=Layout(fused_gate_up=True),
            mlp_size=config.shared_intermediate_size,
            mlp_bias=False,
        )
        if config.position_embedding_type != "rope":
            spec = spec.map_layers(lambda layer: replace(layer, rope=None))
        if config.num_local_experts:
            shared = MlpBlock(spec.mlp_size, UP, DOWN, fused_gate_up=True)
            spec = spec.with_experts(replace(granite_experts(config), shared=shared))
        mamba = MambaBlock(
            module=LAYER + "mamba",
            heads=config.mamba_n_heads,
            key_heads=config.mamba_n_groups,
            key_dim=config.mamba_d_state,
            value_dim=config.mamba_d_head,
            taps=config.mamba_d_conv,
            convolution_bias=config.mamba_conv_bias,
            bias=config.mamba_proj_bias,
            activation=spec.activation,
            norm_eps=config.rms_norm_eps,
        )
        # transformers 5 renames the kinds that the checkpoints have.
        mixers = {"mamba": mamba, "linear_attention": mamba, "attention": None, "full_attention": None}
        return spec.with_mixers(config.layers_block_type, mixers)

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        return time_step_limit(checkpoint.config) is None
