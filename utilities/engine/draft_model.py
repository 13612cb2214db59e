"""Speculative decoding with a draft model: a small model guesses the next few tokens, and the real one checks them.

The draft model samples each position with the same settings and the same random draw as the real model will. So it can
guess a sampled reply as well as a greedy one, and the reply is still only what the real model samples.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace

from torch.nn import functional

from utilities.engine.capacity import Capacity
from utilities.engine.sampling.sampler import Sampler
from utilities.engine.sampling.state import SamplingState
from utilities.engine.sampling.types import SampledToken, SamplingRow
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.engine.speculative import PromptLookup
from utilities.errors import one_line
from utilities.kernels.batch import Batch, BatchEntry, GivenRows
from utilities.kernels.interface import Step
from utilities.kernels.sampling import SampleKernel

logger = logging.getLogger(__name__)

# The product of the guesses' probabilities, below which one more is unlikely to be worth its time.
MIN_CONFIDENCE = 0.15
# A miss is a step with no guess right, and right guesses make up for earlier ones. After more than so many, a sequence
# sits out 2, 4, 8 ... steps.
FORGIVEN_MISSES = 3
MAX_MISSES = FORGIVEN_MISSES + 6
# Reading a long prompt pays only if the reply is long too. So the draft model waits until the reply has one token for
# this many unread ones, and has room for as many more.
UNREAD_TOKENS_PER_REPLY_TOKEN = 64


@dataclass(eq=False, kw_only=True)
class DraftSequence(Sequence):
    """A sequence's tokens, in the draft model's pages."""

    real: Sequence


class DraftModel:
    """The small model, with a KV cache and a prefix cache of its own."""

    skipped_tokens = 0  # at the start of a sequence
    keeps_guesses = True  # whether a guess that comes true has left the right keys and values
    cost = 0.0  # of a guess, as a share of the real model's step, if it is more than MIN_CONFIDENCE allows for

    def __init__(self, forward: Step, sample: SampleKernel, capacity: Capacity, vocab_size: int) -> None:
        self.capacity = capacity
        # A proposer takes the pages for a whole sequence at once, so it frees none behind a window.
        self.kv_cache = replace(capacity, windows=(None,) * len(capacity.windows)).new_kv_cache()
        self.has_failed = False
        self._forward = forward
        self._sample = sample
        self._vocab_size = vocab_size

    def follow(self, real: Sequence) -> DraftSequence:
        """Return a sequence for the real one's tokens. It has none yet."""
        prompt_length = real.prompt_length - self.skipped_tokens
        return DraftSequence([], real.task, caller=real.caller, prompt_length=prompt_length, real=real)

    def read(self, tokens: list[int], start: int, sequence: DraftSequence) -> None:
        """Store these tokens' keys and values."""
        self._forward(self._batch(tokens, start, sequence, sampled=0))

    def guess(
        self, tokens: list[int], start: int, sequence: DraftSequence, row: SamplingRow, vocab_size: int
    ) -> SampledToken | None:
        """Do as `read` does, and sample the next token. `vocab_size` is the real model's, which may be padded more."""
        logits = self._forward(self._batch(tokens, start, sequence, sampled=1))
        logits = functional.pad(logits, (0, vocab_size - self._vocab_size), value=-math.inf)
        (result,) = Sampler(self._sample, logits, [row.with_logprobs(0)]).collect()
        return result if isinstance(result, SampledToken) else None

    def _batch(self, tokens: list[int], start: int, sequence: DraftSequence, sampled: int) -> Batch:
        known = [min(token, self._vocab_size - 1) for token in tokens]
        end = start + len(tokens)
        state, given = sequence.state_access(start, end), self._given(sequence, start, end)
        return Batch.of([BatchEntry(known, start, sequence.cache.pages, sampled, state=state, given=given)])

    def _given(self, sequence: DraftSequence, start: int, end: int) -> list[GivenRows]:
        """Return what it reads at these positions, beside the tokens."""
        return []


