"""Ordinary generation, greedy or sampled. beam_search.py has the other kind of task."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from utilities.engine.draft_model import DraftModel, DraftModelProposer
from utilities.engine.output_processor import OutputProcessor
from utilities.engine.sampling.state import SamplingState, forcing_row
from utilities.engine.sampling.types import SampledToken, SamplingRow
from utilities.engine.scheduler import Scheduler
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.engine.speculative import PromptLookup
from utilities.errors import RequestError
from utilities.text.tokenizer import Vocabulary
from utilities.types import Generated, Request


class GenerationTask:
    """Serves one request with one sequence: scores the prompt if asked to, then samples one token after another."""

    def __init__(
        self, request: Request, vocabulary: Vocabulary, scheduler: Scheduler, draft_model: DraftModel | None
    ) -> None:
        self.requests = [request]
        self._request = request
        self._scheduler = scheduler
        self._sampling_state = SamplingState(request)
        self._output_processor = OutputProcessor(request, vocabulary)

        sequence = Sequence(list(request.prompt), task=self, source=request.source, adapter=request.adapter)
        if request.scores_prompt:
            sequence.prompt_logprobs_left = len(request.prompt) - 1  # nothing predicts the first token
        max_length = len(request.prompt) + request.stopping.max_new_tokens
        if self._sampling_state.allows_speculation and draft_model:
            sequence.proposer = DraftModelProposer(
                draft_model, sequence, self._sampling_state, max_length, vocabulary.size
            )
        elif self._sampling_state.is_plain_greedy:
            sequence.proposer = PromptLookup(max_length)
        self.sequences = [sequence]
        scheduler.add(sequence)

    def sampling_rows(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        """Return a row for each prompt token to score, for the next token, and for what follows each draft token."""
        tokens = scheduled.sequence.tokens
        if not scheduled.sequence.prompt_logprobs_left:
            drafted = scheduled.draft_tokens
            return [self._next_row(tokens, drafted[:count]) for count in range(scheduled.logit_rows)]
        # The logits at one position score the token at the next.
        first_position = scheduled.end - scheduled.logit_rows
        scored_tokens = tokens[first_position + 1 : scheduled.end + 1]
        rows = [forcing_row(token, self._request.prompt_logprobs) for token in scored_tokens]
        if scheduled.end == len(tokens):
            rows.append(self._next_row(tokens, ()))
        return rows

    def _next_row(self, tokens: list[int], drafted: tuple[int, ...]) -> SamplingRow:
        forced_token = self._output_processor.forced_token
        if forced_token is not None and not drafted:
            return forcing_row(forced_token, self._request.logprobs)
        return self._sampling_state.next_row(tokens, drafted)

    def record(self, scheduled: ScheduledSequence, samples: Iterator[SampledToken]) -> list[Generated]:
        """Append the sampled tokens to the sequence, and return an event for each.

        The row of a draft token counts only if the model sampled that token, and every draft token before it.
        """
        if scheduled.draft_tokens:
            try:
                samples = chain([next(samples)], samples)
            except RequestError:  # a draft token whose values overflow spoils the rows before it too
                self._scheduler.retry_without_draft_tokens(scheduled)
                return []
        sequence = scheduled.sequence
        draft_tokens = iter(scheduled.draft_tokens)
        accepted = 0
        events = []
        for sample in samples:
            if sequence.prompt_logprobs_left:
                sequence.prompt_logprobs_left -= 1
                self._output_processor.add_prompt_token(sample)
                continue
            sequence.tokens.append(sample.token)
            event = self._output_processor.process_token(sample, sequence.cached_tokens)
            events.append(event)
            next_is_forced = self._output_processor.forced_token is not None  # which its row could not know
            if event.finish_reason or next_is_forced or sample.token != next(draft_tokens, None):
                break
            accepted += 1
        if accepted:
            self._scheduler.accept_draft_tokens(sequence, accepted)
        return events
