"""Ministral 3 and Devstral 2: Mistral's decoder, with queries that grow beyond the length that it was trained on."""

from __future__ import annotations

from dataclasses import replace

from handlers.llama import llama_spec, require_one_window
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import ORIGINAL_LENGTH, config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import TemperatureTuning
from utilities.model.positions import rope_parameters
from utilities.model.spec import DecoderSpec
from utilities.text.chat.templates import LLAMA_2


class MinistralService(TextGenerationService):
    model_types = ("ministral3",)
    chat_format = LLAMA_2

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("ministral3")(**checkpoint.config)
        require_one_window(config)
        spec = replace(llama_spec(config, has_window=True), qkv_bias=False, attention_output_bias=False, mlp_bias=False)
        rope = rope_parameters(config)
        if not (strength := rope.get("llama_4_scaling_beta")):
            return spec
        tuning = TemperatureTuning(rope[ORIGINAL_LENGTH], strength, offset=0)
        return spec.map_layers(
            lambda layer: replace(layer, attention=replace(layer.attention, temperature_tuning=tuning))
        )
