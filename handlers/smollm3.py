"""SmolLM3: Llama's decoder, with no RoPE in some layers."""

from __future__ import annotations

from dataclasses import replace

from handlers.llama import llama_spec
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.model.spec import DecoderSpec


class SmolLm3Service(TextGenerationService):
    model_types = ("smollm3",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("smollm3")(**checkpoint.config)
        spec = llama_spec(config, has_window=True)
        has_rope = config.no_rope_layers  # despite its name
        without_rope = [index for index in range(len(spec.layers)) if not has_rope[index]]
        return spec.map_layers(lambda layer: replace(layer, rope=None), without_rope)
