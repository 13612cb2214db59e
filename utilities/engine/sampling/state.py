"""One request's side of sampling: its random stream, penalties and grammar, as a `SamplingRow` for each token.

The penalties follow transformers, and are applied in transformers' order.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from utilities.engine.sampling.types import GREEDY, LogitEdits, SamplingRow
from utilities.text.grammar import Guide
from utilities.types import Request

FORCING_OFFSET = 1e30  # added to a logit, it makes that token the greedy choice


def forcing_row(token: int, logprobs: int | None) -> SamplingRow:
    """Return a row that can only sample this token. It is also the way to learn a given token's log-probability."""
    edits = LogitEdits(
        tokens=np.array([token], np.int32),
        bias=np.zeros(1, np.float32),
        penalty=np.ones(1, np.float32),
        offset=np.full(1, FORCING_OFFSET, np.float32),
    )
    return replace(GREEDY, edits=edits, logprobs=logprobs)


@lru_cache(maxsize=32)  # a request's sequences, and each step of its beams, ask for the same
def _endings_by_prefix(sequences: tuple[tuple[int, ...], ...]) -> dict[int, dict[tuple[int, ...], set[int]]]:
    """Index sequences' last tokens by how many tokens come before them, and then by those tokens."""
    index: dict[int, dict[tuple[int, ...], set[int]]] = {}
    for *prefix, last in sequences:
        index.setdefault(len(prefix), {}).setdefault(tuple(prefix), set()).add(last)
    return index


class SamplingState:
    """Tracks what one sequence's sampling depends on, as the sequence grows."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._sampling = request.sampling
        self._random = np.random.default_rng(request.sampling.seed) if request.sampling.temperature else None
        self._draws: list[float] = []  # one for each generated token, so that a draft token can share its own
        self._guide = Guide(request.grammar) if request.grammar else None
        self._tracked_length = 0  # how many tokens have been fed to the grammar and to the statistics below
        self._seen_tokens: set[int] = set()  # for the repetition penalty, which counts the prompt
        self._generated_counts: Counter[int] = Counter()  # for the presence and frequency penalties, which do not
        self._ngram_endings: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)  # by the first n - 1 tokens
        self._banned_endings = _endings_by_prefix(request.sampling.banned_sequences)

    @property
    def allows_speculation(self) -> bool:
        """Whether rows can be built for draft tokens. A grammar and the n-grams cannot take a token back."""
        return not (self._guide or self._sampling.no_repeat_ngram_size)

    @property
    def is_plain_greedy(self) -> bool:
        """Whether it takes the best token, with no penalty or ban. Other replies seldom repeat earlier text exactly."""
        sampling = self._sampling
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        return self.allows_speculation and not (sampling.temperature or has_penalty or sampling.banned_sequences)

    def next_row(self, tokens: list[int], drafted: Sequence[int] = ()) -> SamplingRow:
        """Return the row for the token that follows `tokens`, prompt included, and then these draft tokens."""
        newly_generated = tokens[max(self._tracked_length, len(self._request.prompt)) :]
        allowed = self._guide.allowed_after(newly_generated) if self._guide else None
        self._track(tokens, newly_generated)
        edits = self._logit_edits(tokens, drafted)
        draw = self._draw(len(tokens) + len(drafted) - len(self._request.prompt))
        return SamplingRow(self._sampling, edits, draw, self._request.logprobs, allowed)

    def _draw(self, generated_count: int) -> float:
        """Return the random number for the token that follows this many generated ones."""
        if self._random is None:
            return 0.0
        while len(self._draws) <= generated_count:
            self._draws.append(self._random.random())
        return self._draws[generated_count]

    def _track(self, tokens: list[int], newly_generated: list[int]) -> None:
        """Add the tokens that are new since the last call to whichever statistics this request's penalties need."""
        sampling = self._sampling
        if sampling.repetition_penalty != 1:
            self._seen_tokens.update(tokens[self._tracked_length :])
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._generated_counts.update(newly_generated)
        if sampling.no_repeat_ngram_size:
            prefix_length = sampling.no_repeat_ngram_size - 1
            for position in range(max(self._tracked_length, prefix_length), len(tokens)):
                prefix = tuple(tokens[position - prefix_length : position])
                self._ngram_endings[prefix].add(tokens[position])
        self._tracked_length = len(tokens)

    def _banned_tokens(self, tokens: list[int], drafted: Sequence[int]) -> set[int]:
        """Return the tokens that would repeat an n-gram, complete a banned sequence, or end the sequence too soon."""
        banned: set[int] = set()
        if self._sampling.no_repeat_ngram_size:
            prefix_length = self._sampling.no_repeat_ngram_size - 1
            banned.update(self._ngram_endings.get(tuple(tokens[len(tokens) - prefix_length :]), ()))
        generated_count = len(tokens) + len(drafted) - len(self._request.prompt)
        for prefix_length, endings in self._banned_endings.items():
            if prefix_length <= generated_count:
                recent = [*tokens[max(len(tokens) - prefix_length, 0) :], *drafted]
                banned.update(endings.get(tuple(recent[len(recent) - prefix_length :]), ()))
        if generated_count < self._request.stopping.min_new_tokens:
            banned.update(self._request.stopping.end_tokens)
        return banned

    def _logit_edits(self, tokens: list[int], drafted: Sequence[int]) -> LogitEdits | None:
        """Merge the logit bias, the penalties and the bans into one edit for each token that any of them touches."""
        sampling = self._sampling
        seen_tokens, generated_counts = self._seen_tokens, self._generated_counts
        if drafted and sampling.repetition_penalty != 1:
            seen_tokens = seen_tokens.union(drafted)
        if drafted and (sampling.presence_penalty or sampling.frequency_penalty):
            generated_counts = generated_counts + Counter(drafted)
        groups = (sampling.logit_bias, seen_tokens, generated_counts, self._banned_tokens(tokens, drafted))
        if not any(groups):
            return None
        group_ids = [np.fromiter(group, np.int32) for group in groups]
        edited_ids = np.unique(np.concatenate(group_ids))
        # Where each group's tokens are among `edited_ids`.
        biased, seen, generated, banned = (edited_ids.searchsorted(ids) for ids in group_ids)

        bias = np.zeros(len(edited_ids), np.float32)
        bias[biased] = list(sampling.logit_bias.values())
        penalty = np.ones(len(edited_ids), np.float32)
        penalty[seen] = sampling.repetition_penalty
        offset = np.zeros(len(edited_ids), np.float32)
        counts = np.fromiter(generated_counts.values(), np.float32)
        offset[generated] = -sampling.presence_penalty - sampling.frequency_penalty * counts
        offset[banned] = -np.inf
        return LogitEdits(edited_ids, bias, penalty, offset)
