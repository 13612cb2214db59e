"""Text to token ids, and which of those ids are special."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PretrainedConfig, PreTrainedTokenizerFast

from utilities.checkpoint.files import read_json
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, one_line
from utilities.text.grammar import Grammars


class Vocabulary:
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Any, size: int, family_end_tokens: Iterable[str] = ()
    ) -> None:
        self.size = size  # the model's, which may differ from the tokenizer's
        self.tokenizer = tokenizer
        # Unlike its transformers wrapper, the Rust tokenizer is safe to share between threads.
        self.backend: Tokenizer = self.tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_texts = {token_id: token.content for token_id, token in added.items() if token.special}
        end_ids = [self.tokenizer.eos_token_id, *map(self.backend.token_to_id, family_end_tokens)]
        end_ids += _configured_end_ids(checkpoint)
        self.end_ids = frozenset(token_id for token_id in end_ids if token_id is not None and 0 <= token_id < size)
        self.bos_id: int | None = self.tokenizer.bos_token_id
        self.grammars = Grammars(self.backend, size, self.end_ids)
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]
        self._anchor_length = len(self.backend.decode(self._anchor, skip_special_tokens=False))

    def encode(self, text: str, add_special_tokens: bool = True) -> tuple[int, ...]:
        """A prompt that a client has templated may bring its own BOS. It does not get a second one."""
        # Unlike `encode`, it releases the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids = encoding.ids
        return tuple(ids[1:] if ids[:2] == [self.bos_id] * 2 and encoding.special_tokens_mask[0] else ids)

    def spell(self, token_id: int) -> str:
        """A token's own text. Decoded alone, a SentencePiece token would lose its space."""
        text: str = self.backend.decode([*self._anchor, token_id], skip_special_tokens=False)
        return text[self._anchor_length :]

    def token_bytes(self, token_id: int) -> bytes:
        """Exact even for a token that holds part of a character."""
        text = self.spell(token_id)
        return self.grammars.index.decode_bytes([token_id]) if "\N{REPLACEMENT CHARACTER}" in text else text.encode()

    def ending(self, text: str, tokens: int) -> str:
        """All of `text`, unless an ending of it already has twice these tokens.

        Tokenizing takes over 100 bytes of memory per character, so a huge prompt is judged by this much of it.
        """
        length = 16 * tokens
        while length < len(text) and len(self.encode(text[-length:])) <= 2 * tokens:
            length *= 2
        return text[-length:]


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    remedy = "Add a tokenizer.json: tokenizer code that a checkpoint ships is not run"
    if not any(any(checkpoint.folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.model")):
        raise LoadError(f"{checkpoint.folder} has no tokenizer. {remedy}")
    try:
        tokenizer = _open_tokenizer(checkpoint)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise LoadError(
            f"The tokenizer in {checkpoint.folder} cannot be loaded ({one_line(error)}). {remedy}"
        ) from error
    # With no vocabulary file, transformers 5 builds a tokenizer of special tokens alone.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"{checkpoint.folder} has no vocabulary that the tokenizers library reads. {remedy}")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _open_tokenizer(checkpoint: Checkpoint) -> Any:
    # The family's default config, because transformers would validate the real one against its own model class.
    model_type = checkpoint.config.get("model_type")
    config = AutoConfig.for_model(model_type) if model_type in CONFIG_MAPPING else PretrainedConfig()
    try:
        return AutoTokenizer.from_pretrained(checkpoint.folder, config=config, trust_remote_code=False)
    except ValueError:  # transformers 4, when the config names a tokenizer class that it lacks
        if not (checkpoint.folder / "tokenizer.json").is_file():
            raise
        return PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)


def _configured_end_ids(checkpoint: Checkpoint) -> list[int | None]:
    files = [checkpoint.folder / name for name in ("config.json", "generation_config.json")]
    configs = [read_json(file) for file in files if file.is_file()]
    values = [config.get("eos_token_id") for config in configs]
    return [token_id for value in values for token_id in (value if isinstance(value, list) else [value])]
