"""A request's place in the engine."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(eq=False)
class Sequence:
    """Prefill, decode and recovery from preemption are one thing: some tokens are not yet computed."""

    tokens: list[int]  # the prompt, then what was generated
    task: Any = None  # whose it is
    source: tuple[int, ...] = ()  # what an encoder reads
    adapter: Any = None
    unscored: int = 0  # how many of the last tokens still want their own log-probability
    origin: Sequence | None = None  # a resting sequence that this one extends by a token
    heirs: int = 0  # how many that extend this one have yet to start
    computed: int = 0  # how many tokens have their keys and values in `pages`
    pages: list[int] = field(default_factory=list)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed


class Work(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    sampled: int  # how many of the last of them need logits
