"""Refuse a model that does not fit in memory, and say what to change."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from utilities.engine.capacity import Memory
from utilities.errors import DoesNotFitError
from utilities.kernels.interface import Backend
from utilities.model.loading import weight_type
from utilities.model.parameters import weight_bytes
from utilities.model.spec import DecoderSpec

LARGEST_STEP = (
    "trying the largest step. Lower option.max_model_len, option.max_rolling_batch_size or "
    "option.max_rolling_batch_prefill_tokens"
)


def check_weights_fit(size: int, device: torch.device, remedy: str) -> None:
    """Raise if the weights cannot fit. On a CPU, loading them would have the process killed without a word."""
    free = Memory.of(device).free
    if size > free:
        raise DoesNotFitError(f"The weights do not fit in the {max(free, 0) / 1e9:.1f} GB of free memory. {remedy}")


def weights_remedy(spec: DecoderSpec, backend: Backend) -> str:
    """Return the advice for weights that do not fit in memory."""
    if backend.dtype == torch.float32 and spec.quantization is None:
        remedy = "Lower option.dtype to fp16 or bf16"
    elif spec.quantization is None:
        remedy = "Set option.quantize, raise option.tensor_parallel_degree, or set option.device_map=auto"
    else:
        remedy = "Raise option.tensor_parallel_degree, or set option.device_map=auto"
    gigabytes = weight_bytes(spec, backend.float_weight_bytes) / 1e9
    return f"They take {gigabytes:.1f} GB in {weight_type(spec, backend.dtype)}. {remedy}"


@contextmanager
def explain_out_of_memory(activity_and_remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DoesNotFitError(f"The GPU ran out of memory while {activity_and_remedy}") from error
