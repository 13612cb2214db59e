"""Decide what each step computes: requests take turns, within a prefill budget and the free pages."""

from __future__ import annotations

import math
import sys
from collections import Counter
from itertools import chain
from operator import attrgetter

from utilities.engine.cache.pages import PagePool
from utilities.engine.cache_manager import KVCacheManager
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.engine.waiting import STEPS_BETWEEN_ROTATIONS, TURN_STEPS, WaitingQueue, has_earned_its_pages
from utilities.kernels.batch import MAX_SCORED_ROWS, PAGE_TOKENS


class Scheduler:
    """A continuous-batching scheduler with chunked prefill, prefix caching and preemption by recomputation.

    Every sequence must fit in the pool by itself: all of it or, if every layer has a sliding window, the widest
    `window` and one more page. The oldest one can then always advance, so all of them finish.

    While requests wait, a sequence that has had its turn is suspended: it goes back to the queue, and keeps its pages
    for as long as there is room.

    With LongRoPE, a sequence of more than `long_rope_after` tokens has other keys and values at all of its positions.
    """

    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        max_prefill_tokens: int,
        max_draft_tokens: int = 0,
        window: int | None = None,
        long_rope_after: int | None = None,
    ) -> None:
        self.pool = pool
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # in the order in which they joined the batch
        self.suspended: list[Sequence] = []  # those of the waiting that hold pages
        self.paused: list[Sequence] = []  # beams that keep their pages for their children, while there is room
        self.preemptions = 0
        self.proposed_draft_tokens = 0
        self.accepted_draft_tokens = 0
        self._steps = 0
        self._released: list[Sequence] = []
        self._kv_cache = KVCacheManager(pool, window, max_prefill_tokens=max_prefill_tokens)
        self._max_sequences = max_sequences
        self._max_prefill_tokens = max_prefill_tokens
        self._max_draft_tokens = min(max_draft_tokens, max_prefill_tokens)
        self._has_window = window is not None
        self._long_rope_after = long_rope_after or sys.maxsize

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. A beam's child goes to the front, except at the end of each of its search's turns."""
        if len(sequence.tokens) > self._long_rope_after:
            sequence.switch_to_long_context()
        parent = sequence.parent
        if parent is None:
            self.waiting.add(sequence, later_rounds=sequence.number)
            return
        parent.waiting_children += 1
        if len(sequence.tokens) % TURN_STEPS:
            self.waiting.add_first(sequence)
        else:
            self.waiting.add(sequence)
        if parent.long_context != sequence.long_context:
            self.remove(parent)  # its pages are of no use to its children

    def pause(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch, but keep its pages for its children to inherit."""
        self.running.remove(sequence)
        self.paused.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence and free its pages. Removing it again does no harm."""
        for queue in (self.running, self.paused, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
                break
        self._take_pages(sequence)

    def accept_draft_tokens(self, sequence: Sequence, count: int) -> None:
        """Count the first `count` draft tokens of the last step as computed, since the model agreed with them."""
        sequence.computed += count
        self.accepted_draft_tokens += count

    def retry_without_draft_tokens(self, scheduled: ScheduledSequence) -> None:
        """Have a sequence's last step computed again, and propose nothing more for it."""
        sequence = scheduled.sequence
        sequence.computed = scheduled.start
        if sequence.proposer:
            sequence.proposer.release()
            sequence.proposer = None

    def take_released(self) -> list[Sequence]:
        """Return the sequences that were removed or preempted since the last call, for the runner to release."""
        released, self._released = self._released, []
        return released

    def can_schedule_ahead(self) -> bool:
        """Whether the next step can be chosen while the running sequences' last one is still being computed.

        It cannot if one of them would leave the batch or start again, nor if it could have draft tokens.
        """
        running = self.running
        if len(running) <= self._max_draft_tokens and any(sequence.proposer for sequence in running):
            return False
        if self._long_rope_after < sys.maxsize and any(map(self._needs_long_context, running)):
            return False
        if self._has_window:  # as `schedule` will. It can raise a sequence's need, if others share what it frees.
            for sequence in running:
                self._kv_cache.free_behind_window(sequence)
        return not self._may_end_turns() and self._kv_cache.count_spare_pages(running) >= 0

    def schedule(self) -> list[ScheduledSequence]:
        """Choose the tokens of the next step, allocate their pages, and count them as computed.

        Every decoding sequence gets its token outside the prefill budget, so a long prompt delays a stream by one chunk
        at most.
        """
        if self._has_window or self._long_rope_after < sys.maxsize:
            for sequence in self.running:
                if self._needs_long_context(sequence):
                    self._take_pages(sequence)  # it is computed again, in its place in the batch
                    sequence.switch_to_long_context()
                elif self._has_window:
                    self._kv_cache.free_behind_window(sequence)
        while not self._make_room_for(self.running, self.suspended):
            self._preempt_newest()
        self._admit_waiting()
        if self._may_end_turns():
            self._end_turns()
        self._steps += 1

        decodes, prefilling = self._schedule_decodes()
        if prefilling:
            return decodes + self._schedule_prefills(prefilling)
        self._add_draft_tokens(decodes)
        return decodes

    def _needs_long_context(self, sequence: Sequence) -> bool:
        """Whether a sequence has outgrown LongRoPE's short frequencies."""
        return sequence.length > self._long_rope_after and not sequence.long_context

    def _take_pages(self, sequence: Sequence) -> None:
        if sequence in self.suspended:
            self.suspended.remove(sequence)
        self._kv_cache.free(sequence)
        self._released.append(sequence)

    def _make_room_for(self, sequences: list[Sequence], evictable: list[Sequence]) -> bool:
        """Free pages until there are enough for these sequences' tokens, and return whether there are.

        Paused beams give theirs up first, and then the last of `evictable`. Nothing is allocated here. Pages are taken
        only when written, since a prompt may yet find its own in the prefix cache.
        """
        evictable = list(evictable)
        while self._kv_cache.count_spare_pages(sequences) < 0:
            if self.paused:
                self.remove(self.paused[-1])
            elif evictable:
                self._take_pages(evictable.pop())
                self.preemptions += 1
            else:
                return False
        return True

    def _preempt_newest(self) -> None:
        """Free the newest sequence's pages, and put it at the front of the queue to be computed again."""
        sequence = self.running.pop()
        self._take_pages(sequence)
        self.waiting.add_first(sequence)
        self.preemptions += 1

    def _admit_waiting(self) -> None:
        """Fill the batch from the front of the queue.

        If the first sequence lacks pages, others go ahead of it: short ones that fit, and those that have their own.
        """
        while self.waiting and self._admit(self._prefer_suspended(self.waiting[0])):
            pass
        if len(self.running) == self._max_sequences:
            return
        while (short := self.waiting.find_overtaker()) and self._admit(short):
            self.waiting[0].times_overtaken += 1
        while self.suspended and self._admit(self.suspended[0]):
            pass

    def _prefer_suspended(self, sequence: Sequence) -> Sequence:
        """Return a waiting sequence, or a suspended one of the same request, which then takes its place in the queue.

        Otherwise each turn would start one more, until all of a request's sequences were half done and held memory.
        """
        sibling = next((other for other in self.suspended if other.group is sequence.group), None)
        if sibling is None or sequence.parent or sequence in self.suspended:
            return sequence
        self.waiting.swap(sequence, sibling)
        return sibling

    def _admit(self, sequence: Sequence) -> bool:
        """Start a waiting sequence if there is room, and return whether there was.

        There must be room for its whole prompt, or for a window and a chunk of it, so that it is not started only to be
        preempted halfway.
        """
        if len(self.running) == self._max_sequences:
            return False
        is_suspended = sequence in self.suspended
        if not is_suspended:
            sequence.prefilled_length = len(sequence.tokens)
            if sequence.parent and sequence.parent.pages:
                self._inherit_pages(sequence, sequence.parent)
            self._kv_cache.reuse_cached_pages(sequence, self.running)
        others = [other for other in self.suspended if other is not sequence]
        # A suspended sequence may take any other's pages to join an empty batch, so something always runs.
        evictable = others if is_suspended and not self.running else list(filter(has_earned_its_pages, others))
        if not self._make_room_for([*self.running, sequence], evictable):
            if not is_suspended:
                self._kv_cache.free(sequence)
            return False
        if is_suspended:
            self.suspended.remove(sequence)
        self.waiting.take(sequence)
        self.running.append(sequence)
        sequence.turn_start = self._steps
        return True

    def _may_end_turns(self) -> bool:
        """Whether turns can end in this step: one of a few, in which several requests compete for the batch."""
        if self._steps % STEPS_BETWEEN_ROTATIONS or not self.waiting:
            return False
        group = self.waiting[0].group
        return any(sequence.group is not group for sequence in chain(self.running, self.waiting))

    def _end_turns(self) -> None:
        """Suspend each sequence whose turn is over, for as long as another request is waiting to take its place."""
        while sequence := self._find_turn_to_end():
            successor = next((other for other in self.waiting if other.group is not sequence.group), None)
            if successor is None:
                break
            self.running.remove(sequence)
            self.suspended.append(sequence)
            self.waiting.add(sequence)
            self._admit(self._prefer_suspended(successor))
        self._admit_waiting()

    def _find_turn_to_end(self) -> Sequence | None:
        """Return the oldest sequence if it has had its turn, or else one of a request that has over half the batch."""
        if not self.running:
            return None
        if self._steps - self.running[0].turn_start >= TURN_STEPS:
            return self.running[0]
        ((group, count),) = Counter(sequence.group for sequence in self.running).most_common(1)
        if count <= math.ceil(self._max_sequences / 2):
            return None
        return next(sequence for sequence in self.running if sequence.group is group)

    def _schedule_decodes(self) -> tuple[list[ScheduledSequence], list[Sequence]]:
        """Schedule each running sequence that has one token to compute. Also return those that have more."""
        decodes, prefilling = [], []
        for sequence in self.running:
            start = sequence.computed
            uncomputed = sequence.length - start
            if uncomputed > 1:
                prefilling.append(sequence)
            elif uncomputed:
                if 0 < start % PAGE_TOKENS < PAGE_TOKENS - 1:  # it neither starts a page nor fills one
                    sequence.computed = start + 1
                else:
                    self._kv_cache.advance(sequence, start + 1)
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
            self._kv_cache.reuse_cached_pages(sequence, self.running)
            chunk = self._schedule_tokens(sequence, budget)
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
            if sequence.prompt_logprobs_left:
                break  # a step has room for the logits of only one prompt that is being scored
        return chunks

    def _schedule_tokens(self, sequence: Sequence, max_tokens: int) -> ScheduledSequence:
        """Schedule up to `max_tokens` of a sequence's uncomputed tokens, and allocate their pages."""
        start = sequence.computed
        first_logits_position = sequence.first_logits_position
        end = min(len(sequence.tokens), start + max_tokens, first_logits_position + MAX_SCORED_ROWS)
        end = min(end, self._kv_cache.max_end(sequence))
        self._kv_cache.advance(sequence, end)
        return ScheduledSequence(sequence, start, end, logit_rows=max(end - first_logits_position, 0))

    def _add_draft_tokens(self, decodes: list[ScheduledSequence]) -> None:
        """Add draft tokens to a small decode step, in place.

        A step of a few rows is bound by memory bandwidth, so a few more rows are nearly free.
        """
        spare_rows = self._max_draft_tokens + 1 - len(decodes)
        for index, scheduled in enumerate(decodes):
            if spare_rows <= 0:
                break
            sequence = scheduled.sequence
            if sequence.proposer is None or sequence.pending_row is not None:
                continue
            max_end = self._kv_cache.max_end(sequence)
            if not sequence.long_context:
                max_end = min(max_end, self._long_rope_after)  # a row beyond it would need the long frequencies
            # An early guess is likelier to be right than a late one, so several short guesses beat one long one.
            share = (
                math.ceil(spare_rows / (len(decodes) - index)) if sequence.proposer.proposes_every_step else spare_rows
            )
            draft_tokens = sequence.proposer.propose(sequence.tokens, min(share, max_end - scheduled.end))
            if draft_tokens and self.pool.grow(sequence.pages, scheduled.end + len(draft_tokens)):
                decodes[index] = scheduled._replace(logit_rows=1 + len(draft_tokens), draft_tokens=draft_tokens)
                spare_rows -= len(draft_tokens)
                self.proposed_draft_tokens += len(draft_tokens)

    def _inherit_pages(self, child: Sequence, parent: Sequence) -> None:
        """Start a beam from its parent's pages.

        Full pages never change, so all the children share them. The last child also takes over the partial page, and
        the others compute its tokens again, so no page is ever copied.
        """
        parent.waiting_children -= 1
        if parent.waiting_children > 0:
            self._kv_cache.share_pages(parent, child, parent.computed // PAGE_TOKENS * PAGE_TOKENS)
        else:
            self._kv_cache.share_pages(parent, child, parent.computed)
            # The parent is not released yet: a runner with state of its own needs it until every child has run.
            self.paused.remove(parent)
            self._kv_cache.free(parent)
