"""Speculative decoding, and its guesses by prompt lookup, or n-gram speculation. draft_model.py has those by a model.

A `Proposer` guesses draft tokens. `DraftTokens` adds them to a step, and `GenerationTask.record` verifies them.
"""

from __future__ import annotations

import math
import sys
from itertools import cycle, islice

from utilities.engine.cache.manager import KVCacheManager
from utilities.engine.sequence import ScheduledSequence, Sequence

# The length of a matching n-gram, and how many draft tokens it earns, longest first. Draft tokens make a step slower,
# and a short match is often chance.
DRAFT_LENGTH_BY_NGRAM = {8: 32, 4: 3}


class DraftTokens:
    """Shares the spare rows of a small decode step among the sequences' proposers.

    A step of a few rows is bound by memory bandwidth, so a few more rows are nearly free.
    """

    def __init__(self, kv_cache: KVCacheManager, max_per_step: int) -> None:
        self.proposed = 0
        self.accepted = 0
        self._kv_cache = kv_cache
        self._max_per_step = max_per_step

    def may_join(self, running: list[Sequence]) -> bool:
        """Whether a step of these sequences could get any."""
        return len(running) <= self._max_per_step and any(sequence.proposer for sequence in running)

    def add_to(self, decodes: list[ScheduledSequence]) -> None:
        """Add draft tokens to a step, in place, and allocate their pages."""
        spare_rows = self._max_per_step + 1 - len(decodes)
        for index, scheduled in enumerate(decodes):
            if spare_rows <= 0:
                break
            sequence, proposer = scheduled.sequence, scheduled.sequence.proposer
            if proposer is None or sequence.pending_row is not None:
                continue
            # An early guess is likelier to be right than a late one, so several short guesses beat one long one.
            share = math.ceil(spare_rows / (len(decodes) - index)) if proposer.proposes_every_step else spare_rows
            max_tokens = min(share, self._kv_cache.max_end(sequence) - scheduled.end)
            tokens = proposer.propose(sequence.tokens, max_tokens, len(decodes))
            if tokens and self._kv_cache.grow_for_drafts(scheduled, len(tokens)):
                decodes[index] = scheduled._replace(logit_rows=1 + len(tokens), draft_tokens=tokens)
                spare_rows -= len(tokens)
                self.proposed += len(tokens)

    def accept(self, sequence: Sequence, count: int) -> None:
        """Count the first `count` draft tokens of the last step as computed, since the model agreed with them."""
        sequence.computed += count
        self.accepted += count

    def retry_without(self, scheduled: ScheduledSequence) -> None:
        """Have a sequence's last step computed again, and propose nothing more for it."""
        sequence = scheduled.sequence
        sequence.computed = scheduled.start
        if sequence.proposer:
            sequence.proposer.release()
            sequence.proposer = None


class PromptLookup:
    """Proposes the tokens that followed the last time that one sequence ended in the same n-gram."""

    proposes_every_step = False

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length  # of the sequence, prompt included
        self._text = ""  # one character per token, so that `str.rfind` does the searching

    def propose(self, tokens: list[int], max_tokens: int, batch_size: int) -> tuple[int, ...]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        max_tokens = min(max_tokens, self._max_length - 1 - len(tokens))  # the final token is never an input
        for ngram_size, draft_length in DRAFT_LENGTH_BY_NGRAM.items():
            match_start = self._text.rfind(self._text[-ngram_size:], 0, -1)
            if match_start >= 0:
                match_end = match_start + ngram_size
                continuation = tokens[match_end : match_end + draft_length]
                # A continuation that runs into the end of the sequence means that the text is looping.
                return tuple(islice(cycle(continuation), min(draft_length, max_tokens)))
        return ()

    def release(self) -> None:
        """Do nothing: the text goes with this object."""
