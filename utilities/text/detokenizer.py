"""Turn token ids into text incrementally, in whole characters."""

from __future__ import annotations

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
MAX_CONTEXT_TOKENS = 8
MAX_HELD_TOKENS = 64  # the stream decodes all of them again at every token


class Detokenizer:
    """Decodes one sequence's tokens as the continuation of its prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._stream = DecodeStream(self._left_context(prompt), skip_special_tokens)
        self._held: list[int] = []  # the tokens that have given no text yet
        self._released = 0  # how many characters of their text have been returned all the same

    def feed(self, token_id: int) -> str:
        """Return the text that this token completes, which is empty in the middle of a character."""
        self._held.append(token_id)
        try:
            text: str | None = self._stream.step(self._tokenizer, token_id)
        except Exception:  # tokenizers raises a bare one if invalid bytes change how earlier text decodes
            self._stream = DecodeStream(self._left_context(self._held), self._skip_special_tokens)
            text = self._decode(self._held)
        if text is None:
            return self._release_broken_text() if len(self._held) >= MAX_HELD_TOKENS else ""
        released, self._released = self._released, 0
        self._held.clear()
        return text[released:]

    def flush(self) -> str:
        """Return the whole characters that were held back because they share a token with an incomplete one."""
        return self._decode(self._held)[self._released :].rstrip(BROKEN_CHARACTER)

    def _release_broken_text(self) -> str:
        """Return the text of a long run of tokens that never ends on a whole character, all but the last character."""
        text = self._decode(self._held)[self._released : -1]
        del self._held[:-MAX_CONTEXT_TOKENS]
        self._released = len(self._decode(self._held)[:-1])
        self._stream = DecodeStream(self._held, self._skip_special_tokens)
        return text

    def _left_context(self, tokens: Sequence[int]) -> list[int]:
        """Return the shortest suffix of the tokens that decodes to whole characters.

        Without such context, SentencePiece drops the space before the next word.
        """
        for length in range(1, min(len(tokens), MAX_CONTEXT_TOKENS) + 1):
            text = self._decode(tokens[-length:])
            if text and BROKEN_CHARACTER not in text:
                return list(tokens[-length:])
        return []

    def _decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(tokens), self._skip_special_tokens)
        return text
