"""Serve any model that transformers can generate with, and that no family file covers."""

from __future__ import annotations

from handlers.services.generation import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import UnsupportedError
from utilities.model.spec import DecoderSpec


class GenericService(TextGenerationService):
    """Runs transformers' own model, whatever the checkpoint, behind our scheduler, sampler and formats."""

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        model_type = checkpoint.config.get("model_type")
        raise UnsupportedError(f"model_type {model_type!r} is left to the generic service")
