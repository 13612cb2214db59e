"""Grammars in llguidance's Lark, and which tokens they allow next."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from utilities.errors import RequestError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ANY_OBJECT = {"type": "object"}
MAX_GRAMMAR_LENGTH = 1 << 20
MAX_REASON_LENGTH = 300
# As json.dumps spaces it. Given a free hand, a small model can write white space until its tokens run out.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """`lenient` skips the keywords that llguidance cannot enforce, instead of refusing them."""
    options = SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps({**_with_implied_types(schema), "x-guidance": options})


def _with_implied_types(schema: Any) -> Any:
    """Strictly, `properties` with no `type` allows any value that is not an object. Nobody means that."""
    if not isinstance(schema, Mapping):
        return [_with_implied_types(each) for each in schema] if isinstance(schema, list) else schema
    typed = {"type": "object", **schema} if "properties" in schema and "$ref" not in schema else dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
            typed[key] = {name: _with_implied_types(each) for name, each in value.items()}
        elif key in ("items", "anyOf", "oneOf"):
            typed[key] = _with_implied_types(value)
    return typed


@dataclass(frozen=True)
class Grammar:
    """Compiled, and never advanced: each sequence follows a copy."""

    matcher: LLMatcher
    end_ids: frozenset[int]
    field: str
    markers: tuple[str, ...]  # texts that must reach the reply even if they are special tokens


class Grammars:
    """Compiles grammars for one tokenizer, which llguidance indexes on first use."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._size, self._end_ids = tokenizer, size, end_ids
        self._indexed: LLTokenizer | None = None
        self._indexing = threading.Lock()

    @property
    def index(self) -> LLTokenizer:
        with self._indexing:
            if not self._end_ids:
                raise RequestError("This model has no EOS token, so it cannot end a grammar")
            if self._indexed is None:
                size = max(self._size, self._tokenizer.get_vocab_size())
                try:
                    self._indexed = LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=min(self._end_ids))
                except ValueError as error:
                    raise RequestError(f"This model's tokenizer cannot follow a grammar: {error}") from None
            return self._indexed

    def literal(self, text: str) -> str:
        """A Lark term. llguidance never matches an added token such as <tool_call> by its text."""
        token = self._tokenizer.token_to_id(text)
        return f"<[{token}]>" if token is not None and self.index.is_special_token(token) else json.dumps(text)

    def text_tokens(self, but: str) -> list[int]:
        """Added tokens that are ordinary text to the model, such as <think>, though llguidance sets them apart."""
        added = self._tokenizer.get_added_tokens_decoder().items()
        ordinary = (number for number, token in added if not token.special and token.content != but)
        return [number for number in ordinary if self.index.is_special_token(number) and number not in self._end_ids]

    def compile(self, source: str, field: str, markers: tuple[str, ...] = ()) -> Grammar:
        if len(source) > MAX_GRAMMAR_LENGTH:
            raise RequestError(
                f"{field}: the grammar has {len(source)} characters, and the limit is {MAX_GRAMMAR_LENGTH}"
            )
        matcher = LLMatcher(self.index, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise _failure(field, matcher)
        return Grammar(matcher, self._end_ids, field, markers)


class Guide:
    """One sequence's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()

    def allowed_after(self, new_tokens: list[int]) -> NDArray[np.uint8]:
        """One bit per token, lowest first."""
        self._matcher.consume_tokens(new_tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        if self._matcher.is_error():
            raise _failure(self._grammar.field, self._matcher)
        complete = self._matcher.is_accepting()
        for token in self._grammar.end_ids:  # llguidance knows of only one
            bit = 1 << token % 8
            mask[token // 8] = int(mask[token // 8]) & ~bit | bit * complete
        return mask


def _failure(field: str, matcher: LLMatcher) -> RequestError:
    return RequestError(f"{field}: cannot be enforced: {matcher.get_error().splitlines()[0][:MAX_REASON_LENGTH]}")
