"""A request's place in the engine."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    """Prefill, decode and recovery from preemption are one thing: some tokens are not yet computed."""

    tokens: list[int]  # the prompt, then what was generated
    computed: int = 0  # how many of them have their keys and values in `pages`
    pages: list[int] = field(default_factory=list)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed


@dataclass(frozen=True)
class Work:
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_sampled(self) -> bool:
        return self.end == len(self.sequence.tokens)
