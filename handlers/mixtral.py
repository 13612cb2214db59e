"""Mixtral: Mistral's decoder, with a mixture of experts in every layer."""

from __future__ import annotations

from dataclasses import replace

from handlers.llama import llama_spec, mixtral_experts, require_one_window
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Routing
from utilities.model.spec import DecoderSpec
from utilities.text.chat.templates import LLAMA_2


class MixtralService(TextGenerationService):
    model_types = ("mixtral",)
    chat_format = LLAMA_2

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("mixtral")(**checkpoint.config)
        require_one_window(config)
        routing = Routing(config.num_local_experts, config.num_experts_per_tok)
        spec = replace(llama_spec(config, has_window=True), qkv_bias=False, attention_output_bias=False)
        return spec.with_experts(mixtral_experts(routing, config.intermediate_size))
