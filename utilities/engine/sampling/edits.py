"""Biases, penalties and bans, as the `Edits` that a sampling kernel applies. They follow transformers.

Each is brought up to date by the new token alone, and what depends only on the request is shared by its sequences.
"""

from __future__ import annotations

import copy
import secrets
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from utilities.kernels.sampling import NO_EDITS, Edits
from utilities.types import Request

PRIME = 2**127 - 1
HASH_BASE = secrets.randbelow(PRIME)  # no client can know it, so none can make two n-grams collide


def bias_edits(biases: Mapping[int, float]) -> Edits:
    edits = np.ones((len(biases), 3), np.float32)
    edits[:, 0] = list(biases)
    edits[:, 2] = list(biases.values())
    return edits


def pack_bans(tokens: Iterable[int]) -> bytes:
    """Return the bytes of the edits that ban these tokens. In this form they are quick to join."""
    return b"".join(struct.pack("3f", token, 1, -np.inf) for token in tokens)


def unpack_bans(packed: bytes) -> Edits:
    return np.frombuffer(packed, np.float32).reshape(-1, 3) if packed else NO_EDITS


class Penalties:
    """One sequence's repetition penalty, which counts the prompt, and its presence and frequency penalties."""

    def __init__(self, request: Request) -> None:
        self._sampling = request.sampling
        seen: list[int] = []
        if request.sampling.repetition_penalty != 1:
            seen = request.group.share("distinct tokens", lambda: list(set(request.prompt)), request.prompt)
        self._lines = dict(zip(seen, range(len(seen)), strict=True))  # each token's place in the table
        self._counts: dict[int, int] = {}
        self._table = np.zeros((2 * len(seen) + 64, 3), np.float32)
        self._table[: len(seen), 0] = seen
        self._table[:, 1] = request.sampling.repetition_penalty
        self.edits: Edits = self._table[: len(seen)]

    def add(self, token: int) -> None:
        """Count a generated token."""
        line = self._lines.get(token)
        if line is None:
            line = self._lines[token] = len(self._lines)
            if line == len(self._table):
                self._table = np.concatenate([self._table, self._table])
            self._table[line, 0] = token
            self.edits = self._table[: line + 1]
        sampling = self._sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            self._table[line, 2] = -sampling.presence_penalty - sampling.frequency_penalty * count

    def copy(self) -> Penalties:
        other = copy.copy(self)
        other._lines, other._counts, other._table = self._lines.copy(), self._counts.copy(), self._table.copy()
        other.edits = other._table[: len(self._lines)]
        return other


class NgramBans:
    """Bans each token that would repeat an n-gram. It knows the last n - 1 tokens by a rolling hash."""

    def __init__(self, size: int) -> None:
        self._prefix_length = size - 1
        self._leaving_factor = pow(HASH_BASE, size - 1, PRIME)
        self._hash = 0
        # The bans that follow each prefix: from the prompt, which copies share, and from the generated tokens.
        self._in_prompt: Mapping[int, bytes] = {}
        self._in_reply: dict[int, bytes] = {}

    @classmethod
    def after_prompt(cls, request: Request) -> NgramBans:
        index_prompt = partial(cls._index_prompt, request.prompt, request.sampling.no_repeat_ngram_size)
        return request.group.share("n-grams", index_prompt, request.prompt).copy()

    @classmethod
    def _index_prompt(cls, prompt: Sequence[int], size: int) -> NgramBans:
        bans = cls(size)
        endings: defaultdict[int, set[int]] = defaultdict(set)
        for position, token in enumerate(prompt):
            if position >= bans._prefix_length:
                endings[bans._hash].add(token)
            bans._roll(prompt, position)
        bans._in_prompt = {prefix: pack_bans(tokens) for prefix, tokens in endings.items()}
        return bans

    @property
    def bans(self) -> bytes:
        return self._in_prompt.get(self._hash, b"") + self._in_reply.get(self._hash, b"")

    def add(self, tokens: Sequence[int], position: int) -> None:
        """Count the generated token at this position."""
        if position >= self._prefix_length:
            self._in_reply[self._hash] = self._in_reply.get(self._hash, b"") + pack_bans([tokens[position]])
        self._roll(tokens, position)

    def copy(self) -> NgramBans:
        other = copy.copy(self)
        other._in_reply = self._in_reply.copy()
        return other

    def _roll(self, tokens: Sequence[int], position: int) -> None:
        start = position - self._prefix_length
        leaving = tokens[start] + 1 if start >= 0 else 0
        self._hash = (self._hash * HASH_BASE + tokens[position] + 1 - leaving * self._leaving_factor) % PRIME


class BadWords:
    """Bans each token that would complete one of some runs of generated tokens."""

    def __init__(self, sequences: Iterable[tuple[int, ...]]) -> None:
        self._always = b""
        self._by_previous_token: defaultdict[int, list[tuple[list[int], bytes]]] = defaultdict(list)
        self.max_prefix_length = 0
        for *prefix, last in sequences:
            self.max_prefix_length = max(self.max_prefix_length, len(prefix))
            if prefix:
                self._by_previous_token[prefix[-1]].append((prefix, pack_bans([last])))
            else:
                self._always += pack_bans([last])

    def bans(self, recent: list[int]) -> bytes:
        """Return the bans that follow the last `max_prefix_length` generated tokens."""
        candidates = self._by_previous_token.get(recent[-1], ()) if recent else ()
        return self._always + b"".join(ban for prefix, ban in candidates if recent[-len(prefix) :] == prefix)
