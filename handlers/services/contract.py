"""What a model family tells us about its checkpoints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from utilities.checkpoint.reader import Checkpoint
from utilities.model.spec import DecoderSpec
from utilities.text.chat.templates import PLAIN, ChatFormat


class Family(ABC):
    """The part of `TextGenerationService` that a family's subclass fills in."""

    model_types: ClassVar[tuple[str, ...]] = ()  # the values of config.json's `model_type` that it loads, or any
    end_tokens: ClassVar[tuple[str, ...]] = ()  # also end generation, where the tokenizer has them
    chat_format: ClassVar[ChatFormat] = PLAIN  # for a checkpoint with no template of its own

    @abstractmethod
    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        """Translate the checkpoint's config, raising `unsupported` for whatever the decoder does not implement."""

    def transformers_is_faithful(self, checkpoint: Checkpoint) -> bool:
        """Return whether transformers' class for the family implements this whole config."""
        return True


class Encoder(Family):
    """A family that generates no text. Its trunk embeds texts, or has a classifier after it."""
