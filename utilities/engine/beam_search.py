"""Beam search, by transformers' rules, among the engine's other work.

Each round's beams are new sequences that inherit their origin's pages. The text is known only at the end.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from utilities.engine.output_processor import OutputProcessor
from utilities.engine.sampling.host_sampler import Logits, edited, filtered, top_tokens
from utilities.engine.sampling.state import GREEDY, SampledToken, SamplingRow, SamplingState, no_token_error
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.stopping_criteria import finish_by_token
from utilities.text.tokenizer import Vocabulary
from utilities.types import Beams, FinishReason, Generated, Request

WHOLE_DISTRIBUTION = replace(GREEDY, wants_distribution=True)


@dataclass(frozen=True)
class Beam:
    picks: tuple[SampledToken, ...]
    score: float
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Candidate:
    parent: Sequence
    pick: SampledToken
    score: float
    priority: float  # the score, with Gumbel noise when sampling: its top k are k draws without replacement


class BeamSearch:
    """`requests` are alike. The first gets the best result, the second the next best, and so on."""

    def __init__(self, request: Request, beams: Beams, vocabulary: Vocabulary, scheduler: Scheduler) -> None:
        self.requests = [request]
        self._request, self._settings, self._vocabulary, self._scheduler = request, beams, vocabulary, scheduler
        self._arrival = time.monotonic()
        self._random = np.random.default_rng(request.sampling.seed)
        # Enough that a full set of beams is left even if every beam also picks every end token.
        self._considered = beams.width * max(2, 1 + len(request.stopping.end_tokens))
        self._live = {self._sequence(list(request.prompt)): Beam((), 0.0)}
        self._unanswered = 1
        self._cached = 0
        self._candidates: list[Candidate] = []
        self._finished: list[Beam] = []  # best first
        scheduler.add(*self._live)

    @property
    def sequences(self) -> list[Sequence]:
        return [*self._live, *filter(None, (sequence.parent for sequence in self._live))]

    def questions(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        return [WHOLE_DISTRIBUTION]

    def advance(self, scheduled: ScheduledSequence, picks: Iterator[SampledToken]) -> list[Generated]:
        distribution = next(picks).distribution
        assert distribution is not None
        if scheduled.end == len(self._request.prompt):
            self._cached = scheduled.sequence.cached
        self._scheduler.pause(scheduled.sequence)
        self._candidates += self._extensions(scheduled.sequence, distribution)
        self._unanswered -= 1
        if self._unanswered:
            return []
        survivors = self._choose()
        if not survivors or self._cannot_improve(survivors[0]):
            return self._results()
        self._branch(survivors)
        return []

    def _sequence(self, tokens: list[int], parent: Sequence | None = None) -> Sequence:
        return Sequence(tokens, self, self._request.source, self._request.adapter, parent=parent)

    def _extensions(self, parent: Sequence, distribution: Logits) -> list[Candidate]:
        """Unlike in sampling, penalties act on log-probabilities."""
        sampling = self._request.sampling
        scores = priorities = edited(distribution, SamplingState(self._request).question(parent.tokens).edits)
        if sampling.temperature and np.isfinite(scores.max()):
            kept, _ = filtered(scores, sampling)
            scores = scores / np.float32(sampling.temperature)
            priorities = np.full_like(scores, -np.inf)
            priorities[kept] = scores[kept] + self._random.gumbel(size=len(kept))
        so_far, top_logprobs = self._live[parent].score, top_tokens(distribution, self._request.logprobs or 0)
        return [
            Candidate(
                parent,
                SampledToken(token, float(distribution[token]), top_logprobs),
                so_far + float(scores[token]),
                so_far + priority,
            )
            for token, priority in top_tokens(priorities, self._considered)
            if priority > -np.inf
        ]

    def _choose(self) -> list[Candidate]:
        """Put aside the candidates that end here, if they are among the best, and return those that go on."""
        width, survivors = self._settings.width, []
        drawn = sorted(self._candidates, key=attrgetter("priority"), reverse=True)[: self._considered]
        for rank, candidate in enumerate(sorted(drawn, key=attrgetter("score"), reverse=True)):
            picks = (*self._live[candidate.parent].picks, candidate.pick)
            reason = self._finish_reason(picks)
            if reason is None:
                survivors.append(candidate)
            elif rank < width:
                self._finished.append(Beam(picks, self._per_length(candidate.score, len(picks)), reason))
        self._candidates = []
        self._finished = sorted(self._finished, key=attrgetter("score"), reverse=True)[:width]
        return survivors[:width]

    def _finish_reason(self, picks: tuple[SampledToken, ...]) -> FinishReason | None:
        stopping = self._request.stopping
        reason = finish_by_token(stopping, picks[-1].token, len(picks), time.monotonic() - self._arrival)
        if reason or not stopping.stop_strings or len(picks) < stopping.min_new_tokens:
            return reason
        # A stop that ends in the last token cannot span more tokens than it has bytes.
        reach = max(len(stop.encode()) for stop in stopping.stop_strings) + 1
        tail = [self._request.prompt[-1], *(pick.token for pick in picks)][-reach - 1 :]
        decode = self._vocabulary.backend.decode
        context, before, after = (decode(part, skip_special_tokens=False) for part in (tail[:1], tail[:-1], tail))
        ended = any(
            after.count(stop, len(context)) > before.count(stop, len(context)) for stop in stopping.stop_strings
        )
        return "stop_sequence" if ended else None

    def _cannot_improve(self, best: Candidate) -> bool:
        settings = self._settings
        if len(self._finished) < settings.width:
            return False
        length = len(self._live[best.parent].picks) + 1
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self._request.stopping.max_new_tokens
        return settings.early_stopping is True or self._per_length(best.score, length) <= self._finished[-1].score

    def _per_length(self, score: float, length: int) -> float:
        return float(score / length**self._settings.length_penalty)

    def _branch(self, survivors: list[Candidate]) -> None:
        live = {}
        for each in survivors:
            child = self._sequence([*each.parent.tokens, each.pick.token], each.parent)
            live[child] = Beam((*self._live[each.parent].picks, each.pick), each.score)
            each.parent.children += 1
            self._scheduler.add(child)
        for sequence in self._live:
            if sequence.parent:
                self._scheduler.remove(sequence.parent)
            if not sequence.children:
                self._scheduler.remove(sequence)
            sequence.parent = None
        self._live, self._unanswered = live, len(live)

    def _results(self) -> list[Generated]:
        if not self._finished:
            raise no_token_error(logits_are_finite=True)
        events = []
        for rank, request in enumerate(self.requests):
            beam = self._finished[min(rank, len(self._finished) - 1)]  # filters may leave fewer than were asked for
            output_processor = OutputProcessor(request, self._vocabulary)
            for count, pick in enumerate(beam.picks, start=1):
                reason = beam.finish_reason if count == len(beam.picks) else None
                events.append(output_processor.write_as(pick, reason, self._cached))
                if events[-1].finish_reason:
                    break
        return events
