"""Have the images of prompts encoded beside the engine's steps, and keep their embeddings for later prompts."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from utilities.errors import RequestError, as_request_error
from utilities.kernels.batch import ROPE_AXES, GivenRows
from utilities.types import PromptImage, Request

if TYPE_CHECKING:
    from torch import Tensor

    from utilities.model.images import ImageInputs

WAIT_SECONDS = 0.02  # an engine with nothing to do but wait for an image looks for new requests this often


class ImageEncoder(Protocol):
    """Computes the embeddings of images."""

    def encode(self, image: PromptImage, cancelled: threading.Event) -> Tensor:
        """Return a row for each of the image's tokens, in fp32 on the CPU. It may raise once `cancelled` is set."""

    def grid_of(self, image: PromptImage) -> tuple[int, int] | None:
        """Return how many tokens high and wide the image is, if the model's RoPE goes by that."""


@dataclass(eq=False)
class Encoding:
    """One image's embeddings, or the promise of them."""

    key: tuple[bytes, bytes]  # the caller, and the image's digest
    rows: futures.Future[Tensor]
    cancelled: threading.Event
    holders: int = 0

    @property
    def is_ready(self) -> bool:
        return self.rows.done() and self.rows.exception() is None

    @property
    def has_failed(self) -> bool:
        return self.rows.done() and self.rows.exception() is not None


class ImageCache:
    """Encodes one image at a time on a thread of its own, and keeps the latest of those that no sequence holds.

    Only the engine's thread may call it. Callers share no entries, since a hit shows in the time that a reply takes.
    """

    def __init__(self, encoder: ImageEncoder, inputs: ImageInputs, max_kept_bytes: int) -> None:
        self.encoder = encoder
        self.inputs = inputs
        self._max_kept_bytes = max_kept_bytes
        self._held: dict[tuple[bytes, bytes], Encoding] = {}
        self._kept: OrderedDict[tuple[bytes, bytes], Encoding] = OrderedDict()  # least recently used first
        self._thread = futures.ThreadPoolExecutor(max_workers=1, thread_name_prefix="vision")

    @property
    def has_failures(self) -> bool:
        return any(each.has_failed for each in self._held.values())

    def check(self, request: Request, longest_chunk: int) -> None:
        """Raise if the engine cannot run this request's images. A step can compute `longest_chunk` tokens of it."""
        if request.images[-1].span.stop >= len(request.prompt):  # a step of one token waits for no image
            raise RequestError("A prompt with images should end with text")
        if request.adapter and request.adapter.adapts_vision:
            raise RequestError(
                "This adapter also changes the vision tower, so it takes images only once merged. Run djl-llm merge"
            )
        if not self.inputs.longest_span:
            return
        longest = max(len(image.span) for image in request.images)
        if longest > self.inputs.longest_span:
            raise RequestError(f"An image can have at most {self.inputs.longest_span} tokens, got {longest}")
        if longest > longest_chunk:
            raise RequestError(
                f"The KV cache has no room for an image of {longest} tokens. Raise option.kv_cache_tokens"
            )
        if request.scores_prompt:  # a step has too few rows of logits
            raise RequestError("This model gives no log-probabilities of a prompt that has images")

    def hold(self, caller: bytes, image: PromptImage) -> Encoding:
        """Return an image's encoding, which starts now unless the cache has it."""
        key = caller, image.digest
        encoding = self._held.get(key) or self._kept.pop(key, None)
        if encoding is None:
            cancelled = threading.Event()
            encoding = Encoding(key, self._thread.submit(self.encoder.encode, image, cancelled), cancelled)
        encoding.holders += 1
        self._held[key] = encoding
        return encoding

    def release(self, encoding: Encoding) -> None:
        """Let go of an encoding. With its last holder it is kept, or cancelled if it is not finished.

        The latest is kept whatever its size, since the largest images are those that take longest to encode again.
        """
        encoding.holders -= 1
        if encoding.holders:
            return
        del self._held[encoding.key]
        if not (encoding.is_ready and self._max_kept_bytes):
            encoding.cancelled.set()
            return
        self._kept[encoding.key] = encoding
        kept_bytes = sum(each.rows.result().nbytes for each in self._kept.values())
        while kept_bytes > self._max_kept_bytes and len(self._kept) > 1:
            kept_bytes -= self._kept.popitem(last=False)[1].rows.result().nbytes

    def wait(self) -> None:
        """Wait briefly for an image that is being encoded, if there is one."""
        unfinished = [each.rows for each in self._held.values() if not each.rows.done()]
        futures.wait(unfinished, WAIT_SECONDS, futures.FIRST_COMPLETED)

    def close(self) -> None:
        """Stop encoding. The engine must have stopped."""
        for encoding in self._held.values():
            encoding.cancelled.set()
        self._thread.shutdown(wait=False)  # a finalizer may call this on any thread, the encoding one too


