"""An embedding model or a cross-encoder: it tokenizes texts, and turns a batch of them into vectors or scores."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers

from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.sentence_transformers import SentenceTransformersConfig
from utilities.embedding.pooling import Pooling, load_activation
from utilities.errors import LoadError
from utilities.model.backend_selection import select_device
from utilities.model.transformers_model import DEFAULT_POSITIONS, load_pretrained, stated_positions
from utilities.settings import Settings

NO_STATED_LENGTH = 1 << 20  # a tokenizer that has no limit states a larger one
# A text is cut before it is tokenized, which takes over 100 bytes of memory per character. Real tokens are far shorter.
MAX_CHARACTERS_PER_TOKEN = 32
TEXTS_AT_ONCE = 16


class Tokenized(NamedTuple):
    """One text, or one pair of texts."""

    token_ids: list[int]
    type_ids: list[int]
    unpooled: int  # how many of the first tokens are a prompt that the pooling leaves out
    is_truncated: bool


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
        # A decoder's classifier finds a text's last token by its config's padding token.
        self._pad_id: int = next(
            i for i in (self._module.config.pad_token_id, tokenizer.pad_token_id, 0) if i is not None
        )
        self._module.config.pad_token_id = self._pad_id
        self.description = f"transformers' {type(self._module).__name__} on {self.device}"

        if is_cross_encoder:
            if self.config.modules or self._module.config.num_labels != 1:
                raise LoadError(f"{checkpoint.folder} is no cross-encoder: it should be a classifier with 1 output")
            self._activation = load_activation(self.config.score_activation or "torch.nn.Sigmoid")
        self._pooling = Pooling(self.config.modules, self.device)
        self.normalizes = self._pooling.normalizes

        self.max_length = self._choose_max_length(tokenizer, settings)
        self._special_ids = set(tokenizer.all_special_ids)
        self._whole_tokenizer = self._copy_tokenizer(tokenizer.backend_tokenizer)
        self._tokenizer = self._copy_tokenizer(tokenizer.backend_tokenizer)
        self._tokenizer.enable_truncation(self.max_length, direction=tokenizer.truncation_side)
        self.dimensions: int = self.run_trial().shape[1]

    def run_trial(self) -> NDArray[np.float32]:
        return self.run([Tokenized([self._pad_id], [0], unpooled=0, is_truncated=False)])

    def tokenize(self, texts: Sequence[str], queries: Sequence[str] | None, prompt: str) -> Iterator[Tokenized]:
        """Tokenize each text, after its query if it has one. The prompt goes before both."""
        unpooled = 0 if self._pooling.includes_prompt or not prompt else self._prompt_length(prompt)
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            part = slice(start, start + TEXTS_AT_ONCE)
            sides = [texts[part]] if queries is None else [queries[part], texts[part]]
            sides[0] = [prompt + text for text in sides[0]]
            inputs = [self._shorten(whole) for whole in zip(*sides, strict=True)]
            encodings = self._tokenizer.encode_batch_fast([each[0] if queries is None else each for each in inputs])
            for whole, shortened, encoding in zip(zip(*sides, strict=True), inputs, encodings, strict=True):
                is_truncated = bool(encoding.overflowing) or shortened != whole
                yield Tokenized(encoding.ids, encoding.type_ids, unpooled, is_truncated)

    @torch.inference_mode()
    def run(self, batch: Sequence[Tokenized]) -> NDArray[np.float32]:
        """Return [texts, dimensions]: each text's vector, or each pair's one score."""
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
            results = self._activation(output.logits.float())
        else:
            results = self._pooling(output.last_hidden_state, torch.from_numpy(pooled).to(self.device))
        vectors: NDArray[np.float32] = results.cpu().numpy()
        return vectors

    def _choose_max_length(self, tokenizer: Any, settings: Settings) -> int:
        positions = stated_positions(self._module.config)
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

    def _copy_tokenizer(self, original: Tokenizer) -> Tokenizer:
        """Return a copy that neither pads nor truncates. A user's formatter may be given the original."""
        tokenizer = Tokenizer.from_str(original.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if self.config.lower_case:
            later = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
        return tokenizer

    def _shorten(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """Cut a text, or a pair, to not much more than the tokenizer will keep.

        For a pair, the tokenizer builds every combination of the pieces that it cuts off, which could take gigabytes.
        """
        from_left = self._tokenizer.truncation["direction"] == "left"
        limit = MAX_CHARACTERS_PER_TOKEN * self.max_length
        texts = tuple(text[-limit:] if from_left else text[:limit] for text in texts)
        if len(texts) == 1 or min(map(len, texts)) <= self.max_length:
            return texts
        offsets = [
            encoding.offsets for encoding in self._whole_tokenizer.encode_batch(list(texts), add_special_tokens=False)
        ]
        shortest = min(map(len, offsets))
        shortened = []
        for text, spans in zip(texts, offsets, strict=True):
            kept = self.max_length + (len(spans) > shortest)  # the longer side gets any odd token, so it stays longer
            if len(spans) > kept:
                text = text[spans[-kept][0] :] if from_left else text[: spans[kept - 1][1]]
            shortened.append(text)
        return tuple(shortened)

    def _prompt_length(self, prompt: str) -> int:
        token_ids = self._tokenizer.encode(prompt).ids
        return len(token_ids) - 1 if token_ids and token_ids[-1] in self._special_ids else len(token_ids)


def _load_module(checkpoint: Checkpoint, settings: Settings, device: torch.device, is_cross_encoder: bool) -> Any:
    if settings.dtype == "auto" and device.type == "cpu":  # most processors only emulate 16-bit arithmetic
        settings = settings.model_copy(update={"dtype": "float32"})
    model_class = transformers.AutoModelForSequenceClassification if is_cross_encoder else transformers.AutoModel
    if checkpoint.config.get("architectures") == ["T5EncoderModel"]:  # AutoModel would want a decoder too
        model_class = transformers.T5EncoderModel
    module = load_pretrained(model_class, checkpoint, settings)
    if module.config.is_encoder_decoder and not is_cross_encoder and hasattr(module, "decoder"):
        module = module.get_encoder()
    module.config.use_cache = False
    return module.to(device)
