"""Turn one request's sampled tokens into events: detokenize them, and check the stopping criteria."""

from __future__ import annotations

import time

from utilities.engine.sampling.types import SampledToken
from utilities.stopping_criteria import StopStrings, finish_reason_for_token
from utilities.text.detokenizer import Detokenizer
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
        tool_call_markers = request.grammar.markers if request.grammar else ()
        self._watched_strings = request.stopping.stop_strings + tool_call_markers
        self._generated_count = 0
        self._prompt_tokens: list[Token] = []
        if request.scores_prompt:
            self._prompt_detokenizer = Detokenizer(vocabulary.backend, (), skip_special_tokens=False)
            self.add_prompt_token(SampledToken(request.prompt[0]))  # the first token has no log-probability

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

        can_stop = self._generated_count >= request.stopping.min_new_tokens
        text, stopped = self._stop_strings.feed(new_text, can_stop)
        if stopped:
            reason = "stop_sequence"
        elif reason:
            text += self._stop_strings.flush()

        token = self._make_token(sample, text)
        if self._generated_count == 1:
            return Generated(request, token, reason, tuple(self._prompt_tokens), cached_tokens)
        return Generated(request, token, reason)

    def _watched_special_text(self, token_id: int) -> str:
        """Return the text of a special token that the detokenizer skips, if a stop string or tool call needs it.

        Without its text, a stop string or a tool call's marker that contains the token could never match.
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
