"""A user's model family that hands the checkpoint to transformers."""

from handlers import TextGenerationService, unsupported


class GardenerService(TextGenerationService):
    model_types = ("llama",)

    def decoder_spec(self, checkpoint):
        raise unsupported("rope_theta", checkpoint.config["rope_theta"])
