"""One contender in a process of its own, so that its memory is its own. Run as an executor's tasks."""

from __future__ import annotations

import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from handlers.bench.workloads import Job, Timing

if TYPE_CHECKING:
    from handlers.bench.contenders import EngineContender, TransformersContender

_contender: EngineContender | TransformersContender


@dataclass(frozen=True)
class Loaded:
    description: str
    device: str
    context: int
    vocab_size: int
    weight_bytes: int
    imports_bytes: int
    loading_peak_bytes: int


def load(properties: Mapping[str, str], peer_device: str | None = None) -> Loaded:
    """Our engine, or transformers on `peer_device`."""
    global _contender
    # Here, so that the parent process never imports torch.
    from handlers.bench.contenders import EngineContender, TransformersContender
    from handlers.families import import_families

    import_families()  # imports them
    imports_bytes = psutil.Process().memory_info().rss
    _contender = loaded = (
        TransformersContender.load(properties, peer_device) if peer_device else EngineContender.load(properties)
    )
    return Loaded(
        loaded.description,
        loaded.device,
        loaded.context,
        loaded.vocab_size,
        loaded.weight_bytes,
        imports_bytes,
        peak_bytes(),
    )


def run(jobs: Sequence[Job], in_flight: int) -> Timing:
    return _contender.run(jobs, in_flight)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
