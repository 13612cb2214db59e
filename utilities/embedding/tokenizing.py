"""Turn a text, or a query and a document, into the tokens that sentence-transformers would give the model.

Each text is tokenized alone, and then cut and joined here. The tokenizer's own truncation reads all of a huge text,
and for a pair it builds every combination of the pieces that it cuts off, which could take gigabytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypeVar

from tokenizers import Tokenizer, normalizers

from utilities.embedding.template import PROBE_TEXTS, InputTemplate
from utilities.errors import RequestError
from utilities.system.preparation import check_interrupted
from utilities.text.control_tokens import ESCAPE, EscapedTextTokenizer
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


class TextOptions(NamedTuple):
    """How a request's texts are tokenized."""

    max_length: int  # at most the model's
    prompt: str = ""  # goes before a text, or before the first of a pair
    cuts_left: bool = False
    adds_special_tokens: bool = True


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

    def fewest_tokens(self, count: int) -> int:
        """Return the length that leaves one position for each of this many texts, beside the special tokens."""
        return len(self._layouts[count])

    def tokenize(self, sequences: Sequence[Sequence[str]], options: TextOptions) -> Iterator[Tokenized]:
        """Tokenize each text or pair of texts."""
        prompt = options.prompt
        unpooled = 0 if self._pools_prompt or not prompt else self._prompt_length(prompt)
        for queries, group in groupby(sequences, key=lambda sides: sides[:-1]):  # so that a query is tokenized once
            if self._template and self._template.count == len(queries) + 1:
                yield from (self._tokenize_in_template(self._template, sides, options) for sides in group)
                continue
            query_ids = list(self._encode_each(queries, prompt, options))
            for token_ids in self._encode_each([sides[-1] for sides in group], "" if queries else prompt, options):
                yield self._join([*query_ids, token_ids], options)._replace(unpooled=unpooled)

    def _encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        is_escaped = any(ESCAPE in text for text in texts)
        backend = self._escaped_text_tokenizer.backend if is_escaped else self._backend
        encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)  # frees the GIL
        if not is_escaped:
            return [encoding.ids for encoding in encodings]
        original_ids = self._escaped_text_tokenizer.original_ids
        return [[original_ids.get(token_id, token_id) for token_id in encoding.ids] for encoding in encodings]

    @cached_property
    def _escaped_text_tokenizer(self) -> EscapedTextTokenizer:
        return EscapedTextTokenizer(self._backend)

    def _encode_each(self, texts: Sequence[str], prompt: str, options: TextOptions) -> Iterator[list[int]]:
        """Yield each text's tokens, with no special ones: all of them, or else more than the model has room for."""
        first_length = CHARACTERS_PER_TOKEN * self._max_length
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            wholes = [prompt + text for text in texts[start : start + TEXTS_AT_ONCE]]
            pieces = [_cut(whole, first_length, options.cuts_left) for whole in wholes]
            for whole, token_ids in zip(wholes, self._encode(pieces), strict=True):
                length = first_length
                while self._needs_more(len(whole), length, token_ids):
                    length = min(2 * length, self._character_limit)
                    (token_ids,) = self._encode([_cut(whole, length, options.cuts_left)])
                yield token_ids

    def _needs_more(self, whole_length: int, length: int, token_ids: Sequence[int]) -> bool:
        """Whether a text's cut may have lost tokens that the model has room for, as after a long run of spaces."""
        if whole_length <= length or len(token_ids) > self._max_length + SPARE_TOKENS:
            return False
        check_interrupted()
        if length >= self._character_limit:
            raise RequestError(f"A text has {whole_length} characters, and the limit is {length} for so few tokens")
        return True

    def _join(self, sides: Sequence[list[int]], options: TextOptions) -> Tokenized:
        """Cut one or two texts to fit, and put the special tokens around them."""
        layout = [slot for slot in self._layouts[len(sides)] if options.adds_special_tokens or slot.text is not None]
        lengths = [len(side) for side in sides]
        kept = _share_room(lengths, options.max_length - sum(slot.text is None for slot in layout))
        pieces = [_cut(side, length, options.cuts_left) for side, length in zip(sides, kept, strict=True)]
        token_ids: list[int] = []
        type_ids: list[int] = []
        for slot in layout:
            piece = [slot.token_id] if slot.text is None else pieces[slot.text]
            token_ids += piece
            type_ids += [slot.type_id] * len(piece)
        return Tokenized(token_ids, type_ids, unpooled=0, is_truncated=kept != lengths)

    def _tokenize_in_template(self, template: InputTemplate, sides: Sequence[str], options: TextOptions) -> Tokenized:
        """Render and tokenize. One that is too long keeps the template's ending, where the model gives its result."""
        longest = max(map(len, sides))
        cut_sides = [_cut(side, self._character_limit, options.cuts_left) for side in sides]
        rendered = template.render(cut_sides, options.prompt)
        token_ids = next(self._encode_each([rendered], "", options))
        self._needs_more(longest, self._character_limit, token_ids)  # raises if that cut lost tokens
        text = self._join([token_ids], options._replace(adds_special_tokens=template.needs_special_tokens(rendered)))
        if text.is_truncated:
            ending = self._template_ending(template, options.prompt)[-options.max_length :]
            text.token_ids[len(text.token_ids) - len(ending) :] = ending
        return text._replace(type_ids=[0] * len(text.token_ids))

    def _template_ending(self, template: InputTemplate, prompt: str) -> list[int]:
        """Return the tokens that follow the last text, which are those that two different inputs end in."""
        renderings = [template.render([filler] * template.count, prompt) for filler in ("0", "1")]
        first, second = (self._encode([each], template.needs_special_tokens(each))[0][::-1] for each in renderings)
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
        (token_ids,) = self._encode([prompt], add_special_tokens=True)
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
