"""One request's progress: score its prompt if it asks, then pick one token after another."""

from __future__ import annotations

from collections.abc import Iterator

from utilities.engine.output_processor import OutputProcessor
from utilities.engine.sampling.state import SampledToken, SamplingRow, SamplingState, scoring_row
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.engine.speculative import PromptLookup
from utilities.text.tokenizer import Vocabulary
from utilities.types import Generated, Request


class GenerationTask:
    def __init__(self, request: Request, vocabulary: Vocabulary, scheduler: Scheduler) -> None:
        self.requests = [request]
        self._sampler = SamplingState(request)
        self._output_processor = OutputProcessor(request, vocabulary)
        unscored = len(request.prompt) - 1 if request.scores_prompt else 0
        final_length = len(request.prompt) + request.stopping.max_new_tokens
        lookup = PromptLookup(final_length) if self._sampler.can_look_ahead else None
        self.sequences = [Sequence(list(request.prompt), self, request.source, request.adapter, unscored, lookup)]
        scheduler.add(self.sequences[0])

    def questions(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        tokens = scheduled.sequence.tokens
        if not scheduled.sequence.unscored:
            return [self._sampler.question(tokens, ahead) for ahead in range(scheduled.sampled)]
        known = tokens[scheduled.end + 1 - scheduled.sampled : scheduled.end + 1]
        questions = [scoring_row(token, self.requests[0].logprobs or 0) for token in known]
        return questions if scheduled.end < len(tokens) else [*questions, self._sampler.question(tokens)]

    def advance(self, scheduled: ScheduledSequence, picks: Iterator[SampledToken]) -> list[Generated]:
        """A guess's row counts only if the guess, and every one before it, is what the model picked."""
        sequence, draft_tokens, events = scheduled.sequence, iter(scheduled.draft_tokens), []
        for pick in picks:
            if sequence.unscored:
                sequence.unscored -= 1
                self._output_processor.note_prompt(pick)
                continue
            sequence.tokens.append(pick.token)
            events.append(self._output_processor.write(pick, sequence.cached))
            if events[-1].finish_reason or pick.token != next(draft_tokens, None):
                break
            sequence.computed += 1
        return events
