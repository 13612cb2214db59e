"""Every other model that transformers can generate with."""

from __future__ import annotations

from handlers.service import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import UnsupportedError
from utilities.model.spec import DecoderSpec


class GenericService(TextGenerationService):
    """Runs transformers' own model, whatever the checkpoint, behind our scheduler, sampler and formats."""

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        raise UnsupportedError(f"model_type {checkpoint.config.get('model_type')!r} is left to the generic service")
