"""Beam search by transformers' rules, batched with the engine's other requests.

The search goes in rounds of one token. Each round's beams are new sequences that inherit their parents' pages. The text
is known only at the end, so all of a request's events come then.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter

import numpy as np

from utilities.engine.output_processor import OutputProcessor
from utilities.engine.sampling.state import SamplingState
from utilities.engine.sampling.types import GREEDY, SampledToken, SamplingResult, SamplingRow, no_token_error
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.errors import RequestError
from utilities.kernels.reference_sampler import Logits, apply_edits, apply_filters, top_tokens
from utilities.stopping_criteria import MatchState, StopMatcher, finish_reason_for_token
from utilities.text.tokenizer import Vocabulary
from utilities.types import Beams, FinishReason, Generated, Request

WHOLE_DISTRIBUTION = GREEDY._replace(wants_distribution=True)
MAX_CANDIDATES_PER_BEAM = 8
MAX_EVENTS_PER_STEP = 1024  # detokenizing every beam at once would stall the other requests


@dataclass(frozen=True)
class Beam:
    """The tokens generated along one path, and their score."""

    samples: tuple[SampledToken, ...]
    score: float  # the sum of the tokens' scores, with the length penalty applied once the beam is finished
    finish_reason: FinishReason | None = None
    stop_state: MatchState | None = None  # how far its text has come in the stop strings


@dataclass(frozen=True, eq=False)
class Candidate:
    """A live beam extended by one token."""

    parent: Sequence
    sample: SampledToken
    score: float  # of the whole beam, this token included
    priority: float  # the score, plus Gumbel noise when sampling: the top k are then k draws without replacement


class BeamSearch:
    """One search, shared by identical requests. The first gets the best result, the second the next best, and so on."""

    def __init__(self, request: Request, beams: Beams, vocabulary: Vocabulary, scheduler: Scheduler) -> None:
        self.requests = [request]
        self.max_length = 0  # no beam goes on as the same sequence
        self._request = request
        self._settings = beams
        self._vocabulary = vocabulary
        self._scheduler = scheduler
        self._arrival_time = time.monotonic()
        self._random = np.random.default_rng(request.sampling.seed)
        # Enough candidates that a full set of beams is left even if every beam also chooses every end token.
        # With very many end tokens, those that cannot finish a beam are dropped instead.
        end_tokens = request.stopping.end_tokens
        self._max_candidates = beams.width * min(max(2, 1 + len(end_tokens)), MAX_CANDIDATES_PER_BEAM)
        self._droppable_tokens = np.array([*end_tokens] if len(end_tokens) >= MAX_CANDIDATES_PER_BEAM else [], np.intp)
        # A token may hold part of a character, so this matches bytes, each written as one character.
        stops = request.stopping.stop_strings
        self._stop_matcher = request.group.share(
            "stop bytes", lambda: StopMatcher(stop.encode().decode("latin-1") for stop in stops)
        )
        self._cached_tokens = 0
        self._finished: list[Beam] = []  # best first
        self._events: Iterator[Generated] = iter(())

        # The state of the current round.
        root = self._new_sequence(list(request.prompt))
        self._live = {root: Beam(samples=(), score=0.0)}
        self._sampling_states = {root: SamplingState(request)}
        self._pending_beams = 1  # how many of the live beams have not had their logits yet
        self._candidates: list[Candidate] = []
        scheduler.add(root)

    @property
    def sequences(self) -> list[Sequence]:
        parents = [sequence.parent for sequence in self._live if sequence.parent]
        return [*self._live, *parents]

    def sampling_rows(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        return [WHOLE_DISTRIBUTION]

    def record(self, scheduled: ScheduledSequence, results: list[SamplingResult]) -> list[Generated]:
        """Collect one beam's candidates. After the round's last beam, start the next round or finish the search."""
        sequence = scheduled.sequence
        (result,) = results
        if isinstance(result, RequestError):
            raise result
        logprobs = result.distribution
        assert logprobs is not None
        if scheduled.end == len(self._request.prompt):
            self._cached_tokens = sequence.cache.cached_tokens
        self._scheduler.pause(sequence)
        self._candidates += self._expand(sequence, logprobs)
        self._pending_beams -= 1
        if self._pending_beams > 0:
            return []

        survivors = self._select_survivors()
        if not survivors or self._is_done(best=next(iter(survivors))):
            if not self._finished:
                raise no_token_error(logits_are_finite=True)
            self._events = self._final_events(list(self.requests))
            return self.take_events()
        self._start_round(survivors)
        return []

    def take_events(self) -> list[Generated]:
        """Return the next few events of a search that has finished. The engine asks at every step."""
        return list(islice(self._events, MAX_EVENTS_PER_STEP))

    def _new_sequence(self, tokens: list[int], parent: Sequence | None = None) -> Sequence:
        return Sequence.for_request(self._request, tokens, task=self, parent=parent)

    def _expand(self, parent: Sequence, logprobs: Logits) -> list[Candidate]:
        """Return the best one-token extensions of a beam.

        As in transformers, the penalties act on log-probabilities here, where in ordinary sampling they act on logits.
        """
        sampling = self._request.sampling
        row = self._sampling_states[parent].next_row(parent.tokens)
        scores = apply_edits(logprobs, row.edits)
        priorities = scores
        if sampling.temperature and np.isfinite(scores.max()):
            allowed, _ = apply_filters(scores, row.filters)
            scores = scores / np.float32(sampling.temperature)
            priorities = np.full_like(scores, -np.inf)
            priorities[allowed] = scores[allowed] + self._random.gumbel(size=len(allowed))

        if len(self._droppable_tokens):
            priorities = self._without_hopeless_end_tokens(priorities)

        beam_score = self._live[parent].score
        top_logprobs = top_tokens(logprobs, self._request.logprobs or 0)
        return [
            Candidate(
                parent=parent,
                sample=SampledToken(token, float(logprobs[token]), top_logprobs),
                score=beam_score + float(scores[token]),
                priority=beam_score + priority,
            )
            for token, priority in top_tokens(priorities, self._max_candidates)
            if priority > -np.inf
        ]

    def _without_hopeless_end_tokens(self, priorities: Logits) -> Logits:
        """Rule out the end tokens that are not among a beam's best `width`, and so cannot be among those of all."""
        best = [token for token, _ in top_tokens(priorities, self._settings.width)]
        remaining = priorities.copy()
        remaining[self._droppable_tokens] = -np.inf
        remaining[best] = priorities[best]
        return remaining

    def _select_survivors(self) -> dict[Candidate, Beam]:
        """Return the round's best candidates that go on, best first, with their beams.

        A candidate that ends here joins the finished beams instead, but only if it is among the best `width` of all.
        """
        width = self._settings.width
        drawn = sorted(self._candidates, key=attrgetter("priority"), reverse=True)[: self._max_candidates]
        survivors: dict[Candidate, Beam] = {}
        for rank, candidate in enumerate(sorted(drawn, key=attrgetter("score"), reverse=True)):
            beam = self._extend(candidate)
            if beam.finish_reason is None:
                survivors[candidate] = beam
            elif rank < width:
                self._finished.append(replace(beam, score=self._apply_length_penalty(beam.score, len(beam.samples))))
            if len(survivors) == width:
                break
        self._candidates = []
        self._finished = sorted(self._finished, key=attrgetter("score"), reverse=True)[:width]
        return survivors

    def _extend(self, candidate: Candidate) -> Beam:
        """Return a candidate's beam, with a finish reason if it ends at its new token."""
        parent, token, stopping = self._live[candidate.parent], candidate.sample.token, self._request.stopping
        samples = (*parent.samples, candidate.sample)
        reason = finish_reason_for_token(stopping, token, len(samples), time.monotonic() - self._arrival_time)
        state = parent.stop_state or self._stop_matcher.start
        if stopping.stop_strings and not reason:
            for byte in self._vocabulary.token_bytes(token).decode("latin-1"):
                state = self._stop_matcher.step(state, byte)
                if state.match and len(samples) >= stopping.min_new_tokens:
                    reason = "stop_sequence"
        return Beam(samples, candidate.score, reason, state)

    def _is_done(self, best: Candidate) -> bool:
        """Return whether enough beams have finished and, by `early_stopping`'s rule, no live one can beat them."""
        settings = self._settings
        if len(self._finished) < settings.width:
            return False
        if settings.early_stopping is True:
            return True
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self._request.stopping.max_new_tokens
        else:
            length = len(self._live[best.parent].samples) + 1
        return self._apply_length_penalty(best.score, length) <= self._finished[-1].score

    def _apply_length_penalty(self, score: float, length: int) -> float:
        return float(score / length**self._settings.length_penalty)

    def _start_round(self, survivors: dict[Candidate, Beam]) -> None:
        """Queue a new sequence for each survivor, and remove the sequences that the new round does not start from."""
        live, sampling_states = {}, {}
        for candidate, beam in survivors.items():
            parent = candidate.parent
            child = self._new_sequence([*parent.tokens, candidate.sample.token], parent)
            live[child] = beam
            sampling_states[child] = self._sampling_states[parent].fork()
            self._scheduler.add(child)
        parents = {candidate.parent for candidate in survivors}
        for sequence in self._live:
            if sequence.parent:
                self._scheduler.remove(sequence.parent)
                sequence.parent = None
            if sequence not in parents:
                self._scheduler.remove(sequence)
        self._live, self._sampling_states = live, sampling_states
        self._pending_beams = len(live)

    def _final_events(self, requests: list[Request]) -> Iterator[Generated]:
        """Yield every token of the best finished beams, one beam for each request that has not been removed."""
        for rank, request in enumerate(requests):
            beam = self._finished[min(rank, len(self._finished) - 1)]  # filters may leave fewer beams than requests
            output_processor = OutputProcessor(request, self._vocabulary)
            for count, sample in enumerate(beam.samples, start=1):
                if request not in self.requests:
                    break
                reason = beam.finish_reason if count == len(beam.samples) else None
                event = output_processor.make_event(sample, reason, self._cached_tokens)
                yield event
                if event.finish_reason:
                    break
