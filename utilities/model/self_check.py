"""Prove a back end on this card before trusting it: a few steps of a small random model, against the reference."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from utilities.errors import UnavailableError
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.interface import Backend, LoraWeights
from utilities.kernels.reference import TorchBackend
from utilities.model.decoder import LORA_SLOTS
from utilities.model.loading import assemble_decoder
from utilities.model.spec import DecoderSpec
from utilities.model.weights import RandomWeights
from utilities.quantization.formats import Projection

VOCABULARY = 128
PAGES = ([4, 1, 3], [0, 5], [2])
# Each step's (start, end) per sequence: fresh prompts; a decode, a chunk and a prompt together; a padded decode.
# The last sequence has an adapter.
STEPS = ([(0, 70), (0, 9)], [(70, 71), (9, 40), (0, 5)], [(71, 72), (40, 41), (5, 6)])
LIMITS = StepLimits(tokens=80, sequences=4, pages=6)
ALLOWED_ERROR_RATIO = 4
ERROR_FLOOR = 1e-3


def check_backend(backend: Backend, spec: DecoderSpec) -> None:
    """It may stray from fp32 only a few times as far as torch's own arithmetic does in the same type."""
    # The kernels are specialised on the heads and the hidden size, so those stay the model's own.
    small = replace(spec, layers=2, vocab_size=VOCABULARY, mlp_size=256, max_positions=128)
    exact = _logits(TorchBackend(backend.device, backend.dtype, compute_dtype=torch.float32), small)
    usual = _error(_logits(TorchBackend(backend.device, backend.dtype, compute_dtype=backend.dtype), small), exact)
    error, allowed = _error(_logits(backend, small), exact), ALLOWED_ERROR_RATIO * usual + ERROR_FLOOR
    if not error <= allowed:  # NaN fails too
        raise UnavailableError(
            f"it failed the self-check against torch, with a relative error of {error:.2g} where {allowed:.2g} is "
            "allowed. Check that torch, Triton and flash-attn were built for each other"
        )


def _logits(backend: Backend, spec: DecoderSpec) -> torch.Tensor:
    decoder = assemble_decoder(RandomWeights(spec, backend.dtype, backend.device), spec, backend)
    cache = backend.new_cache(spec.layers, spec.attention, LIMITS.pages)
    step = backend.compile(partial(decoder.forward, cache=cache), LIMITS)
    adapters, rows = [None, None, backend.load_adapter(_random_adapter(spec))], []
    for ranges in STEPS:
        pieces = [
            BatchEntry([position * 37 % VOCABULARY for position in range(start, end)], start, pages, 1, adapter)
            for (start, end), pages, adapter in zip(ranges, PAGES, adapters, strict=False)
        ]
        rows.append(step(Batch.of(pieces)).to("cpu", torch.float32, copy=True))
    return torch.cat(rows)


def _random_adapter(spec: DecoderSpec) -> list[LoraWeights | None]:
    """On the first layer's QKV alone."""
    generator, shapes = torch.Generator().manual_seed(0), [(8, spec.hidden_size), (sum(spec.qkv_widths), 8)]
    down, up = (torch.randn(shape, generator=generator) * shape[1] ** -0.5 for shape in shapes)
    return [LoraWeights(Projection(down), Projection(up)), *[None] * (spec.layers * len(LORA_SLOTS) - 1)]


def _error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return float(((actual - exact).norm(dim=1) / exact.norm(dim=1)).max())
