"""An embedding model or a cross-encoder: it turns a batch of tokenized texts into vectors or scores."""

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
from utilities.embedding.pooling import Pooling, load_activation
from utilities.embedding.template import find_template
from utilities.embedding.tokenizing import InputTokenizer, Tokenized
from utilities.errors import LoadError, one_line
from utilities.fallback.model import DEFAULT_POSITIONS, load_pretrained, stated_positions
from utilities.loading.backend_selection import select_device
from utilities.settings import Settings

NO_STATED_LENGTH = 1 << 20  # a tokenizer that has no limit states a larger one
READS_IS_CAUSAL = Version(transformers.__version__) >= Version("5.2")


class EmbeddingModel:
    """transformers' model, with all that sentence-transformers does before and after it."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, settings: Settings, is_cross_encoder: bool) -> None:
        self.config = SentenceTransformersConfig.read(checkpoint.folder)
        self.is_cross_encoder = is_cross_encoder
        self.device = select_device(settings)
        self._module = _load_module(checkpoint, settings, self.device, is_cross_encoder)
        self._takes_type_ids = "token_type_ids" in tokenizer.model_input_names and (
            "token_type_ids" in inspect.signature(self._module.forward).parameters
        )
        text_config = self._module.config.get_text_config()
        # A decoder's classifier finds a text's last token by its config's padding token.
        pad_ids = (getattr(text_config, "pad_token_id", None), tokenizer.pad_token_id, 0)
        self._pad_id: int = next(token_id for token_id in pad_ids if token_id is not None)
        text_config.pad_token_id = self._pad_id
        text_config.use_cache = False
        self.description = f"transformers' {type(self._module).__name__} on {self.device}"

        if is_cross_encoder:
            if self.config.modules or self._module.config.num_labels != 1:
                raise LoadError(f"{checkpoint.folder} is no cross-encoder: it should be a classifier with 1 output")
            self._activation = load_activation(self.config.score_activation or "torch.nn.Sigmoid")
        self._pooling = Pooling(self.config.modules, self.device, settings.pooling, self.config.default_pooling)
        self.normalizes = self._pooling.normalizes

        self.max_length = self._choose_max_length(tokenizer, settings)
        template = find_template(checkpoint, self.config, tokenizer, is_cross_encoder)
        if template:
            self.description += ", with its chat template"
        self.inputs = InputTokenizer(
            tokenizer, template, self.max_length, self.config.lower_case, self._pooling.includes_prompt
        )
        self.inputs.check_room(2 if is_cross_encoder else 1)
        try:
            self.dimensions: int = self.run_trial().shape[1]
        except Exception as error:  # the model may need an image, or not fit the modules after it
            raise LoadError(f"{checkpoint.folder} cannot be run on a text: {one_line(error)}") from error

    def run_trial(self) -> NDArray[np.float32]:
        return self.run([Tokenized([self._pad_id], [0], unpooled=0, is_truncated=False)])

    @torch.inference_mode()
    def run(self, batch: Sequence[Tokenized]) -> NDArray[np.float32]:
        """Return [texts, dimensions]: each text's vector before any last Normalize, or each pair's one logit."""
        width = max(len(text.token_ids) for text in batch)
        token_ids = np.full((len(batch), width), self._pad_id)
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
        if self.is_cross_encoder:
            results = output.logits.float()
        else:
            results = self._pooling(output.last_hidden_state, torch.from_numpy(pooled).to(self.device))
        vectors: NDArray[np.float32] = results.cpu().numpy()
        return vectors

    @torch.inference_mode()
    def scores(self, logits: NDArray[np.float32], sigmoid: bool | None) -> NDArray[np.float32]:
        """Apply a sigmoid or nothing to a cross-encoder's logits, or with None the model's own activation."""
        if sigmoid is False:
            return logits
        activation = torch.sigmoid if sigmoid else self._activation
        scores: NDArray[np.float32] = activation(torch.from_numpy(logits)).numpy()
        return scores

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


def _load_module(checkpoint: Checkpoint, settings: Settings, device: torch.device, is_cross_encoder: bool) -> Any:
    if settings.dtype == "auto" and device.type == "cpu":  # most processors only emulate 16-bit arithmetic
        settings = settings.model_copy(update={"dtype": "float32"})
    model_class = transformers.AutoModelForSequenceClassification if is_cross_encoder else transformers.AutoModel
    if checkpoint.config.get("architectures") == ["T5EncoderModel"]:  # AutoModel would want a decoder too
        model_class = transformers.T5EncoderModel
    module = load_pretrained(model_class, checkpoint, settings, device)
    if module.config.is_encoder_decoder and not is_cross_encoder and hasattr(module, "decoder"):
        module = module.get_encoder()
    is_built_in = type(module).__module__.startswith("transformers.")
    if is_built_in and not READS_IS_CAUSAL and getattr(module.config.get_text_config(), "is_causal", True) is False:
        raise LoadError("config.json sets is_causal to false, which transformers ignores before 5.2. Upgrade it")
    return module
