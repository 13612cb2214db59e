"""Constrained decoding: compile grammars in llguidance's Lark, and find which tokens they allow next."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from utilities.errors import RequestError, SchemaError
from utilities.text.grammar.lark import Rules, check_grammar_length
from utilities.text.grammar.trial import TOO_COSTLY, GrammarTrials
from utilities.text.grammar.worker import describe_error, new_matcher

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@contextmanager
def enforcing(field: str) -> Iterator[None]:
    """Refuse the request, in the name of its `field`, if the block cannot make a grammar of a schema."""
    try:
        yield
    except SchemaError as error:
        raise RequestError(f"{field}: cannot be enforced: {error}") from None
    except RecursionError:
        raise RequestError(f"{field}: cannot be enforced: it is nested too deeply, or is its own $ref") from None


class Constraint(NamedTuple):
    """What a client demands of a whole answer."""

    rule: str  # the right side of a Lark rule
    field: str  # the request's key that it came from


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar. Its matcher is never advanced: each sequence's `Guide` has a copy."""

    matcher: LLMatcher
    end_ids: frozenset[int]
    field: str  # the request's field that it came from, for error messages
    markers: tuple[str, ...]  # texts that must reach the reply even if they are special tokens
    length: int  # of its source, in characters


class CostlyGrammarError(RequestError):
    """A grammar takes too much time or memory to compile."""


class GrammarCompiler:
    """Compiles grammars for one tokenizer, which llguidance indexes on first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._index: LLTokenizer | None = None
        self._index_lock = threading.Lock()
        self._split_markers: dict[str, list[int | str]] = {}

    @property
    def index(self) -> LLTokenizer:
        """llguidance's view of the tokenizer. Building it holds the GIL, so a server asks for it before it starts."""
        with self._index_lock:
            if not self._end_ids:
                raise RequestError("This model has no EOS token, so it cannot end a grammar")
            if self._index is None:
                size = max(self._vocab_size, self._tokenizer.get_vocab_size())
                try:
                    self._index = LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=min(self._end_ids))
                except ValueError as error:
                    raise RequestError(f"This model's tokenizer cannot follow a grammar: {error}") from None
            return self._index

    @cached_property
    def text_tokens(self) -> frozenset[int]:
        """The added tokens, such as <think>, that are text to the model but special to llguidance."""
        added = self._tokenizer.get_added_tokens_decoder()
        candidates = {token_id for token_id, token in added.items() if not token.special} - self._end_ids
        return frozenset(filter(self.index.is_special_token, candidates))

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        """The text of each token that can be matched only by its id."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {token_id: added[token_id].content for token_id in filter(self.index.is_special_token, added)}

    @cached_property
    def _trials(self) -> GrammarTrials:
        return GrammarTrials(self.index.vocab_size, self._special_tokens)

    def literal(self, text: str) -> str:
        """Return the Lark terms for a marker. An added token such as <tool_call> can be matched only by its id."""
        return _terms(self._split(text))

    def text_until(self, rules: Rules, text: str, marker: str) -> str:
        """Return the terms for a terminal's text up to a marker, which may be spelled out or have its own tokens."""
        spelled = rules.lazy(f"{text} {json.dumps(marker)}")
        first, *rest = parts = self._split(marker)
        if parts == [marker]:
            return spelled
        if isinstance(first, str):  # the text would swallow it, if it were a lexeme of its own
            text, parts = f"{text} {json.dumps(first)}", rest
        return f"({spelled} | {rules.terminal(text)} {_terms(parts)})"

    def tokens_in(self, texts: Iterable[str]) -> set[int]:
        """Return the tokens in these texts that can be matched only by their ids."""
        return {part for text in texts for part in self._split(text) if isinstance(part, int)}

    def _split(self, marker: str) -> list[int | str]:
        """Split a marker into special tokens and the text between them. A token may be a part of a tag."""
        if marker not in self._split_markers:
            ids = {text: token_id for token_id, text in self._special_tokens.items() if text in marker}
            pattern = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
            parts = re.split(f"({pattern})", marker) if ids else [marker]
            self._split_markers[marker] = [ids.get(part, part) for part in parts if part]
        return self._split_markers[marker]

    def compile(self, source: str, field: str, markers: tuple[str, ...] = ()) -> Grammar:
        """Compile a Lark grammar, or refuse it with an error that names the request's `field`."""
        with enforcing(field):
            check_grammar_length(len(source))
        problem = self._trials.find_problem(source)
        if problem:
            error_class = CostlyGrammarError if problem == TOO_COSTLY else RequestError
            raise error_class(f"{field}: cannot be enforced: {problem}")
        matcher = new_matcher(self.index, source)
        if matcher.is_error():
            raise _matcher_error(field, matcher)
        return Grammar(matcher, self._end_ids, field, markers, len(source))


class Guide:
    """Tracks how far one sequence has come in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()

    def allowed_after(self, new_tokens: list[int]) -> NDArray[np.uint8]:
        """Consume the new tokens, and return a mask of those that may follow: one bit per token, lowest first."""
        self._matcher.consume_tokens(new_tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        if self._matcher.is_error():
            raise _matcher_error(self._grammar.field, self._matcher)
        # llguidance knows of only one EOS token, and a model may have several.
        may_end = self._matcher.is_accepting()
        for token_id in self._grammar.end_ids:
            byte, bit = divmod(token_id, 8)
            if may_end:
                mask[byte] |= 1 << bit
            else:
                mask[byte] &= 0xFF ^ (1 << bit)
        return mask


def _terms(parts: Iterable[int | str]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else json.dumps(part) for part in parts)


def _matcher_error(field: str, matcher: LLMatcher) -> RequestError:
    return RequestError(f"{field}: cannot be enforced: {describe_error(matcher)}")