class DraftModelProposer:
    """Guesses for one sequence. The draft model reads it only when a guess is wanted, so a full batch costs nothing."""

    proposes_every_step = True

    def __init__(
        self, model: DraftModel, sequence: Sequence, sampling: SamplingState, max_length: int, vocab_size: int
    ) -> None:
        self._model = model
        self._sequence = model.follow(sequence)
        self._sampling = sampling
        self._lookup = PromptLookup(max_length)
        self._max_length = min(max_length, model.capacity.context)
        self._vocab_size = vocab_size
        self._draft_tokens: list[int] = []  # the last ones, which follow the tokens that `_sequence` has computed
        self._misses = 0.0
        self._pause_steps = 0.0

    def propose(self, tokens: list[int], max_tokens: int, batch_size: int) -> tuple[int, ...]:
        self._sequence.tokens += tokens[self._model.skipped_tokens + len(self._sequence.tokens) :]
        self._review_draft_tokens()
        copied = self._lookup.propose(tokens, max_tokens, batch_size)
        tokens_left = self._max_length - 1 - len(tokens)  # the final token is never an input
        if tokens_left <= 0:
            self.release()
        self._pause_steps -= 1
        if len(copied) == max_tokens or tokens_left <= 0 or self._pause_steps >= 0 or self._model.has_failed:
            return copied
        min_confidence = MIN_CONFIDENCE + batch_size * self._model.cost  # the whole batch waits for each guess
        if min_confidence >= 1 or not self._sequence.tokens:
            return copied
        try:
            return self._guess(min(max_tokens, tokens_left), tokens_left, min_confidence) or copied
        except Exception as error:  # no request needs the draft model
            logger.error("The draft model failed, so replies will be slower until a restart: %s", one_line(error))
            self._model.has_failed = True
            return copied

    def release(self) -> None:
        self._model.kv_cache.free(self._sequence)
        self._draft_tokens = []

    def _review_draft_tokens(self) -> None:
        """Keep the keys and values of the guesses that came true, and back off if none did."""
        sequence, guesses = self._sequence, self._draft_tokens
        if not guesses:
            return
        actual = sequence.tokens[sequence.computed :]
        pairs = list(zip(guesses, actual, strict=False))
        right = next((index for index, (guess, token) in enumerate(pairs) if guess != token), len(pairs))
        if self._model.keeps_guesses:  # the last guess was never an input, and the last token has to be one
            sequence.computed += min(right, len(guesses) - 1, len(actual) - 1)
        self._draft_tokens = []
        self._count_step(right)

    def _count_step(self, right_guesses: int) -> None:
        if right_guesses:
            cost = MIN_CONFIDENCE + self._model.cost  # each has saved a step, less this much
            self._misses = max(self._misses - right_guesses * (1 - cost) / cost, 0)
            return
        self._misses = min(self._misses + 1, MAX_MISSES)
        if self._misses > FORGIVEN_MISSES:
            self._pause_steps = 2 ** (self._misses - FORGIVEN_MISSES)

    def _guess(self, max_tokens: int, tokens_left: int, min_confidence: float) -> tuple[int, ...]:
        """Have the draft model catch up with the sequence, a chunk in each step, and then write on."""
        model, sequence = self._model, self._sequence
        tokens, kv_cache = sequence.tokens, model.kv_cache
        kv_cache.free_unneeded([sequence])
        kv_cache.reuse_cached_pages(sequence, running=[])
        reply_tokens = min(len(tokens) - sequence.prompt_length, tokens_left)
        is_worth_reading = sequence.uncomputed <= UNREAD_TOKENS_PER_REPLY_TOKEN * reply_tokens
        has_pages = is_worth_reading and kv_cache.grow(sequence, len(tokens) + max_tokens)
        if not has_pages or kv_cache.count_spare_pages([sequence]) < 0:
            return ()
        start = sequence.computed
        kv_cache.advance(sequence, min(len(tokens), start + model.capacity.prefill_tokens))
        chunk = ScheduledSequence(sequence, start, sequence.computed, logit_rows=0)
        can_guess = not sequence.uncomputed and kv_cache.grow_for_drafts(chunk, max_tokens - 1)
        kv_cache.save_snapshots([chunk], running=[])
        unread = tokens[start : sequence.computed]
        if not can_guess:
            model.read(unread, start, sequence)
            return ()

        log_confidence = 0.0
        while len(self._draft_tokens) < max_tokens and log_confidence > math.log(min_confidence):
            row = self._sampling.next_row(sequence.real.tokens, self._draft_tokens)
            guess = model.guess(unread, start, sequence, row, self._vocab_size)
            if guess is None:  # its logits are not finite
                self._count_step(right_guesses=0)
                break
            self._draft_tokens.append(guess.token)
            log_confidence += guess.logprob or 0.0
            start, unread = start + len(unread), [guess.token]
        return tuple(self._draft_tokens)
