"""One sequence's side of sampling: its random stream, edits and grammar, as a `SamplingRow` for each token."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Sequence

import numpy as np

from utilities.engine.sampling.edits import BadWords, NgramBans, Penalties, bias_edits, pack_bans, unpack_bans
from utilities.engine.sampling.types import GREEDY, UNEDITED, SamplingRow
from utilities.kernels.sampling import NO_EDITS, Edits, Filters
from utilities.text.grammar.compiler import Guide
from utilities.types import Request

FORCING_OFFSET = 1e30  # added to a logit, it makes that token the greedy choice
MAX_TOP_K = 1 << 24  # more than any vocabulary has, and still exact as a float
DRAWS_AT_ONCE = 64


def forcing_row(token: int, logprobs: int | None) -> SamplingRow:
    """Return a row that can only sample this token. It is also the way to learn a given token's log-probability."""
    return GREEDY._replace(edits=(bias_edits({token: FORCING_OFFSET}), NO_EDITS, NO_EDITS)).with_logprobs(logprobs)


class SamplingState:
    """Tracks what one sequence's sampling depends on, as the sequence grows.

    What takes time or memory is set up when the first row is asked for, since the sequence may wait a long while.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        sampling = request.sampling
        self.filters = Filters(
            sampling.temperature,
            min(sampling.top_k, MAX_TOP_K),
            sampling.top_p,
            sampling.min_p,
            sampling.typical_p,
            wants_logprobs=request.logprobs is not None,
        )
        self._has_penalty = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        self._has_bans = bool(
            sampling.no_repeat_ngram_size or sampling.banned_sequences or request.stopping.min_new_tokens
        )
        self._has_edits = self._has_penalty or self._has_bans or bool(sampling.logit_bias)
        is_constant = not (sampling.temperature or self._has_edits or request.grammar)
        self._constant_row = SamplingRow(self.filters, logprobs=request.logprobs) if is_constant else None

        self._tracked_length = 0  # how many tokens the parts below have seen
        self._draws = array("d")  # one for each generated token, so that a draft token can share its own
        self._random: np.random.Generator | None = None
        self._guide: Guide | None = None
        self._biases = NO_EDITS
        self._penalties: Penalties | None = None
        self._ngram_bans: NgramBans | None = None
        self._bad_words: BadWords | None = None

    @property
    def allows_speculation(self) -> bool:
        """Whether rows can be built for draft tokens. A grammar and the n-grams cannot take a token back."""
        return not (self._request.grammar or self._request.sampling.no_repeat_ngram_size)

    @property
    def is_plain_greedy(self) -> bool:
        """Whether it takes the best token, with no penalty or ban. Other replies seldom repeat earlier text exactly."""
        sampling = self._request.sampling
        return self.allows_speculation and not (sampling.temperature or self._has_penalty or sampling.banned_sequences)

    def next_row(self, tokens: list[int], draft_tokens: Sequence[int] = (), may_end: bool = False) -> SamplingRow:
        """Return the row for the token that follows `tokens`, prompt included, and then these draft tokens.

        The row is valid until this is called with more `tokens`. `may_end` allows EOS, whatever the grammar says.
        """
        if self._constant_row:
            return self._constant_row
        if not self._tracked_length:
            self._set_up()
        generated_count = len(tokens) + len(draft_tokens) - len(self._request.prompt)
        allowed = self._guide.allowed_after(tokens[self._tracked_length :]) if self._guide else None
        if may_end and allowed is not None and self._request.grammar:
            for token_id in self._request.grammar.end_ids:
                allowed[token_id // 8] |= 1 << token_id % 8
        edits = self._edits(tokens, draft_tokens, generated_count) if self._has_edits else UNEDITED
        self._tracked_length = len(tokens)
        draw = 0.0
        if self._random:
            while len(self._draws) <= generated_count:
                self._draws.extend(self._random.random(DRAWS_AT_ONCE).tolist())
            draw = self._draws[generated_count]
        return SamplingRow(self.filters, draw, self._request.logprobs, edits, allowed)

    def fork(self) -> SamplingState:
        """Return the state of a beam that goes on from this one. It has no grammar, and makes no use of the draws."""
        other = copy.copy(self)
        other._penalties = self._penalties and self._penalties.copy()
        other._ngram_bans = self._ngram_bans and self._ngram_bans.copy()
        return other

    def _set_up(self) -> None:
        request, sampling = self._request, self._request.sampling
        self._tracked_length = len(request.prompt)
        if sampling.temperature:
            self._random = np.random.default_rng(sampling.seed)
        if request.grammar:
            self._guide = Guide(request.grammar)
        if sampling.logit_bias:
            self._biases = request.group.share("biases", lambda: bias_edits(sampling.logit_bias))
        if self._has_penalty:
            self._penalties = Penalties(request)
        if sampling.no_repeat_ngram_size:
            self._ngram_bans = NgramBans.after_prompt(request)
        if sampling.banned_sequences:
            self._bad_words = request.group.share("bad words", lambda: BadWords(sampling.banned_sequences))

    def _edits(
        self, tokens: list[int], draft_tokens: Sequence[int], generated_count: int
    ) -> tuple[Edits, Edits, Edits]:
        penalties = self._penalties
        if penalties:
            for token in tokens[self._tracked_length :]:
                penalties.add(token)
            if draft_tokens:
                penalties = penalties.copy()
                for token in draft_tokens:
                    penalties.add(token)
        bans = self._bans(tokens, draft_tokens, generated_count) if self._has_bans else NO_EDITS
        return self._biases, penalties.edits if penalties else NO_EDITS, bans

    def _bans(self, tokens: list[int], draft_tokens: Sequence[int], generated_count: int) -> Edits:
        """Ban the tokens that would repeat an n-gram, complete a bad word, or end the sequence too soon."""
        request = self._request
        bans = b""
        if self._ngram_bans:
            for position in range(self._tracked_length, len(tokens)):
                self._ngram_bans.add(tokens, position)
            bans += self._ngram_bans.bans
        if self._bad_words:
            start = max(len(tokens) - self._bad_words.max_prefix_length, len(request.prompt))
            bans += self._bad_words.bans([*tokens[start:], *draft_tokens])
        if generated_count < request.stopping.min_new_tokens:
            bans += request.group.share("end tokens", lambda: pack_bans(request.stopping.end_tokens))
        return unpack_bans(bans)
