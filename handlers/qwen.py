"""Qwen 2, 2.5, 3 and 3 MoE: Llama's decoder, with biases on QKV (2) or a norm on each head's query and key (3).

The text model of Qwen3-VL is Qwen3's too. Its RoPE has three axes, but a token of text has one position on all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from handlers.llama import QK_NORMS, llama_experts, llama_spec, require_one_window
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.blocks.base import Block
from utilities.model.mtp import MtpHead
from utilities.model.spec import DecoderSpec
from utilities.model.weights import rename_tensors
from utilities.text.chat.templates import CHATML


class QwenService(TextGenerationService):
    model_types = ("qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text")
    end_tokens = ("<|im_end|>",)  # the base models' configs leave it out, though their templates use it
    chat_format = CHATML

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class(checkpoint.config["model_type"])(**{"tie_word_embeddings": False} | checkpoint.config)
        is_vl = config.model_type.startswith("qwen3_vl")
        spec = replace(llama_spec(config, has_window=not is_vl), mlp_bias=False)
        if config.model_type == "qwen2":
            return replace(spec, qkv_bias=True, attention_output_bias=False)
        spec = replace(spec, names=replace(spec.names, qk_norms=QK_NORMS), qk_norm_per_head=True)
        if config.model_type in ("qwen3", "qwen3_vl_text"):
            return spec
        if not is_vl:
            require_one_window(config)
        if not config.num_experts:
            return spec
        routing = Routing(config.num_experts, config.num_experts_per_tok, renormalize=is_vl or config.norm_topk_prob)
        sparse_layers = qwen_sparse_layers(config, len(spec.layers))
        return spec.with_experts(llama_experts(routing, config.moe_intermediate_size), sparse_layers)


def qwen_sparse_layers(config: Any, layers: int) -> set[int]:
    """Return the layers that have experts, by Qwen's keys."""
    step = config.decoder_sparse_step
    return set(range(step - 1, layers, step)) - set(config.mlp_only_layers or ())


def qwen_mtp_head(layer: Sequence[Block]) -> MtpHead:
    """Describe a head for multi-token prediction that is stored as Qwen's is, with one layer like this one."""
    layers = [rename_tensors(tuple(layer), "model.", "mtp.")]
    return MtpHead("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", layers)