class ImageRows:
    """The embeddings of the images of one sequence, or of all the beams of one search.

    An image is asked for only when a chunk is about to compute its tokens, so one whose pages are in the prefix cache
    is never encoded. It is held until the sequence has passed it. Beams hold it for good, since a child may go back.
    """

    def __init__(self, cache: ImageCache, images: Sequence[PromptImage], caller: bytes, forks: bool) -> None:
        self.placeholder = cache.inputs.placeholder
        self._cache = cache
        self._images = images
        self.spans = [image.span for image in images] if cache.inputs.longest_span else []  # as in `BatchEntry`
        self._caller = caller
        self._forks = forks
        self._held: dict[PromptImage, Encoding] = {}
        self._rope_offsets = _rope_offsets(self._images, cache.encoder)

    @property
    def error(self) -> RequestError | None:
        """Why one of the images could not be encoded, if that is so."""
        failed = (each.rows.exception() for each in self._held.values() if each.has_failed)
        return next(
            (as_request_error(error, "An image failed") for error in failed if isinstance(error, Exception)), None
        )

    def ready_until(self, start: int, end: int) -> int:
        """Ask for the images at these positions, and return how far a step can go with those that are encoded."""
        wanted = [image for image in self._images if image.span.start < end and start < image.span.stop]
        for image in wanted:
            if image not in self._held:
                self._held[image] = self._cache.hold(self._caller, image)
        return next((max(image.span.start, start) for image in wanted if not self._held[image].is_ready), end)

    def take(self, start: int, end: int) -> list[GivenRows]:
        """Return the embeddings at these positions, and let go of the images that end there."""
        given = []
        for image, encoding in list(self._held.items()):
            first, last = np.searchsorted(image.positions, [start, end])
            for run in _consecutive_runs(image.positions, first, last):
                given.append(GivenRows(image.positions[run.start] - start, encoding.rows.result()[run]))
            if image.span.stop <= end and not self._forks:
                self._cache.release(self._held.pop(image))
        return given

    def rope_offsets(self, start: int, end: int) -> NDArray[np.int32] | None:
        """Return M-RoPE's offsets at these positions, if the model has it."""
        return None if self._rope_offsets is None else self._rope_offsets.take(range(start, end), 0, mode="clip")

    def release(self) -> None:
        while self._held:
            self._cache.release(self._held.popitem()[1])


def _consecutive_runs(positions: tuple[int, ...], first: int, last: int) -> list[slice]:
    """Cut the indices from `first` up to `last` wherever the positions have a gap."""
    starts = [index for index in range(first, last) if index == first or positions[index] > positions[index - 1] + 1]
    return [slice(*bounds) for bounds in pairwise([*starts, last])]


def _rope_offsets(images: Sequence[PromptImage], encoder: ImageEncoder) -> NDArray[np.int32] | None:
    """Return what M-RoPE adds to each position, up to the first after the images. Later ones have the same as that.

    An image's tokens are all at one time, and are counted from there down its rows and along its columns. The text
    after it goes on from the largest of those.
    """
    offsets = np.zeros((images[-1].span.stop + 1, ROPE_AXES), np.int32)
    for image in images:
        if (grid := encoder.grid_of(image)) is None:
            return None
        span = image.span
        offsets[span.start : span.stop] += np.argwhere(np.ones((1, *grid))) - np.arange(len(span))[:, None]
        offsets[span.stop :] += max(grid) - len(span)
    return offsets
