"""Beam search by transformers' rules, batched with the engine's other requests.

The search goes in rounds of one token. Each round's beams are new sequences that inherit their parents' pages. The text
is known only at the end, so all of a request's events come at once.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from utilities.engine.output_processor import OutputProcessor
from utilities.engine.sampling.state import SamplingState
from utilities.engine.sampling.types import GREEDY, SampledToken, SamplingResult, SamplingRow, no_token_error
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.errors import RequestError
from utilities.kernels.reference_sampler import Logits, apply_edits, apply_filters, top_tokens
from utilities.stopping_criteria import finish_reason_for_token
from utilities.text.tokenizer import Vocabulary
from utilities.types import Beams, FinishReason, Generated, Request

WHOLE_DISTRIBUTION = GREEDY._replace(wants_distribution=True)


@dataclass(frozen=True)
class Beam:
    """The tokens generated along one path, and their score."""

    samples: tuple[SampledToken, ...]
    score: float  # the sum of the tokens' scores, with the length penalty applied once the beam is finished
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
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
        self._max_candidates = beams.width * max(2, 1 + len(request.stopping.end_tokens))
        self._cached_tokens = 0
        self._finished: list[Beam] = []  # best first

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
            self._cached_tokens = sequence.cached_tokens
        self._scheduler.pause(sequence)
        self._candidates += self._expand(sequence, logprobs)
        self._pending_beams -= 1
        if self._pending_beams > 0:
            return []

        survivors = self._select_survivors()
        if not survivors or self._is_done(best=survivors[0]):
            return self._final_events()
        self._start_round(survivors)
        return []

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

    def _select_survivors(self) -> list[Candidate]:
        """Return the round's best candidates that go on, best first.

        A candidate that ends here joins the finished beams instead, but only if it is among the best `width` of all.
        """
        width = self._settings.width
        drawn = sorted(self._candidates, key=attrgetter("priority"), reverse=True)[: self._max_candidates]
        survivors = []
        for rank, candidate in enumerate(sorted(drawn, key=attrgetter("score"), reverse=True)):
            samples = (*self._live[candidate.parent].samples, candidate.sample)
            reason = self._finish_reason(samples)
            if reason is None:
                survivors.append(candidate)
            elif rank < width:
                score = self._apply_length_penalty(candidate.score, len(samples))
                self._finished.append(Beam(samples, score, reason))
        self._candidates = []
        self._finished = sorted(self._finished, key=attrgetter("score"), reverse=True)[:width]
        return survivors[:width]

    def _finish_reason(self, samples: tuple[SampledToken, ...]) -> FinishReason | None:
        """Return why a beam with these tokens ends at the last of them, or None if it goes on."""
        stopping = self._request.stopping
        elapsed = time.monotonic() - self._arrival_time
        reason = finish_reason_for_token(stopping, samples[-1].token, len(samples), elapsed)
        if reason:
            return reason
        if stopping.stop_strings and len(samples) >= stopping.min_new_tokens and self._ends_a_stop_string(samples):
            return "stop_sequence"
        return None

    def _ends_a_stop_string(self, samples: tuple[SampledToken, ...]) -> bool:
        """Return whether the last token completes a stop string.

        Only the tail is decoded, since a stop string cannot span more tokens than it has bytes. The tail's first token
        is only context for the detokenizer, so its own text is not searched.
        """
        stop_strings = self._request.stopping.stop_strings
        max_span = max(len(stop.encode()) for stop in stop_strings) + 1
        tokens = [self._request.prompt[-1], *(sample.token for sample in samples)]
        tail = tokens[-max_span - 1 :]
        tokenizer = self._vocabulary.backend
        start = len(tokenizer.decode(tail[:1], skip_special_tokens=False))
        text_before = tokenizer.decode(tail[:-1], skip_special_tokens=False)
        text_after = tokenizer.decode(tail, skip_special_tokens=False)
        return any(text_after.count(stop, start) > text_before.count(stop, start) for stop in stop_strings)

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

    def _start_round(self, survivors: list[Candidate]) -> None:
        """Queue a new sequence for each survivor, and remove the sequences that the new round does not start from."""
        live, sampling_states = {}, {}
        for candidate in survivors:
            parent = candidate.parent
            child = self._new_sequence([*parent.tokens, candidate.sample.token], parent)
            live[child] = Beam((*self._live[parent].samples, candidate.sample), candidate.score)
            sampling_states[child] = self._sampling_states[parent].fork()
            self._scheduler.add(child)
        for sequence in self._live:
            if sequence.parent:
                self._scheduler.remove(sequence.parent)
                sequence.parent = None
            if not sequence.waiting_children:
                self._scheduler.remove(sequence)
        self._live, self._sampling_states = live, sampling_states
        self._pending_beams = len(live)

    def _final_events(self) -> list[Generated]:
        """Return every token of the best finished beams, one beam for each request."""
        if not self._finished:
            raise no_token_error(logits_are_finite=True)
        events = []
        for rank, request in enumerate(self.requests):
            beam = self._finished[min(rank, len(self._finished) - 1)]  # filters may leave fewer beams than requests
            output_processor = OutputProcessor(request, self._vocabulary)
            for count, sample in enumerate(beam.samples, start=1):
                reason = beam.finish_reason if count == len(beam.samples) else None
                event = output_processor.make_event(sample, reason, self._cached_tokens)
                events.append(event)
                if event.finish_reason:
                    break
        return events
