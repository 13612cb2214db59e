"""Turn one request's sampled tokens into events: detokenize them, set the thought apart, and check the stops."""

from __future__ import annotations

import time

from utilities.engine.sampling.types import SampledToken
from utilities.stopping_criteria import StopStrings, finish_reason_for_token
from utilities.text.detokenizer import Detokenizer
from utilities.text.reasoning import ThoughtReader
from utilities.text.tokenizer import Vocabulary
from utilities.types import FinishReason, Generated, Request, Token


class OutputProcessor:
    """Holds one request's incremental detokenizer and stop-string matcher."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._arrival_time = time.monotonic()
        self._detokenizer = Detokenizer(vocabulary.backend, request.prompt, request.skip_special_tokens)
        self._stop_strings = StopStrings(request.stopping.stop_strings, request.stopping.keep_stop_string)
        self._thought = ThoughtReader(request.reasoning) if request.reasoning else None
        self._thought_ending: list[int] = []  # the tokens that are still to be forced, once its budget is spent
        tool_call_markers = request.grammar.markers if request.grammar else ()
        thought_markers = request.reasoning.format.markers if request.reasoning else ()
        self._watched_strings = request.stopping.stop_strings + tool_call_markers + thought_markers
        self._generated_count = 0
        self._prompt_tokens: list[Token] = []
        if request.scores_prompt:
            self._prompt_detokenizer = Detokenizer(vocabulary.backend, (), skip_special_tokens=False)
            self.add_prompt_token(SampledToken(request.prompt[0]))  # the first token has no log-probability
        self._check_budget()

    @property
    def forced_token(self) -> int | None:
        """The token that must come next to end the thought, if any."""
        return self._thought_ending[0] if self._thought_ending else None

    def add_prompt_token(self, sample: SampledToken) -> None:
        """Keep a scored token of the prompt, to be reported with the first generated token."""
        self._prompt_tokens.append(self._make_token(sample, self._prompt_detokenizer.feed(sample.token)))

    def process_token(self, sample: SampledToken, cached_tokens: int) -> Generated:
        """Return the event for the next generated token, with a finish reason if the request ends there."""
        elapsed = time.monotonic() - self._arrival_time
        reason = finish_reason_for_token(self._request.stopping, sample.token, self._generated_count + 1, elapsed)
        return self.make_event(sample, reason, cached_tokens)

    def make_event(self, sample: SampledToken, reason: FinishReason | None, cached_tokens: int) -> Generated:
        """Return the event for the next generated token, given its finish reason. A stop string overrides `reason`."""
        request = self._request
        self._generated_count += 1
        if reason == "eos_token" and request.skip_special_tokens:
            new_text = ""
        else:
            new_text = self._detokenizer.feed(sample.token) + self._watched_special_text(sample.token)
        if reason:
            new_text += self._detokenizer.flush()
        thought, new_text = self._split_thought(new_text, is_last=reason is not None)

        can_stop = self._generated_count >= request.stopping.min_new_tokens
        text, stopped = self._stop_strings.feed(new_text, can_stop)
        if stopped:
            reason = "stop_sequence"
        elif reason:
            text += self._stop_strings.flush()

        is_first = self._generated_count == 1
        return Generated(
            request,
            self._make_token(sample, text),
            reason,
            prompt_tokens=tuple(self._prompt_tokens) if is_first else (),
            cached_tokens=cached_tokens if is_first else 0,
            reasoning=thought,
            stop_string=self._stop_strings.matched,
        )

    def _split_thought(self, text: str, is_last: bool) -> tuple[str | None, str]:
        """Return what a token's text adds to the thought, or None if the token is not in one, and to the answer."""
        if self._thought is None:
            return None, text
        was_thinking = self._thought.is_thinking
        thought, answer = self._thought.feed(text, is_last)
        if self._thought_ending:
            del self._thought_ending[0]
        elif text:  # otherwise a character is incomplete
            self._check_budget()
        is_in_thought = was_thinking or self._thought.is_thinking or thought
        return (thought if is_in_thought else None), answer

    def _check_budget(self) -> None:
        """Queue the tokens that close the thought, if it has had as many as the request allows."""
        reasoning = self._request.reasoning
        if not (reasoning and self._thought and self._thought.is_thinking) or self._thought.may_be_closing:
            return
        if reasoning.budget is not None and self._generated_count >= reasoning.budget:
            # Without a grammar, only the start of an answer keeps gpt-oss from thinking again.
            answer_start = () if self._request.grammar else reasoning.format.framing[:1]
            ending = "".join(["\n", reasoning.format.closing, *answer_start])
            self._thought_ending = list(self._vocabulary.encode(ending, add_special_tokens=False))

    def _watched_special_text(self, token_id: int) -> str:
        """Return the text of a special token that the detokenizer skips, if a stop string or a marker needs it.

        Without its text, a stop string or a marker that contains the token could never match.
        """
        if not self._request.skip_special_tokens:
            return ""
        text: str = self._vocabulary.special_texts.get(token_id, "")
        if text and any(text in watched for watched in self._watched_strings):
            return text
        return ""

    def _make_token(self, sample: SampledToken, text: str) -> Token:
        special_texts = self._vocabulary.special_texts
        top_logprobs = tuple(
            Token(token_id, self._vocabulary.token_text(token_id), token_id in special_texts, logprob)
            for token_id, logprob in sample.top_logprobs
        )
        return Token(sample.token, text, sample.token in special_texts, sample.logprob, top_logprobs)
