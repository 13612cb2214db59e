"""Decide what each step computes: first come, first served, within a token budget and the free pages."""

from __future__ import annotations

from collections import deque
from operator import attrgetter

from utilities.engine.kv_cache import PagePool
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.kernels.batch import MAX_SCORED_ROWS, PAGE_TOKENS


class Scheduler:
    """Every sequence must fit the pool by itself. Then the oldest always advances, so all of them finish."""

    def __init__(self, pool: PagePool, max_sequences: int, prefill_budget: int, max_draft_tokens: int = 0) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.paused: list[Sequence] = []  # done, but keeping pages for their heirs until someone needs the room
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._prefill_budget = prefill_budget
        self._max_draft_tokens = min(max_draft_tokens, prefill_budget)

    def add(self, sequence: Sequence) -> None:
        """An heir carries on work that had its turn already, so it goes first."""
        (self.waiting.appendleft if sequence.parent else self.waiting.append)(sequence)

    def pause(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.paused.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        for place in (self.running, self.paused, self.waiting):
            if sequence in place:
                place.remove(sequence)
                break
        self._forget_pages(sequence)

    def schedule(self) -> list[ScheduledSequence]:
        """Decoding is outside the budget, so a long prompt delays a stream by one chunk at most."""
        while not self._has_room_for(self.running):
            self._preempt_newest()
        while self._admit():
            pass
        prompts = [sequence for sequence in self.running if sequence.uncomputed > 1]
        step = [self._advance(sequence, 1) for sequence in self.running if sequence.uncomputed == 1]
        return step + self._prefill(prompts) if prompts else self._with_guesses(step)

    def _prefill(self, prompts: list[Sequence]) -> list[ScheduledSequence]:
        """Oldest first. But beams, and prompts far shorter than a long one, may pass it with up to half the budget."""
        budget, (oldest, *others) = self._prefill_budget, prompts
        short = oldest.uncomputed // 2 if oldest.uncomputed > budget else 0
        passing = [each for each in others if each.parent or (each.uncomputed <= short and not each.unscored)]
        ahead = self._share(sorted(passing, key=attrgetter("uncomputed")), budget // 2)
        served = {scheduled.sequence for scheduled in ahead}
        spent = sum(scheduled.end - scheduled.start for scheduled in ahead)
        return ahead + self._share([each for each in prompts if each not in served], budget - spent)

    def _share(self, prompts: list[Sequence], budget: int) -> list[ScheduledSequence]:
        step = []
        for sequence in prompts:
            if budget > 0:
                self._reuse_published(sequence)
                step.append(scheduled := self._advance(sequence, budget))
                budget = (
                    0 if sequence.unscored else budget - (scheduled.end - scheduled.start)
                )  # there is room to score only one
        return step

    def _advance(self, sequence: Sequence, most: int) -> ScheduledSequence:
        """Pages are published at once: a layer stores all of a step's keys before any row reads them."""
        start = sequence.computed
        end = sequence.computed = min(len(sequence.tokens), start + most, sequence.first_sampled + MAX_SCORED_ROWS)
        self.pool.grow(sequence.pages, end)
        while self.pool.most_kept and sequence.published < end // PAGE_TOKENS:
            self.pool.cache_page(sequence.pages[sequence.published], sequence.page_key(sequence.published))
            sequence.published += 1
        return ScheduledSequence(sequence, start, end, sampled=max(end - sequence.first_sampled, 0))

    def _with_guesses(self, step: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """A step of a few rows waits for memory, so a few more are nearly free."""
        spare = self._max_draft_tokens + 1 - len(step)
        for index, scheduled in enumerate(step):
            sequence = scheduled.sequence
            draft_tokens = sequence.lookup.propose(sequence.tokens, spare) if sequence.lookup and spare > 0 else ()
            if draft_tokens and self.pool.grow(sequence.pages, scheduled.end + len(draft_tokens)):
                step[index] = scheduled._replace(sampled=1 + len(draft_tokens), draft_tokens=draft_tokens)
                spare -= len(draft_tokens)
        return step

    def _has_room_for(self, sequences: list[Sequence]) -> bool:
        """For all their tokens. Pages are taken only when written, since a prompt may yet find its own published."""
        while sum(sequence.missing_pages for sequence in sequences) > self.pool.free:
            if not self.paused:
                return False
            self.remove(self.paused[-1])
        return True

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._forget_pages(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self) -> bool:
        """A prompt is promised all its pages at once, so that it is not started only to be thrown away."""
        if not self.waiting or len(self.running) == self._max_sequences:
            return False
        sequence = self.waiting[0]
        if sequence.parent and sequence.parent.pages:
            self._inherit(sequence, sequence.parent)
        self._reuse_published(sequence)
        if not self._has_room_for([*self.running, sequence]):
            self._forget_pages(sequence)
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _reuse_published(self, sequence: Sequence) -> None:
        """Skip ahead over the pages that someone has computed, and give back any half-written one."""
        first, end = sequence.computed // PAGE_TOKENS, sequence.first_sampled // PAGE_TOKENS
        if self.pool.most_kept and (found := self.pool.find(map(sequence.page_key, range(first, end)))):
            end = first + len(found)
            spare, sequence.pages[first:end] = sequence.pages[first:end], self.pool.share(found)
            self.pool.release(spare)
            sequence.cached += end * PAGE_TOKENS - sequence.computed
            sequence.computed = end * PAGE_TOKENS

    def _inherit(self, child: Sequence, parent: Sequence) -> None:
        """Full pages never change, so all heirs share them. The last takes the open page too, and the rest redo it."""
        parent.children -= 1
        child.published = parent.published
        if parent.children:
            child.pages = self.pool.share(parent.pages[: parent.computed // PAGE_TOKENS])
            child.computed = len(child.pages) * PAGE_TOKENS
        else:
            child.pages, child.computed = self.pool.share(parent.pages), parent.computed
            self.remove(parent)

    def _forget_pages(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.computed = sequence.cached = sequence.published = 0
