"""The process in which trial.py has grammars compiled. The system ends it when one takes too much."""

from __future__ import annotations

import json
import resource
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

MAX_CPU_SECONDS = 2
MAX_MEMORY_BYTES = 160 << 20
MAX_REASON_LENGTH = 300


def new_matcher(index: LLTokenizer, source: str) -> LLMatcher:
    return LLMatcher(index, source, log_level=0, limits=LLParserLimits(verbose_errors=False))


def describe_error(matcher: LLMatcher) -> str:
    """Return the start of a matcher's error, or "" if it has none."""
    return matcher.get_error().partition("\n")[0][:MAX_REASON_LENGTH]


class ByteTokenizer:
    """Has what compiling reads of a model's tokenizer: its size and its special tokens. The rest are single bytes."""

    bos_token_id = None

    def __init__(self, size: int, special_tokens: Mapping[int, str]) -> None:
        self.special_token_ids = list(special_tokens)
        self.tokens = [special_tokens.get(token_id, "").encode() for token_id in range(size)]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self.eos_token_id = min(special_tokens, default=0)
        self._first_byte = size

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def main() -> None:
    """Read the vocabulary and then each grammar as a line of JSON, and answer each with a line that has its error."""
    size, special_tokens = json.loads(sys.stdin.readline())
    index = LLTokenizer(TokenizerWrapper(ByteTokenizer(size, dict(special_tokens))), slices=[])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    print(json.dumps(""), flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # it counts the processor's time, whatever the load
        print(json.dumps(describe_error(new_matcher(index, json.loads(line)))), flush=True)
