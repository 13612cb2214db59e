"""A request's place in the engine."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from utilities.engine.kv_cache import pages_for
from utilities.engine.speculative import PromptLookup
from utilities.kernels.batch import PAGE_TOKENS

if TYPE_CHECKING:
    from utilities.lora.registry import LoadedAdapter


@dataclass(eq=False)
class Sequence:
    """Prefill, decode and recovery from preemption are one thing: some tokens are not yet computed."""

    tokens: list[int]  # the prompt, then what was generated
    task: Any = None  # whose it is
    source: tuple[int, ...] = ()  # what an encoder reads
    adapter: LoadedAdapter | None = None
    unscored: int = 0  # how many of the last tokens still want their own log-probability
    lookup: PromptLookup | None = None  # if its next tokens may be guessed
    parent: Sequence | None = None  # a resting sequence that this one extends by a token
    children: int = 0  # how many that extend this one have yet to start
    computed: int = 0  # how many tokens have their keys and values in `pages`
    cached: int = 0  # how many of those it found there
    pages: list[int] = field(default_factory=list)
    published: int = 0  # how many of its pages the pool knows by their keys
    _keys: list[bytes] = field(default_factory=list)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_pages(self) -> int:
        return max(pages_for(len(self.tokens)) - len(self.pages), 0)

    @property
    def first_sampled(self) -> int:
        """The first position whose logits are still wanted."""
        return len(self.tokens) - 1 - self.unscored

    def page_key(self, page: int) -> bytes:
        """A digest of all that a full page depends on: the adapter's weights, and every token up to its end."""
        while len(self._keys) <= page:
            start, root = len(self._keys) * PAGE_TOKENS, self.adapter.digest if self.adapter else b""
            tokens = array("i", self.tokens[start : start + PAGE_TOKENS]).tobytes()
            self._keys.append(sha256((self._keys[-1] if self._keys else root) + tokens).digest())
        return self._keys[page]


class ScheduledSequence(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    sampled: int  # how many of the last rows need logits
    draft_tokens: tuple[int, ...] = ()  # further rows, for tokens that may follow `end`
