"""Turn one request's sampled tokens into events: detokenize them, set the thought apart, and check the stops."""

from __future__ import annotations

import time
from functools import lru_cache

from utilities.engine.sampling.types import SampledToken
from utilities.stopping_criteria import StopMatcher, StopStrings, finish_reason_for_token
from utilities.text.calls_in_thought import CallsInThought
from utilities.text.detokenizer import Detokenizer
from utilities.text.reasoning import ThoughtReader
from utilities.text.tokenizer import Vocabulary
from utilities.types import FinishReason, Generated, Request, Token

# Looking a token up takes less of the engine's time than making it.
_shared_token = lru_cache(maxsize=1 << 15)(Token)


class OutputProcessor:
    """Holds one request's incremental detokenizer and stop-string matcher."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._arrival_time = time.monotonic()
        self._detokenizer = Detokenizer(vocabulary.backend, request.prompt, request.skip_special_tokens)
        self._stop_strings: StopStrings | None = None
        if stops := request.stopping.stop_strings:
            matcher = request.group.share("stop strings", lambda: StopMatcher(stops))
            self._stop_strings = StopStrings(matcher, request.stopping.keep_stop_string)
        self._thought = ThoughtReader(request.reasoning) if request.reasoning else None
        self._calls_in_thought: CallsInThought | None = None
        if (reasoning := request.reasoning) and reasoning.tool_parser and request.grammar:
            self._calls_in_thought = CallsInThought(
                reasoning, reasoning.tool_parser, request.grammar, vocabulary.grammars
            )
        self.forced_tokens: list[int] = []  # those that must come next to end the thought, once its budget is spent
        tool_call_markers = request.grammar.markers if request.grammar else ()
        thought_markers = request.reasoning.format.markers if request.reasoning else ()
        self._watched_text = request.group.share(
            "watched text", lambda: "\0".join(request.stopping.stop_strings + tool_call_markers + thought_markers)
        )
        self._generated_count = 0
        self._prompt_tokens: list[Token] = []
        if request.scores_prompt:
            self._prompt_detokenizer = Detokenizer(vocabulary.backend, (), skip_special_tokens=False)
            self.add_prompt_token(SampledToken(request.prompt[0]))  # the first token has no log-probability
        self._check_budget()

    @property
    def may_end_in_thought(self) -> bool:
        """Whether the reply may end now although its grammar forbids that, because its thought ends in valid calls."""
        if not (self._thought and self._calls_in_thought):
            return False
        return self._calls_in_thought.are_complete and not self._thought.may_be_closing

    def add_prompt_token(self, sample: SampledToken) -> None:
        """Keep a scored token of the prompt, to be reported with the first generated token."""
        self._prompt_tokens.append(self._make_token(sample, self._prompt_detokenizer.feed(sample.token)))

    def process_token(self, sample: SampledToken, cached_tokens: int) -> Generated:
        """Return the event for the next generated token, with a finish reason if the request ends there."""
        stopping = self._request.stopping
        elapsed = time.monotonic() - self._arrival_time if stopping.max_time else 0.0
        reason = finish_reason_for_token(stopping, sample.token, self._generated_count + 1, elapsed)
        return self.make_event(sample, reason, cached_tokens)

    def make_event(self, sample: SampledToken, reason: FinishReason | None, cached_tokens: int) -> Generated:
        """Return the event for the next generated token, given its finish reason. A stop string overrides `reason`."""
        request = self._request
        self._generated_count += 1
        text = self._detokenize(sample.token, reason)
        thought = stop_string = None
        if self._thought:
            thought, text = self._split_thought(self._thought, text, reason)
        if self._stop_strings:
            can_stop = self._generated_count >= request.stopping.min_new_tokens
            text, stopped = self._stop_strings.feed(text, can_stop)
            if stopped:
                reason, stop_string = "stop_sequence", self._stop_strings.matched
            elif reason:
                text += self._stop_strings.flush()

        token = self._make_token(sample, text)
        if self._generated_count == 1:
            return Generated(request, token, reason, tuple(self._prompt_tokens), cached_tokens, thought, stop_string)
        return Generated(request, token, reason, (), 0, thought, stop_string)

    def _detokenize(self, token_id: int, reason: FinishReason | None) -> str:
        """Return the text that a token completes.

        A special token is skipped, unless it is part of a stop string or a marker, which must be matched.
        """
        skips_special = self._request.skip_special_tokens
        if reason == "eos_token" and skips_special:
            return self._detokenizer.flush()
        special_text = self._vocabulary.special_texts.get(token_id)
        if special_text and skips_special:
            text = special_text if special_text in self._watched_text else ""
        else:
            text = self._detokenizer.feed(token_id)
        return text + self._detokenizer.flush() if reason else text

    def _split_thought(self, reader: ThoughtReader, text: str, reason: FinishReason | None) -> tuple[str | None, str]:
        """Return what a token's text adds to the thought, or None if the token is not in one, and to the answer."""
        was_thinking = reader.is_thinking
        thought, answer = reader.feed(text, is_last=reason is not None)
        if (calls := self._calls_in_thought) and (was_thinking or reader.is_thinking):
            if reason == "eos_token" and calls.are_complete:
                return "", calls.release()
            thought = calls.feed(thought)
            if reason or not reader.is_thinking:  # so any call was only a draft
                thought += calls.release()
        if self.forced_tokens:
            del self.forced_tokens[0]
        elif text:  # otherwise a character is incomplete
            self._check_budget()
        is_in_thought = was_thinking or reader.is_thinking or thought
        return (thought if is_in_thought else None), answer

    def _check_budget(self) -> None:
        """Queue the tokens that close the thought, if it has had as many as the request allows."""
        reasoning = self._request.reasoning
        if not (reasoning and self._thought and self._thought.is_thinking) or self._thought.may_be_closing:
            return
        if reasoning.budget is not None and self._generated_count >= reasoning.budget:
            ending = "\n" + (reasoning.format.closing if self._request.grammar else reasoning.format.forced_closing)
            self.forced_tokens = list(self._vocabulary.encode(ending, add_special_tokens=False))

    def _make_token(self, sample: SampledToken, text: str) -> Token:
        special_texts = self._vocabulary.special_texts
        if sample.logprob is None:
            return _shared_token(sample.token, text, sample.token in special_texts)
        top_logprobs = tuple(
            Token(token_id, self._vocabulary.token_text(token_id), token_id in special_texts, logprob)
            for token_id, logprob in sample.top_logprobs
        )
        return Token(sample.token, text, sample.token in special_texts, sample.logprob, top_logprobs)
