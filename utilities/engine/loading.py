"""From a spec and its weights to a running engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from utilities.engine.capacity import Memory, plan_capacity
from utilities.engine.engine import Engine
from utilities.engine.runner import DecoderRunner
from utilities.errors import LoadError
from utilities.kernels.interface import Backend, dtype_name
from utilities.model.assembly import assemble_decoder
from utilities.model.selection import select_backend
from utilities.model.spec import DecoderSpec
from utilities.model.vocabulary import Vocabulary
from utilities.model.weights import Weights, weight_bytes
from utilities.settings import Settings


def load_engine(
    settings: Settings, spec: DecoderSpec, weights: Weights, vocabulary: Vocabulary
) -> tuple[Engine, Backend]:
    with _out_of_memory("checking the back end. Stop what else is using the card, or choose another"):
        backend = select_backend(settings, spec, weights.dtype).backend
    with _out_of_memory(f"loading the weights. {weights_remedy(spec, backend.dtype)}"):
        decoder = assemble_decoder(weights, spec, backend)
    capacity = plan_capacity(settings, spec, backend, Memory.of(backend.device))
    with _out_of_memory(
        "setting up the KV cache and the graphs. Lower option.gpu_memory_utilization, option.kv_cache_tokens or "
        "option.max_rolling_batch_size"
    ):
        runner = DecoderRunner(decoder, backend, capacity)
    return Engine(runner, vocabulary, capacity, settings.request_timeout), backend


def weights_remedy(spec: DecoderSpec, dtype: torch.dtype) -> str:
    remedy = (
        "Lower option.dtype to fp16 or bf16"
        if dtype == torch.float32
        else "Free some memory, or use a device with more"
    )
    return f"They take {weight_bytes(spec, dtype) / 1e9:.1f} GB in {dtype_name(dtype)}. {remedy}"


@contextmanager
def _out_of_memory(explanation: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LoadError(f"The GPU ran out of memory while {explanation}") from error
