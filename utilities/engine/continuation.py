"""One request's progress: score its prompt if it asks, then pick one token after another."""

from __future__ import annotations

from utilities.engine.sampling import Pick, Question, Sampler, scoring_question
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import Sequence, Work
from utilities.engine.transcriber import Transcriber
from utilities.generation import Generated, Request
from utilities.model.vocabulary import Vocabulary


class Continuation:
    def __init__(self, request: Request, vocabulary: Vocabulary, scheduler: Scheduler) -> None:
        self.requests = [request]
        unscored = len(request.prompt) - 1 if request.scores_prompt else 0
        self.sequences = [Sequence(list(request.prompt), self, request.source, request.adapter, unscored)]
        self._sampler = Sampler(request)
        self._transcriber = Transcriber(request, vocabulary)
        scheduler.add(self.sequences[0])

    def questions(self, work: Work) -> list[Question]:
        tokens = work.sequence.tokens
        if not work.sequence.unscored:
            return [self._sampler.question(tokens)]
        known = tokens[work.end + 1 - work.sampled : work.end + 1]
        questions = [scoring_question(token, self.requests[0].logprobs or 0) for token in known]
        return questions if work.end < len(tokens) else [*questions, self._sampler.question(tokens)]

    def advance(self, work: Work, picks: list[Pick]) -> list[Generated]:
        sequence, events = work.sequence, []
        for pick in picks:
            if sequence.unscored:
                sequence.unscored -= 1
                self._transcriber.note_prompt(pick)
            else:
                sequence.tokens.append(pick.token)
                events.append(self._transcriber.write(pick))
        return events
