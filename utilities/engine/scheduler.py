"""Decide what each step computes: requests take turns, within a prefill budget and the free pages."""

from __future__ import annotations

import time
from operator import attrgetter

from utilities.engine.cache.manager import KVCacheManager
from utilities.engine.images import ImageCache, ImageRows
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.engine.speculative import DraftTokens
from utilities.engine.waiting import Turns
from utilities.kernels.batch import MAX_SCORED_ROWS, PAGE_TOKENS


class Scheduler:
    """A continuous-batching scheduler with chunked prefill, prefix caching and preemption by recomputation.

    `Turns` chooses the batch, and the `KVCacheManager` its pages. Every sequence fits in the pool by itself. The oldest
    one can therefore always advance, so all of them finish.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        max_sequences: int,
        max_prefill_tokens: int,
        max_draft_tokens: int = 0,
        images: ImageCache | None = None,
    ) -> None:
        self.kv_cache = kv_cache
        self.pool = kv_cache.pool
        self.draft_tokens = DraftTokens(kv_cache, min(max_draft_tokens, max_prefill_tokens))
        self._turns = Turns(max_sequences, self._find_pages)
        self.waiting = self._turns.waiting
        self.running = self._turns.running
        self.preemptions = 0
        self._released: list[Sequence] = []
        self._max_prefill_tokens = max_prefill_tokens
        self._images = images

    def add(self, sequence: Sequence) -> None:
        if sequence.images and self._images:
            shared = sequence.parent.image_rows if sequence.parent else None
            sequence.image_rows = shared or ImageRows(self._images, sequence.images, sequence.caller, sequence.forks)
            sequence.spans = sequence.image_rows.spans
        self.kv_cache.add(sequence)
        self._turns.add(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch, but keep its pages for its children to inherit."""
        self._turns.remove(sequence)
        self.kv_cache.paused.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence and free its pages. Removing it again does no harm."""
        self._turns.remove(sequence)
        self._take_pages(sequence)

    def take_released(self) -> list[Sequence]:
        """Return the sequences that were removed or preempted since the last call, for the runner to release."""
        released, self._released = self._released, []
        return released

    def can_schedule_ahead(self) -> bool:
        """Whether the next step can be chosen while the running sequences' last one is still being computed.

        It cannot if one of them would leave the batch or start again, nor if it could have draft tokens.
        """
        if self.draft_tokens.may_join(self.running) or self.kv_cache.would_restart(self.running):
            return False
        self.kv_cache.free_unneeded(self.running)  # it can raise a sequence's need, if others share what it frees
        return not self._turns.may_end() and self.kv_cache.count_spare_pages(self.running) >= 0

    def schedule(self) -> list[ScheduledSequence]:
        """Choose the tokens of the next step, allocate their pages, and count them as computed.

        Every decoding sequence gets its token outside the prefill budget, so a long prompt delays a stream by one chunk
        at most.
        """
        self._released += self.kv_cache.free_unneeded(self.running)
        while not self._make_room_for(self.running, self._turns.suspended):
            self._preempt(self._turns.requeue_newest())
        self._turns.fill_batch()

        step, prefilling = self._schedule_decodes()
        if prefilling:
            step += self._schedule_prefills(prefilling)
        else:
            self.draft_tokens.add_to(step)
        self.kv_cache.save_snapshots(step, self.running)
        for scheduled in step:
            group = scheduled.sequence.group
            if group and group.start_time is None:
                group.start_time = time.monotonic()
        return step

    def _take_pages(self, sequence: Sequence) -> None:
        if sequence in self._turns.suspended:
            self._turns.suspended.remove(sequence)
        self.kv_cache.free(sequence)
        self._released.append(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        """Free a waiting sequence's pages, so that it is computed again when its turn comes."""
        self._take_pages(sequence)
        self.preemptions += 1

    def _make_room_for(self, sequences: list[Sequence], evictable: list[Sequence]) -> bool:
        """Free pages until there are enough for these sequences' tokens, and return whether there are.

        Paused beams give theirs up first, and then the last of `evictable`. Nothing is allocated here. Pages are taken
        only when written, since a prompt may yet find its own in the prefix cache.
        """
        evictable = list(evictable)
        while self.kv_cache.count_spare_pages(sequences) < 0:
            if self.kv_cache.paused:
                self._take_pages(self.kv_cache.paused[-1])
            elif evictable:
                self._preempt(evictable.pop())
            else:
                return False
        return True

    def _find_pages(self, sequence: Sequence, evictable: list[Sequence]) -> bool:
        """Make room for a waiting sequence beside the running ones, and return whether there is enough.

        There must be room for its whole prompt, or in a group with a window for that and a chunk, so that it is not
        started only to be preempted halfway.
        """
        is_suspended = sequence in self._turns.suspended
        if not is_suspended:
            self.kv_cache.start(sequence, self.running)
        has_room = self._make_room_for([*self.running, sequence], evictable)
        if not has_room and not is_suspended:
            self.kv_cache.free(sequence)
        return has_room

    def _schedule_decodes(self) -> tuple[list[ScheduledSequence], list[Sequence]]:
        """Schedule each running sequence that has one token to compute. Also return those that have more."""
        decodes, prefilling = [], []
        for sequence in self.running:
            start = sequence.computed
            uncomputed = len(sequence.tokens) + (sequence.pending_row is not None) - start  # without a property's call
            if uncomputed > 1:
                prefilling.append(sequence)
            elif uncomputed:
                # Most tokens neither start a page nor fill one.
                if 0 < start % PAGE_TOKENS < PAGE_TOKENS - 1 and not sequence.cache.states:
                    sequence.computed = start + 1
                else:
                    self.kv_cache.advance(sequence, start + 1)
                decodes.append(ScheduledSequence(sequence, start, start + 1, 1))
        return decodes, prefilling

    def _schedule_prefills(self, sequences: list[Sequence]) -> list[ScheduledSequence]:
        """Share the prefill budget among these sequences, oldest first.

        If the oldest needs several steps, prompts of at most half its length go first, so that a short request does not
        wait for a long one. Beams go first too. Together they get at most half of the budget, so the oldest advances.
        """
        budget = self._max_prefill_tokens
        oldest, *others = sequences
        max_short_prompt = oldest.uncomputed // 2 if oldest.uncomputed > budget else 0

        def may_overtake(sequence: Sequence) -> bool:
            if any(span.stop > sequence.computed for span in sequence.spans):  # it could take all of the budget
                return False
            is_short = sequence.uncomputed <= max_short_prompt and not sequence.prompt_logprobs_left
            return is_short or sequence.parent is not None

        overtaking = sorted(filter(may_overtake, others), key=attrgetter("uncomputed"))
        chunks = self._schedule_chunks(overtaking, budget // 2)
        budget -= sum(chunk.end - chunk.start for chunk in chunks)
        served = {chunk.sequence for chunk in chunks}
        return chunks + self._schedule_chunks([sequence for sequence in sequences if sequence not in served], budget)

    def _schedule_chunks(self, sequences: list[Sequence], budget: int) -> list[ScheduledSequence]:
        """Give each sequence in turn as many tokens as it needs, until the budget runs out."""
        chunks = []
        for sequence in sequences:
            if budget <= 0:
                break
            self.kv_cache.reuse_cached_pages(sequence, self.running)
            chunk = self._schedule_tokens(sequence, budget)
            if chunk is None:
                continue
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
            if sequence.prompt_logprobs_left:
                break  # a step has room for the logits of only one prompt that is being scored
        return chunks

    def _schedule_tokens(self, sequence: Sequence, max_tokens: int) -> ScheduledSequence | None:
        """Schedule up to `max_tokens` of a sequence's uncomputed tokens, and allocate their pages.

        The tokens of a span see each other, so a chunk that would end inside one runs on to its end, or if
        there is no room for that, stops before it. It also stops before an image that is not encoded yet, which may
        leave it nothing to compute.
        """
        start = sequence.computed
        first_logits_position = sequence.first_logits_position
        limit = min(len(sequence.tokens), first_logits_position + MAX_SCORED_ROWS, self.kv_cache.max_end(sequence))
        end = min(start + max_tokens, limit)
        for span in sequence.spans:
            if span.start < end < span.stop:
                end = span.start if start < span.start and limit < span.stop else span.stop
        if sequence.image_rows and (end := sequence.image_rows.ready_until(start, end)) == start:
            return None
        self.kv_cache.advance(sequence, end)
        return ScheduledSequence(sequence, start, end, logit_rows=max(end - first_logits_position, 0))
