"""What happens to one request's logits: sample, detokenize, check the stops."""

from __future__ import annotations

import time

from utilities.engine.detokenizer import Detokenizer
from utilities.engine.sampling import Sampler, log_probabilities
from utilities.engine.sequence import Sequence
from utilities.generation import Generated, Request, Token
from utilities.kernels.interface import Logits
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

    def advance(self, logits: Logits) -> Generated:
        request, tokens = self.request, self.sequence.tokens
        token_id = self._sampler.sample(logits, tokens)
        tokens.append(token_id)
        generated = len(tokens) - len(request.prompt)
        reason = finish_by_token(request.stopping, token_id, generated, time.monotonic() - self.arrival)

        hidden = reason == "eos_token" and request.skip_special_tokens
        piece = "" if hidden else self._detokenizer.feed(token_id)
        if reason:
            piece += self._detokenizer.flush()
        text, stopped = self._stop_strings.feed(piece, armed=generated >= request.stopping.min_new_tokens)
        if stopped:
            reason = "stop_sequence"
        elif reason:
            text += self._stop_strings.flush()
        return Generated(request, self._describe(token_id, text, logits), reason)

    def _describe(self, token_id: int, text: str, logits: Logits) -> Token:
        special = self._vocabulary.special_ids
        if self.request.logprobs is None:
            return Token(token_id, text, token_id in special)
        logprob, ranked = log_probabilities(logits, token_id, self.request.logprobs)
        decode = self._vocabulary.backend.decode
        likeliest = tuple(
            Token(other, decode([other], skip_special_tokens=False), other in special, other_logprob)
            for other, other_logprob in ranked
        )
        return Token(token_id, text, token_id in special, logprob, likeliest)
