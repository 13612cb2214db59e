"""From one request's picks to its events: detokenize, and check the stops."""

from __future__ import annotations

import time

from utilities.engine.sampling.state import SampledToken
from utilities.stopping_criteria import StopStrings, finish_by_token
from utilities.text.detokenizer import Detokenizer
from utilities.text.tokenizer import Vocabulary
from utilities.types import FinishReason, Generated, Request, Token


class OutputProcessor:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._arrival = time.monotonic()
        self._detokenizer = Detokenizer(vocabulary.backend, request.prompt, request.skip_special_tokens)
        self._stop_strings = StopStrings(request.stopping.stop_strings, request.stopping.keep_stop_string)
        self._awaited = request.stopping.stop_strings + (request.grammar.markers if request.grammar else ())
        self._generated = 0
        self._prompt_tokens: list[Token] = []
        if request.scores_prompt:
            self._prompt_detokenizer = Detokenizer(vocabulary.backend, (), skip_special_tokens=False)
            self.note_prompt(SampledToken(request.prompt[0]))

    def note_prompt(self, pick: SampledToken) -> None:
        self._prompt_tokens.append(self._describe(pick, self._prompt_detokenizer.feed(pick.token)))

    def write(self, pick: SampledToken, cached: int) -> Generated:
        seconds = time.monotonic() - self._arrival
        reason = finish_by_token(self._request.stopping, pick.token, self._generated + 1, seconds)
        return self.write_as(pick, reason, cached)

    def write_as(self, pick: SampledToken, reason: FinishReason | None, cached: int) -> Generated:
        """A stop string may still end it, whatever `reason` is."""
        request, token_id = self._request, pick.token
        self._generated += 1
        hidden = reason == "eos_token" and request.skip_special_tokens
        piece = "" if hidden else self._detokenizer.feed(token_id) + self._skipped_but_awaited(token_id)
        if reason:
            piece += self._detokenizer.flush()
        text, stopped = self._stop_strings.feed(piece, armed=self._generated >= request.stopping.min_new_tokens)
        if stopped:
            reason = "stop_sequence"
        elif reason:
            text += self._stop_strings.flush()
        token = self._describe(pick, text)
        if self._generated > 1:
            return Generated(request, token, reason)
        return Generated(request, token, reason, tuple(self._prompt_tokens), cached)

    def _skipped_but_awaited(self, token_id: int) -> str:
        """A special token that a stop string or a tool call names is text here. Otherwise neither could match."""
        text = self._vocabulary.special_texts.get(token_id, "") if self._request.skip_special_tokens else ""
        return text if text and any(text in awaited for awaited in self._awaited) else ""

    def _describe(self, pick: SampledToken, text: str) -> Token:
        special, spell = self._vocabulary.special_texts, self._vocabulary.spell
        top_logprobs = tuple(
            Token(other, spell(other), other in special, logprob) for other, logprob in pick.top_logprobs
        )
        return Token(pick.token, text, pick.token in special, pick.logprob, top_logprobs)
