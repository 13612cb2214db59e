"""A model that embeds, reranks or classifies: it turns a batch of tokenized texts into vectors or logits."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from packaging.version import Version

from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.sentence_transformers import SentenceTransformersConfig
from utilities.embedding.pooling import Pooling
from utilities.embedding.scores import Scoring
from utilities.embedding.template import InputTemplate, find_template
from utilities.embedding.tokenizing import InputTokenizer, TextOptions, Tokenized
from utilities.errors import LoadError, one_line
from utilities.fallback.model import DEFAULT_POSITIONS, load_pretrained, stated_positions
from utilities.loading.backend_selection import select_device
from utilities.settings import Settings, Task
from utilities.text.chat.templates import configured_template

NO_STATED_LENGTH = 1 << 20  # a tokenizer that has no limit states a larger one
READS_IS_CAUSAL = Version(transformers.__version__) >= Version("5.2")


class EmbeddingModel:
    """transformers' model, with all that sentence-transformers does before and after it."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, settings: Settings, task: Task) -> None:
        self.config = SentenceTransformersConfig.read(checkpoint.folder)
        self.scoring = None if task == "text-embedding" else Scoring.read(checkpoint, self.config, tokenizer, task)
        self.device = select_device(settings)
        self._module = _load_module(checkpoint, settings, self.device, self.scoring)
        self._takes_type_ids = "token_type_ids" in tokenizer.model_input_names and (
            "token_type_ids" in inspect.signature(self._module.forward).parameters
        )
        text_config = self._module.config.get_text_config()
        self._stated_pad_id: int | None = getattr(text_config, "pad_token_id", None)
        text_config.use_cache = False
        self.description = f"transformers' {type(self._module).__name__} on {self.device}"

        modules = () if self.scoring else self.config.modules
        self._pooling = Pooling(modules, self.device, settings.pooling, self.config.default_pooling)
        self.normalizes = self._pooling.normalizes

        self.max_length = self._choose_max_length(tokenizer, settings)
        template = self._choose_template(checkpoint, tokenizer, settings, task)
        if template:
            self.description += ", with its chat template"
        self.inputs = InputTokenizer(
            tokenizer, template, self.max_length, self.config.lower_case, self._pooling.includes_prompt
        )
        if self.max_length < (fewest := self.inputs.fewest_tokens(2 if self.scoring else 1)):
            raise LoadError(f"option.max_model_len should be at least {fewest} for this model")
        try:
            self.dimensions: int = self.run_trial().shape[1]
        except Exception as error:  # the model may need an image, or not fit the modules after it
            raise LoadError(f"{checkpoint.folder} cannot be run on a text: {one_line(error)}") from error

    def run_trial(self) -> NDArray[np.float32]:
        return self.run(list(self.inputs.tokenize([("a",)], TextOptions(self.max_length))))

    @torch.inference_mode()
    def run(self, batch: Sequence[Tokenized]) -> NDArray[np.float32]:
        """Return [texts, dimensions]: each text's vector before any last Normalize, or its logits."""
        width = max(len(text.token_ids) for text in batch)
        token_ids = np.full((len(batch), width), self._choose_pad_id(batch))
        type_ids, attended, pooled = np.zeros((3, len(batch), width), np.int64)
        for row, text in enumerate(batch):
            length = len(text.token_ids)
            token_ids[row, :length] = text.token_ids
            type_ids[row, :length] = text.type_ids
            attended[row, :length] = 1
            pooled[row, text.unpooled : length] = 1
        inputs = {"input_ids": token_ids, "attention_mask": attended}
        if self._takes_type_ids:
            inputs["token_type_ids"] = type_ids
        output = self._module(**{name: torch.from_numpy(array).to(self.device) for name, array in inputs.items()})
        if self.scoring is None:
            results = self._pooling(output.last_hidden_state, torch.from_numpy(pooled).to(self.device))
        elif self.scoring.answer_ids:
            answers = output.logits[range(len(batch)), [len(text.token_ids) - 1 for text in batch]].float()
            results = answers[:, :1] - answers[:, 1:].sum(1, keepdim=True)
        else:
            results = output.logits.float()
        vectors: NDArray[np.float32] = results.cpu().numpy()
        return vectors

    def _choose_pad_id(self, batch: Sequence[Tokenized]) -> int:
        """Return the config's padding token, or else make it one that no text ends in.

        A decoder's classifier reads the last token that is not that one.
        """
        if self._stated_pad_id is not None:
            return self._stated_pad_id
        pad_id = min(set(range(len(batch) + 1)) - {text.token_ids[-1] for text in batch})
        self._module.config.get_text_config().pad_token_id = pad_id
        return pad_id

    def _choose_template(
        self, checkpoint: Checkpoint, tokenizer: Any, settings: Settings, task: Task
    ) -> InputTemplate | None:
        """Return the template for an embedder's texts, or for the other models' pairs."""
        if self.scoring is None:
            return find_template(checkpoint, self.config, tokenizer, None, count=1)
        if task == "text-classification" and not self.config.uses_template:  # as in transformers' pipeline
            return None
        template = find_template(checkpoint, self.config, tokenizer, configured_template(settings, tokenizer), count=2)
        if template is None and self.scoring.answer_ids and not self.config.modules:
            raise LoadError(
                f"{checkpoint.folder} is a language model, so it reranks only with the prompt that it was trained on. "
                "Set option.chat_template to one that writes a query message and a document message"
            )
        return template

    def _choose_max_length(self, tokenizer: Any, settings: Settings) -> int:
        positions = stated_positions(self._module.config.get_text_config())
        # RoBERTa and its relatives count positions from after their padding token's id.
        table = getattr(getattr(self._module.base_model, "embeddings", None), "position_embeddings", None)
        if positions and getattr(table, "padding_idx", None) is not None:
            positions -= table.padding_idx + 1  # type: ignore[union-attr]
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


def _load_module(checkpoint: Checkpoint, settings: Settings, device: torch.device, scoring: Scoring | None) -> Any:
    if settings.dtype == "auto" and device.type == "cpu":  # most processors only emulate 16-bit arithmetic
        settings = settings.model_copy(update={"dtype": "float32"})
    model_class = transformers.AutoModelForSequenceClassification if scoring else transformers.AutoModel
    if scoring and scoring.answer_ids:
        is_multimodal = checkpoint.is_multimodal
        model_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    if checkpoint.config.get("architectures") == ["T5EncoderModel"]:  # AutoModel would want a decoder too
        model_class = transformers.T5EncoderModel
    module = load_pretrained(model_class, checkpoint, settings, device)
    if scoring and scoring.answer_ids:
        _keep_rows(module.get_output_embeddings(), list(scoring.answer_ids))
    if module.config.is_encoder_decoder and not scoring and hasattr(module, "decoder"):
        module = module.get_encoder()
    is_built_in = type(module).__module__.startswith("transformers.")
    if is_built_in and not READS_IS_CAUSAL and getattr(module.config.get_text_config(), "is_causal", True) is False:
        raise LoadError("config.json sets is_causal to false, which transformers ignores before 5.2. Upgrade it")
    return module


def _keep_rows(head: torch.nn.Linear, token_ids: list[int]) -> None:
    """Make a language model's head compute only these tokens' logits. A table that it was tied to stays whole."""
    head.weight = torch.nn.Parameter(head.weight[token_ids])
    if head.bias is not None:
        head.bias = torch.nn.Parameter(head.bias[token_ids])
