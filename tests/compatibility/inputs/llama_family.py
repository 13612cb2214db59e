"""A user's model family that descends from Llama. It halves the checkpoint's logits."""

from dataclasses import replace

from transformers import LlamaConfig

from handlers import TextGenerationService, llama_spec


class GardenerService(TextGenerationService):
    model_types = ("llama",)

    def decoder_spec(self, checkpoint):
        return replace(llama_spec(LlamaConfig(**checkpoint.config)), logit_scale=0.5)
