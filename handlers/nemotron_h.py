"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention without positions, an MLP or experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.llama import deepseek_routing
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.blocks.base import Block
from utilities.model.blocks.experts import ExpertsBlock, Latent
from utilities.model.blocks.mamba import MambaBlock, time_step_limit
from utilities.model.blocks.mlp import MlpBlock
from utilities.model.mtp import MtpHead
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames, find_activation, require_defaults, unsupported
from utilities.model.weights import rename_tensors


class NemotronHService(TextGenerationService):
    model_types = ("nemotron_h",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class(checkpoint.config["model_type"])(**checkpoint.config)
        require_defaults(config, attention_bias=False, sliding_window=None)
        if limits := time_step_limit(checkpoint.config):
            raise unsupported("time_step_limit", limits)
        # The published prefix is not the one that transformers has in memory, and so a trainer's `state_dict`.
        prefix = "model" if "model.norm_f.weight" in checkpoint.tensor_names else "backbone"
        norm, mixer = prefix + ".layers.{}.norm", prefix + ".layers.{}.mixer"
        attention = Attention(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.head_dim**-0.5
        )
        spec = DecoderSpec(
            names=WeightNames(
                embedding=f"{prefix}.embeddings",
                attention_norm=norm,
                qkv=(f"{mixer}.q_proj", f"{mixer}.k_proj", f"{mixer}.v_proj"),
                attention_output=f"{mixer}.o_proj",
                mlp_norm=norm,
                mlp_up=f"{mixer}.up_proj",
                mlp_down=f"{mixer}.down_proj",
                final_norm=f"{prefix}.norm_f",
                head="lm_head",
            ),
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=[LayerSpec(attention)],
            max_positions=config.max_position_embeddings,
            activation=find_activation(config.mlp_hidden_act, "mlp_hidden_act"),
            norm_eps=config.layer_norm_epsilon,
            rms_norm=True,
            tied_head=config.tie_word_embeddings,
            mlp_bias=config.mlp_bias,
        )
        ((attention_block, mlp),) = spec.blocks
        mamba = replace(_mamba(config, mixer), norm=norm)
        blocks: dict[str, Block] = {"mlp": mlp}
        blocks |= dict.fromkeys(["mamba", "linear_attention"], mamba)
        blocks |= dict.fromkeys(["attention", "full_attention"], attention_block)
        if "moe" in config.layers_block_type:
            blocks["moe"] = replace(_experts(config, mixer), norm=norm, activation=spec.activation)
        if config.num_nextn_predict_layers and {*config.mtp_layers_block_type} <= blocks.keys():
            layers = [(rename_tensors(blocks[kind], f"{prefix}.", "mtp."),) for kind in config.mtp_layers_block_type]
            first, last = "mtp.layers.0.", f"mtp.layers.{len(layers) - 1}."
            names = first + "enorm", first + "hnorm", first + "eh_proj", last + "final_layernorm"
            spec = replace(spec, mtp=MtpHead(*names, layers))
        return replace(spec, layers=[[blocks[kind]] for kind in config.layers_block_type])

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        """transformers' config has `attention_bias` and `sliding_window`, but its attention reads neither."""
        config = checkpoint.config
        return not (config.get("attention_bias") or config.get("sliding_window") or time_step_limit(config))


def _mamba(config: Any, mixer: str) -> MambaBlock:
    return MambaBlock(
        module=mixer,
        heads=config.mamba_num_heads,
        key_heads=config.n_groups,
        key_dim=config.ssm_state_size,
        value_dim=config.mamba_head_dim,
        taps=config.conv_kernel,
        convolution_bias=config.use_conv_bias,
        bias=config.use_bias,
        activation=find_activation(config.mamba_hidden_act, "mamba_hidden_act"),
        norm_eps=config.layer_norm_epsilon,
    )


def _experts(config: Any, mixer: str) -> ExpertsBlock:
    require_defaults(config, mlp_bias=False)
    shared, latent_size = f"{mixer}.shared_experts", config.moe_latent_size
    return ExpertsBlock(
        deepseek_routing(config),
        config.moe_intermediate_size,
        router=f"{mixer}.gate.weight",
        gate=None,
        up=mixer + ".experts.{}.up_proj.weight",
        down=mixer + ".experts.{}.down_proj.weight",
        gated=False,
        choice_bias=f"{mixer}.gate.e_score_correction_bias",
        shared=MlpBlock(config.moe_shared_expert_intermediate_size, f"{shared}.up_proj", f"{shared}.down_proj"),
        latent=Latent(latent_size, f"{mixer}.fc1_latent_proj", f"{mixer}.fc2_latent_proj") if latent_size else None,
    )
