"""Qwen 2, 2.5 and 3: Llama's decoder, with biases on QKV (2) or a norm on each head's query and key (3)."""

from __future__ import annotations

from dataclasses import replace

from transformers import Qwen2Config, Qwen3Config

from handlers.llama import LAYER, llama_spec
from handlers.service import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.model.spec import DecoderSpec
from utilities.text.chat_templates import CHATML

CONFIGS = {"qwen2": Qwen2Config, "qwen3": Qwen3Config}
QK_NORMS = (LAYER + "self_attn.q_norm", LAYER + "self_attn.k_norm")


class QwenService(TextGenerationService):
    model_types = tuple(CONFIGS)
    end_tokens = ("<|im_end|>",)  # the base models' configs leave it out, though their templates use it
    chat_format = CHATML

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = CONFIGS[checkpoint.config["model_type"]](**checkpoint.config)
        spec = llama_spec(config, window=config.sliding_window if "sliding_attention" in config.layer_types else None)
        if config.model_type == "qwen2":
            return replace(spec, qkv_bias=True, attention_output_bias=False, mlp_bias=False)
        return replace(spec, names=replace(spec.names, qk_norms=QK_NORMS), qk_norm_per_head=True, mlp_bias=False)
