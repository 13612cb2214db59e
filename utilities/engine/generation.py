"""Ordinary generation, greedy or sampled. beam_search.py and pooling.py have the other kinds of task."""

from __future__ import annotations

from utilities.engine.draft_model import DraftModel, DraftModelProposer
from utilities.engine.output_processor import OutputProcessor
from utilities.engine.sampling.state import SamplingState, forcing_row
from utilities.engine.sampling.types import SamplingResult, SamplingRow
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
        self._draft_tokens = scheduler.draft_tokens
        self._sampling_state = SamplingState(request)
        self._output_processor = OutputProcessor(request, vocabulary)

        sequence = Sequence.for_request(request, list(request.prompt), task=self)
        if request.scores_prompt:
            sequence.prompt_logprobs_left = len(request.prompt) - 1  # nothing predicts the first token
        self.max_length = len(request.prompt) + request.stopping.max_new_tokens
        if self._sampling_state.allows_speculation and draft_model:
            sequence.proposer = DraftModelProposer(
                draft_model, sequence, self._sampling_state, self.max_length, vocabulary.size
            )
        elif self._sampling_state.is_plain_greedy:
            sequence.proposer = PromptLookup(self.max_length)
        self.sequences = [sequence]
        scheduler.add(sequence)

    def sampling_rows(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        """Return a row for each prompt token to score, for the next token, and for what follows each draft token."""
        tokens = scheduled.sequence.tokens
        if not scheduled.sequence.prompt_logprobs_left:
            rows = [self._next_row(tokens)]
            for count in range(1, scheduled.logit_rows):
                rows.append(self._sampling_state.next_row(tokens, scheduled.draft_tokens[:count]))
            return rows
        # The logits at one position score the token at the next.
        first_position = scheduled.end - scheduled.logit_rows
        scored_tokens = tokens[first_position + 1 : scheduled.end + 1]
        rows = [forcing_row(token, self._request.prompt_logprobs) for token in scored_tokens]
        if scheduled.end == len(tokens):
            rows.append(self._next_row(tokens))
        return rows

    def _next_row(self, tokens: list[int]) -> SamplingRow:
        if forced_tokens := self._output_processor.forced_tokens:
            return forcing_row(forced_tokens[0], self._request.logprobs)
        return self._sampling_state.next_row(tokens, may_end=self._output_processor.may_end_in_thought)

    def record(self, scheduled: ScheduledSequence, results: list[SamplingResult]) -> list[Generated]:
        """Append the sampled tokens to the sequence, and return an event for each.

        The row of a draft token counts only if the model sampled that token, and every draft token before it. So an
        error in a later row does not fail the request.
        """
        sequence, draft_tokens = scheduled.sequence, scheduled.draft_tokens
        if draft_tokens and isinstance(results[0], RequestError):
            self._draft_tokens.retry_without(scheduled)  # a draft token that overflows spoils earlier rows
            return []
        accepted = 0
        events = []
        for sample in results:
            if isinstance(sample, RequestError):
                raise sample
            if sequence.prompt_logprobs_left:
                sequence.prompt_logprobs_left -= 1
                self._output_processor.add_prompt_token(sample)
                continue
            sequence.tokens.append(sample.token)
            event = self._output_processor.process_token(sample, sequence.cache.cached_tokens)
            events.append(event)
            is_accepted = accepted < len(draft_tokens) and sample.token == draft_tokens[accepted]
            # The next row was made without knowing of any token that is forced.
            if not is_accepted or event.finish_reason or self._output_processor.forced_tokens:
                break
            accepted += 1
        if accepted:
            self._draft_tokens.accept(sequence, accepted)
        return events
