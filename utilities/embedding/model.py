"""A model that embeds, reranks or classifies: its tokenizing, and the engine that computes its vectors or logits."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

import torch

from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.sentence_transformers import SentenceTransformersConfig
from utilities.embedding.heads import ScoringHead, load_head
from utilities.embedding.pooling import Pooling
from utilities.embedding.scores import Scoring
from utilities.embedding.template import InputTemplate, find_template
from utilities.embedding.tokenizing import InputTokenizer, TextOptions, Tokenized
from utilities.errors import LoadError, UnsupportedError, one_line
from utilities.fallback.model import DEFAULT_POSITIONS
from utilities.loading.backend_selection import check_backend_allows_fallback, select_device
from utilities.loading.pooling import load_padded_model, load_trunk, padded_engine
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings, Task
from utilities.text.chat.templates import configured_template
from utilities.types import Text

logger = logging.getLogger(__name__)

NO_STATED_LENGTH = 1 << 20  # a tokenizer that has no limit states a larger one
NO_HEAD = ScoringHead("mean", steps=[])  # an embedder needs none, and transformers' model has its own


class EmbeddingModel:
    """Our trunk or transformers' model, with all that sentence-transformers does before and after it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Any,
        settings: Settings,
        task: Task,
        trunk: DecoderSpec | UnsupportedError,
    ) -> None:
        """`trunk` is the spec of ours, or the reason that it cannot run the checkpoint."""
        self.config = SentenceTransformersConfig.read(checkpoint.folder)
        self.scoring = None if task == "text-embedding" else Scoring.read(checkpoint, self.config, tokenizer, task)
        device = select_device(settings)
        head = NO_HEAD
        if self.scoring and isinstance(trunk, DecoderSpec):
            try:
                head = load_head(checkpoint, trunk, self.scoring, device)
            except UnsupportedError as reason:
                check_backend_allows_fallback(settings, reason)
                trunk = reason
        if self.scoring:
            pooling = Pooling((), device, None, head.pooling, head.steps)
        else:
            pooling = Pooling(self.config.modules, device, settings.pooling, self.config.default_pooling)
        self.normalizes = pooling.normalizes
        self._padding_id = head.padding_id

        if isinstance(trunk, DecoderSpec):
            context = self._choose_max_length(tokenizer, settings, trunk.max_positions)
            self.engine, self.description = load_trunk(settings, checkpoint, trunk, pooling, context)
            token_types = trunk.token_types
        else:
            logger.warning("Using transformers, which is slower: %s. docs/embeddings.md lists what is tuned.", trunk)
            answer_ids = self.scoring.answer_ids if self.scoring else ()
            padded = load_padded_model(settings, checkpoint, None if self.scoring else pooling, answer_ids)
            context = self._choose_max_length(tokenizer, settings, padded.positions)
            self.engine, self.description = padded_engine(settings, padded, context), padded.description
            token_types = padded.sizes.token_types
        self._takes_type_ids = token_types > 0 and "token_type_ids" in tokenizer.model_input_names

        self.max_length = self.engine.capacity.context
        template = self._choose_template(checkpoint, tokenizer, settings, task)
        if template:
            self.description += ", with its chat template"
        self.inputs = InputTokenizer(
            tokenizer, template, self.max_length, self.config.lower_case, pooling.includes_prompt
        )
        if self.max_length < (fewest := self.inputs.fewest_tokens(2 if self.scoring else 1)):
            raise LoadError(f"option.max_model_len should be at least {fewest} for this model")
        try:
            if isinstance(trunk, DecoderSpec):
                vector = pooling(torch.zeros(1, trunk.hidden_size, device=device), unpooled=0)
            else:
                (vector,) = padded.run(self.texts_of(self.inputs.tokenize([("a",)], TextOptions(self.max_length))))
        except Exception as error:  # the model may need an image, or not fit the modules after it
            raise LoadError(f"{checkpoint.folder} cannot be run on a text: {one_line(error)}") from error
        self.dimensions = len(vector)

    def texts_of(self, tokenized: Iterable[Tokenized]) -> list[Text]:
        """Return these texts as the engine takes them."""
        texts = []
        for token_ids, type_ids, unpooled, _ in tokenized:
            end = len(token_ids)
            while end > 1 and token_ids[end - 1] == self._padding_id:
                end -= 1
            texts.append(Text(token_ids[:end], type_ids[:end] if self._takes_type_ids else (), unpooled))
        return texts

    def _choose_template(
        self, checkpoint: Checkpoint, tokenizer: Any, settings: Settings, task: Task
    ) -> InputTemplate | None:
        """Return the template for an embedder's texts, or for the other models' pairs."""
        if self.scoring is None:
            return find_template(checkpoint, self.config, tokenizer, None, count=1)
        if task == "text-classification" and not self.config.uses_template:  # as in transformers' pipeline
            return None
        template = find_template(checkpoint, self.config, tokenizer, configured_template(settings, tokenizer), count=2)
        if template is None and self.scoring.answer_ids and (settings.chat_template or not self.config.modules):
            raise LoadError(
                f"{checkpoint.folder} is a language model, so it reranks only with the prompt that it was trained on. "
                "Set option.chat_template to one that writes a query message and a document message"
            )
        return template

    def _choose_max_length(self, tokenizer: Any, settings: Settings, positions: int | None) -> int:
        if settings.max_model_len:
            if positions and settings.max_model_len > positions:
                raise LoadError(
                    f"option.max_model_len is {settings.max_model_len}, but the model has only {positions} positions"
                )
            return settings.max_model_len
        stated = self.config.max_length or (
            tokenizer.model_max_length if tokenizer.model_max_length < NO_STATED_LENGTH else None
        )
        return min(filter(None, [stated, positions]), default=DEFAULT_POSITIONS)
