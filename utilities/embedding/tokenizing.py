"""Turn a text, or a query and a document, into the tokens that sentence-transformers would give the model.

Each text is tokenized alone, and then cut and joined here. The tokenizer's own truncation reads all of a huge text,
and for a pair it builds every combination of the pieces that it cuts off, which could take gigabytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypeVar

from tokenizers import Tokenizer, normalizers

from utilities.embedding.template import PROBE_TEXTS, InputTemplate
from utilities.errors import LoadError, RequestError
from utilities.system.preparation import check_interrupted
from utilities.text.tokenizer import MIN_CHARACTER_LIMIT

# Tokenizing takes over 100 bytes of memory per character, so a text is first cut to this many for each position.
CHARACTERS_PER_TOKEN = 32
SPARE_TOKENS = 128  # a cut changes the tokens of the word that it splits, so that word must be well past the limit
TEXTS_AT_ONCE = 16

Items = TypeVar("Items", str, list[int])


class Tokenized(NamedTuple):
    """One text, or one pair of texts."""

    token_ids: list[int]
    type_ids: list[int]
    unpooled: int  # how many of the first tokens are a prompt that the pooling leaves out
    is_truncated: bool


class Slot(NamedTuple):
    """A place in the model's input, for a text's tokens or for one of the special tokens around them."""

    text: int | None  # which of the texts
    token_id: int  # of a special token
    type_id: int


class InputTokenizer:
    """Tokenizes a model's inputs, from any thread."""

    def __init__(
        self, tokenizer: Any, template: InputTemplate | None, max_length: int, lower_case: bool, pools_prompt: bool
    ) -> None:
        self._backend = _copy_backend(tokenizer, lower_case)
        self._template = template
        self._max_length = max_length
        self._pools_prompt = pools_prompt
        self._special_ids = set(tokenizer.all_special_ids)
        self._character_limit = max(MIN_CHARACTER_LIMIT, CHARACTERS_PER_TOKEN * max_length)
        self._layouts = {count: self._find_layout(count) for count in (1, 2)}
        self.cuts_left: bool = tokenizer.truncation_side == "left"

    def check_room(self, count: int) -> None:
        """Raise if the special tokens around this many texts would leave no position for one of them."""
        if len(self._layouts[count]) > self._max_length:
            raise LoadError(f"option.max_model_len should be at least {len(self._layouts[count])} for this model")

    def tokenize(
        self, texts: Sequence[str], queries: Sequence[str] | None, prompt: str, cuts_left: bool
    ) -> Iterator[Tokenized]:
        """Tokenize each text, after its query if it has one. The prompt goes before both."""
        if self._template:
            for sides in zip(texts) if queries is None else zip(queries, texts, strict=True):
                yield self._tokenize_in_template(self._template, sides, prompt, cuts_left)
        elif queries is None:
            unpooled = 0 if self._pools_prompt or not prompt else self._prompt_length(prompt)
            for token_ids in self._encode_each(texts, prompt, cuts_left):
                yield self._join([token_ids], cuts_left)._replace(unpooled=unpooled)
        else:
            text_ids = self._encode_each(texts, "", cuts_left)
            for query, repeats in groupby(queries):
                query_ids = next(self._encode_each([query], prompt, cuts_left))
                for _ in repeats:
                    yield self._join([query_ids, next(text_ids)], cuts_left)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # frees the GIL
        token_ids: list[int] = encoding.ids
        return token_ids

    def _encode_each(self, texts: Sequence[str], prompt: str, cuts_left: bool) -> Iterator[list[int]]:
        """Yield each text's tokens, with no special ones: all of them, or else more than the model has room for."""
        first_length = CHARACTERS_PER_TOKEN * self._max_length
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            wholes = [prompt + text for text in texts[start : start + TEXTS_AT_ONCE]]
            pieces = [_cut(whole, first_length, cuts_left) for whole in wholes]
            encodings = self._backend.encode_batch_fast(pieces, add_special_tokens=False)
            for whole, encoding in zip(wholes, encodings, strict=True):
                length, token_ids = first_length, encoding.ids
                while self._needs_more(len(whole), length, token_ids):
                    length = min(2 * length, self._character_limit)
                    token_ids = self._encode(_cut(whole, length, cuts_left))
                yield token_ids

    def _needs_more(self, whole_length: int, length: int, token_ids: Sequence[int]) -> bool:
        """Whether a text's cut may have lost tokens that the model has room for, as after a long run of spaces."""
        if whole_length <= length or len(token_ids) > self._max_length + SPARE_TOKENS:
            return False
        check_interrupted()
        if length >= self._character_limit:
            raise RequestError(f"A text has {whole_length} characters, and the limit is {length} for so few tokens")
        return True

    def _join(self, sides: Sequence[list[int]], cuts_left: bool) -> Tokenized:
        """Cut one or two texts to fit, and put the special tokens around them."""
        layout = self._layouts[len(sides)]
        lengths = [len(side) for side in sides]
        kept = _share_room(lengths, self._max_length - sum(slot.text is None for slot in layout))
        token_ids: list[int] = []
        type_ids: list[int] = []
        for slot in layout:
            piece = [slot.token_id] if slot.text is None else _cut(sides[slot.text], kept[slot.text], cuts_left)
            token_ids += piece
            type_ids += [slot.type_id] * len(piece)
        return Tokenized(token_ids, type_ids, unpooled=0, is_truncated=kept != lengths)

    def _tokenize_in_template(
        self, template: InputTemplate, sides: Sequence[str], prompt: str, cuts_left: bool
    ) -> Tokenized:
        """Render and tokenize. One that is too long keeps the template's ending, where the model gives its result."""
        longest = max(map(len, sides))
        rendered = template.render([_cut(side, self._character_limit, cuts_left) for side in sides], prompt)
        token_ids = next(self._encode_each([rendered], "", cuts_left))
        self._needs_more(longest, self._character_limit, token_ids)  # raises if that cut lost tokens
        if template.needs_special_tokens(rendered):
            token_ids, _, _, is_truncated = self._join([token_ids], cuts_left)
        else:
            is_truncated = len(token_ids) > self._max_length
            token_ids = _cut(token_ids, self._max_length, cuts_left)
        if is_truncated:
            ending = self._template_ending(template, len(sides), prompt)[-self._max_length :]
            token_ids[len(token_ids) - len(ending) :] = ending
        return Tokenized(token_ids, [0] * len(token_ids), unpooled=0, is_truncated=is_truncated)

    def _template_ending(self, template: InputTemplate, count: int, prompt: str) -> list[int]:
        """Return the tokens that follow the last text, which are those that two different inputs end in."""
        renderings = [template.render([filler] * count, prompt) for filler in ("0", "1")]
        first, second = (self._encode(each, template.needs_special_tokens(each))[::-1] for each in renderings)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        return [token_id for token_id, _ in shared][::-1]

    def _find_layout(self, count: int) -> list[Slot]:
        """Return where the tokenizer puts its special tokens around this many texts."""
        probe = self._backend.encode(*PROBE_TEXTS[:count])
        layout: list[Slot] = []
        for slot in map(Slot, probe.sequence_ids, probe.ids, probe.type_ids):
            if slot.text is None or not layout or layout[-1].text != slot.text:
                layout.append(slot)
        return layout

    def _prompt_length(self, prompt: str) -> int:
        token_ids = self._encode(prompt, add_special_tokens=True)
        return len(token_ids) - 1 if token_ids and token_ids[-1] in self._special_ids else len(token_ids)


def _copy_backend(tokenizer: Any, lower_case: bool) -> Tokenizer:
    """Return a copy that neither pads nor truncates. A user's formatter may be given the original."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    if lower_case:
        later = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    return backend


def _cut(items: Items, length: int, cuts_left: bool) -> Items:
    return items[max(len(items) - length, 0) :] if cuts_left else items[:length]


def _share_room(lengths: list[int], room: int) -> list[int]:
    """Return how many tokens each text keeps. Of a pair, the longer is cut first, and it gets any odd position."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
