"""Turn text into token ids, and know which of those ids are special."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from utilities.checkpoint.files import read_json
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import RequestError
from utilities.system.preparation import check_interrupted
from utilities.text.control_tokens import ESCAPE, EscapedTextTokenizer
from utilities.text.grammar.compiler import GrammarCompiler

MIN_CHARACTER_LIMIT = 1 << 19  # for a text that is tokenized whole. A model with a long context gets a higher one.
CHARACTERS_PER_POSITION = 8  # about twice what a token of ordinary text has


class Vocabulary:
    """The tokenizer as the service itself uses it, from any thread.

    A tokenizer keeps settings between calls: one call with `truncation=True` truncates every later text. So this one
    is never handed to a user's code, which gets `copy_tokenizer()` instead.
    """

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Any, size: int, family_end_tokens: Iterable[str] = ()
    ) -> None:
        self.size = size  # the model's, which may differ from the tokenizer's
        self._tokenizer = tokenizer
        # Unlike its transformers wrapper, the Rust tokenizer is safe to share between threads.
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()

        added_tokens = self.backend.get_added_tokens_decoder()
        self.special_texts = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        end_ids = [tokenizer.eos_token_id, *map(self.backend.token_to_id, family_end_tokens)]
        end_ids += _configured_end_ids(checkpoint)
        self.end_ids = frozenset(token_id for token_id in end_ids if token_id is not None and 0 <= token_id < size)
        self.bos_id: int | None = tokenizer.bos_token_id
        self.grammars = GrammarCompiler(self.backend, size, self.end_ids)

        self._token_texts: dict[int, str] = {}
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]
        self._anchor_length = len(self.backend.decode(self._anchor, skip_special_tokens=False))

    def copy_tokenizer(self) -> Any:
        """Return a transformers tokenizer that shares no state with this one."""
        return copy.deepcopy(self._tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> tuple[int, ...]:
        """Return a text's token ids. A prompt that brings its own BOS token does not get a second one."""
        backend = self._escaped_text_tokenizer.backend if ESCAPE in text else self.backend
        # Unlike the backend's `encode`, this releases the GIL.
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids = encoding.ids
        if backend is not self.backend:
            ids = [self._escaped_text_tokenizer.original_ids.get(token_id, token_id) for token_id in ids]
        added_a_second_bos = ids[:2] == [self.bos_id, self.bos_id] and encoding.special_tokens_mask[0]
        return tuple(ids[1:] if added_a_second_bos else ids)

    @cached_property
    def _escaped_text_tokenizer(self) -> EscapedTextTokenizer:
        return EscapedTextTokenizer(self.backend)

    def token_text(self, token_id: int) -> str:
        """Return one token's own text.

        It is decoded after an anchor token, because a SentencePiece token that is decoded alone loses its space.
        """
        if token_id not in self._token_texts:
            text = self.backend.decode([*self._anchor, token_id], skip_special_tokens=False)
            self._token_texts[token_id] = text[self._anchor_length :]
        return self._token_texts[token_id]

    def token_bytes(self, token_id: int) -> bytes:
        """Return one token's bytes, which are exact even if it holds only part of a character."""
        text = self.token_text(token_id)
        if "\N{REPLACEMENT CHARACTER}" in text:
            return self.grammars.index.decode_bytes([token_id])
        return text.encode()

    def trim_huge_text(self, text: str, max_tokens: int, field: str) -> str:
        """Return all of `text`, or a suffix of it if that alone has more than twice `max_tokens` tokens.

        Tokenizing takes over 100 bytes of memory per character, so a huge prompt is judged by such a suffix.
        """
        length = 16 * max_tokens
        while length < len(text) and len(self.encode(text[-length:])) <= 2 * max_tokens:
            check_interrupted()
            if length >= max(MIN_CHARACTER_LIMIT, 32 * max_tokens):
                raise RequestError(
                    f"{field}: the prompt has {len(text)} characters, and the limit is {length} for so few tokens"
                )
            length *= 2
        return text[-length:]


def _configured_end_ids(checkpoint: Checkpoint) -> list[int | None]:
    """Return the EOS ids in the checkpoint's configs, each of which may give one id or a list."""
    files = [checkpoint.folder / name for name in ("config.json", "generation_config.json")]
    end_ids: list[int | None] = []
    # The first differs from config.json for a multimodal checkpoint, and for LitGPT's.
    for config in (checkpoint.config, *(read_json(file) for file in files if file.is_file())):
        value = config.get("eos_token_id")
        end_ids += value if isinstance(value, list) else [value]
    return end_ids
