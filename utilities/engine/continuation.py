"""One request's progress: ask for a token, detokenize it, check the stops."""

from __future__ import annotations

import time

from utilities.engine.detokenizer import Detokenizer
from utilities.engine.sampling import Pick, Question, Sampler
from utilities.engine.sequence import Sequence
from utilities.generation import Generated, Request, Token
from utilities.model.vocabulary import Vocabulary
from utilities.stopping_criteria import StopStrings, finish_by_token


class Continuation:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.sequence = Sequence(list(request.prompt))
        self.arrival = time.monotonic()
        self._vocabulary = vocabulary
        self._sampler = Sampler(request)
        self._detokenizer = Detokenizer(vocabulary.backend, request.prompt, request.skip_special_tokens)
        self._stop_strings = StopStrings(request.stopping.stop_strings, request.stopping.keep_stop_string)

    def question(self) -> Question:
        return self._sampler.question(self.sequence.tokens)

    def advance(self, pick: Pick) -> Generated:
        request, tokens, token_id = self.request, self.sequence.tokens, pick.token
        tokens.append(token_id)
        generated = len(tokens) - len(request.prompt)
        reason = finish_by_token(request.stopping, token_id, generated, time.monotonic() - self.arrival)

        hidden = reason == "eos_token" and request.skip_special_tokens
        piece = "" if hidden else self._detokenizer.feed(token_id) + self._skipped_but_awaited(token_id)
        if reason:
            piece += self._detokenizer.flush()
        text, stopped = self._stop_strings.feed(piece, armed=generated >= request.stopping.min_new_tokens)
        if stopped:
            reason = "stop_sequence"
        elif reason:
            text += self._stop_strings.flush()
        return Generated(request, self._describe(pick, text), reason)

    def _skipped_but_awaited(self, token_id: int) -> str:
        """A special token that a stop string names is text for this request. Otherwise the stop could never match."""
        text = self._vocabulary.special_texts.get(token_id, "") if self.request.skip_special_tokens else ""
        return text if any(text in stop for stop in self.request.stopping.stop_strings) else ""

    def _describe(self, pick: Pick, text: str) -> Token:
        special, decode = self._vocabulary.special_texts, self._vocabulary.backend.decode
        likeliest = tuple(
            Token(other, decode([other], skip_special_tokens=False), other in special, logprob)
            for other, logprob in pick.likeliest
        )
        return Token(pick.token, text, pick.token in special, pick.logprob, likeliest)
