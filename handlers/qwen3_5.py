"""Qwen3-Next, and Qwen3.5 and later: Gated DeltaNet in most layers, and attention with an output gate in the others."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from transformers import CONFIG_MAPPING

from handlers.llama import LAYER, QK_NORMS, llama_experts, llama_spec
from handlers.qwen import qwen_mtp_head, qwen_sparse_layers
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.blocks.attention import AttentionBlock
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.blocks.gated_delta import GatedDeltaBlock
from utilities.model.blocks.mlp import MlpBlock
from utilities.model.positions import rope_from_config
from utilities.model.spec import DecoderSpec, Layout, unsupported
from utilities.text.chat.templates import CHATML

# What Qwen3.5 has no keys for, in the terms of Qwen3-Next's config.
IMPLIED_KEYS: dict[str, dict[str, Any]] = {
    "qwen3_next": {},
    "qwen3_5_text": {"num_experts": 0},
    "qwen3_5_moe_text": {
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "intermediate_size": 0,
    },
}
# transformers reads neither key, and always computes what these values mean.
USUAL_GATES = {"attn_output_gate": (None, True), "output_gate_type": (None, "silu", "swish")}


class Qwen3_5Service(TextGenerationService):  # noqa: N801
    model_types = tuple(IMPLIED_KEYS)
    end_tokens = ("<|im_end|>",)  # the configs leave it out, though the templates use it
    chat_format = CHATML

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        model_type = checkpoint.config["model_type"]
        known_type = model_type if model_type in CONFIG_MAPPING else "qwen3_next"  # as in transformers 4.57
        config = config_class(known_type)(**checkpoint.config | IMPLIED_KEYS[model_type])
        if key := _unusual_gate(checkpoint):
            raise unsupported(key, checkpoint.config[key])

        # Text has the same position in each of the sections of Qwen3.5's RoPE, which makes it the usual one.
        spec = llama_spec(config, rope=rope_from_config(config, config.head_dim, allow_partial=True))
        names, layout = replace(spec.names, qk_norms=QK_NORMS), Layout(norm_offset=1)
        spec = replace(spec, names=names, layout=layout, qk_norm_per_head=True, mlp_bias=False)
        if config.num_experts:
            spec = spec.with_experts(_experts(config), qwen_sparse_layers(config, len(spec.layers)))
        delta_net = GatedDeltaBlock(
            module=LAYER + "linear_attn",
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            activation=spec.activation,
            norm_eps=config.rms_norm_eps,
            by_key_head=model_type == "qwen3_next",
        )
        spec = spec.map_blocks(
            lambda each: replace(each, output_gate=True) if isinstance(each, AttentionBlock) else each
        )
        spec = replace(spec, mtp=qwen_mtp_head(spec.blocks[-1]))  # Qwen3-Next's config does not mention it
        return spec.with_mixers(config.layer_types, {"linear_attention": delta_net, "full_attention": None})

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        return _unusual_gate(checkpoint) is None


def _unusual_gate(checkpoint: Checkpoint) -> str | None:
    """Return the key with which a config asks for a gate that neither our decoder nor transformers has."""
    return next((key for key, usual in USUAL_GATES.items() if checkpoint.config.get(key) not in usual), None)


def _experts(config: Any) -> ExpertsBlock:
    routing = Routing(config.num_experts, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    up, down, gate = (f"{LAYER}mlp.shared_expert.{part}_proj" for part in ("up", "down", "gate"))
    return replace(
        llama_experts(routing, config.moe_intermediate_size),
        shared=MlpBlock(config.shared_expert_intermediate_size, up, down, gate),
        shared_gate=LAYER + "mlp.shared_expert_gate",
    )
