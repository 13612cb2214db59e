"""What a load gives to the service that generates text, whichever code runs the model."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from utilities.engine.capacity import Capacity
from utilities.engine.draft_model import DraftModel
from utilities.engine.runners.interface import Runner
from utilities.errors import RequestError
from utilities.fallback.model import TransformersModel
from utilities.kernels.interface import Backend
from utilities.lora.registry import LoadedAdapter


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to serve, and what the service needs to know about it."""

    runner: Runner
    capacity: Capacity
    backend: Backend | TransformersModel
    vocab_size: int
    load_adapter: Callable[[Path], LoadedAdapter]
    decoder_start: tuple[int, ...] = ()  # the decoder's first tokens, for an encoder-decoder model
    failure: Future[RequestError] = field(default_factory=Future)  # done once the model can never run another step
    close: Callable[[], None] = lambda: None
    mtp_head: DraftModel | None = None
