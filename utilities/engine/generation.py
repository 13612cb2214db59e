"""One request's progress: score its prompt if it asks, then pick one token after another."""

from __future__ import annotations

from collections.abc import Iterator

from utilities.engine.output_processor import Transcriber
from utilities.engine.sampling.state import Pick, Question, Sampler, scoring_question
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import Sequence, Work
from utilities.engine.speculative import PromptLookup
from utilities.text.tokenizer import Vocabulary
from utilities.types import Generated, Request


class Continuation:
    def __init__(self, request: Request, vocabulary: Vocabulary, scheduler: Scheduler) -> None:
        self.requests = [request]
        self._sampler = Sampler(request)
        self._transcriber = Transcriber(request, vocabulary)
        unscored = len(request.prompt) - 1 if request.scores_prompt else 0
        final_length = len(request.prompt) + request.stopping.max_new_tokens
        lookup = PromptLookup(final_length) if self._sampler.can_look_ahead else None
        self.sequences = [Sequence(list(request.prompt), self, request.source, request.adapter, unscored, lookup)]
        scheduler.add(self.sequences[0])

    def questions(self, work: Work) -> list[Question]:
        tokens = work.sequence.tokens
        if not work.sequence.unscored:
            return [self._sampler.question(tokens, ahead) for ahead in range(work.sampled)]
        known = tokens[work.end + 1 - work.sampled : work.end + 1]
        questions = [scoring_question(token, self.requests[0].logprobs or 0) for token in known]
        return questions if work.end < len(tokens) else [*questions, self._sampler.question(tokens)]

    def advance(self, work: Work, picks: Iterator[Pick]) -> list[Generated]:
        """A guess's row counts only if the guess, and every one before it, is what the model picked."""
        sequence, guesses, events = work.sequence, iter(work.guesses), []
        for pick in picks:
            if sequence.unscored:
                sequence.unscored -= 1
                self._transcriber.note_prompt(pick)
                continue
            sequence.tokens.append(pick.token)
            events.append(self._transcriber.write(pick, sequence.cached))
            if events[-1].finish_reason or pick.token != next(guesses, None):
                break
            sequence.computed += 1
        return events
