"""Check a GPU back end before trusting it, by comparing a few steps of a small random model with the reference."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from utilities.engine.capacity import Footprint
from utilities.errors import UnavailableError
from utilities.kernels import reference_sampler
from utilities.kernels.batch import Batch, BatchEntry, StateAccess, StepLimits
from utilities.kernels.cache import for_each_group
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.interface import Backend, LoraWeights
from utilities.kernels.reference import TorchBackend
from utilities.kernels.sampling import EDIT_STAGES, NO_MASK, Filters, Result, SampleKernel, SamplingBatch
from utilities.model.blocks.base import Block, Mixer
from utilities.model.loading import assemble_decoder
from utilities.model.parameters import adaptable_matrices
from utilities.model.spec import DecoderSpec
from utilities.model.weights import RandomWeights
from utilities.quantization.formats import Projection

VOCAB_SIZE = 128
MLP_SIZE = 256
SAMPLER_VOCAB_SIZE = 4160  # more than one of the kernel's blocks
PAGE_TABLES = ([4, 1, 3], [0, 5], [2])  # of three sequences, the last of which has a LoRA adapter
# The (start, end) positions of each sequence in each step.
STEPS = (
    [(0, 70), (0, 9)],  # fresh prompts
    [(70, 71), (9, 50), (0, 5)],  # a decode, a later chunk and a fresh prompt together
    [(71, 72), (50, 51), (5, 6)],  # a decode step that is padded to a graph's size
    [(72, 74)],  # a few tokens, as with drafts, whose context is split between programs
)
LIMITS = StepLimits(tokens=80, sequences=4, pages=6)
ALLOWED_ERROR_RATIO = 4
ERROR_FLOOR = 1e-3


def check_backend(backend: Backend, spec: DecoderSpec, gpu: GpuInfo | None = None) -> None:
    """Raise `UnavailableError` if the back end's logits are wrong.

    The error against fp32 may be at most `ALLOWED_ERROR_RATIO` times torch's in the same dtype, plus `ERROR_FLOOR`.
    With the `gpu` that it runs Triton on, the model's own matrices are checked too.
    """
    compute_logits = partial(_compute_logits, spec=_shrink(spec))
    exact = compute_logits(TorchBackend(backend.device, backend.dtype, compute_dtype=torch.float32))
    in_torch = compute_logits(TorchBackend(backend.device, backend.dtype, compute_dtype=backend.dtype))
    allowed = ALLOWED_ERROR_RATIO * _relative_error(in_torch, exact) + ERROR_FLOOR
    error = _relative_error(compute_logits(backend), exact)
    if not error <= allowed:  # so that NaN fails too
        raise UnavailableError(
            f"it failed the self-check against torch, with a relative error of {error:.2g} where {allowed:.2g} is "
            "allowed. Check that torch, Triton and flash-attn were built for each other"
        )
    check_sampler(backend.sample, backend.device)
    if gpu:
        from utilities.loading.product_check import check_model_kernels  # here, because it imports Triton

        check_model_kernels(spec, gpu, backend.dtype)


def check_sampler(sample: SampleKernel, device: torch.device) -> None:
    """Raise `UnavailableError` unless a sampling kernel chooses the reference's tokens, with every filter in use."""
    filters = [Filters(), Filters(1.0), Filters(0.8, top_k=40, top_p=0.9), Filters(2.0, min_p=0.05, typical_p=0.7)]
    random = np.random.default_rng(0)
    logits = torch.from_numpy(random.normal(0, 3, (len(filters), SAMPLER_VOCAB_SIZE))).float()
    bans = [(token, 1, -np.inf) for token in logits.argmax(dim=1).tolist()]
    batch = SamplingBatch(
        filters=np.array(filters, np.float32),
        draws=random.random(len(filters)),
        edits=np.array(bans, np.float32),
        edit_bounds=np.arange(len(filters) * EDIT_STAGES + 1, dtype=np.int32) // EDIT_STAGES,
        masks=random.integers(0, 256, (1, SAMPLER_VOCAB_SIZE // 8), np.uint8),
        mask_numbers=np.array([NO_MASK, 0, NO_MASK, 0], np.int32),
    )
    expected = reference_sampler.sample(logits, batch)[:, Result.TOKEN]
    if not torch.equal(sample(logits.to(device), batch)[:, Result.TOKEN].cpu(), expected):
        raise UnavailableError(
            "its sampler failed the self-check. Check that torch and Triton were built for each other"
        )


def _shrink(spec: DecoderSpec) -> DecoderSpec:
    """Return a small model with one layer of each kind, and one more.

    The kernels are specialised on the heads and the hidden size, so those stay the model's own.
    """
    kinds: dict[tuple[Block, ...], int] = {}  # with each one's index in the small model
    new_index: dict[int | None, int] = {}

    def shrink(block: Block) -> Block:
        if isinstance(block, Mixer):  # a layer that it reuses has moved
            cache_from, input_from = new_index.get(block.cache_from), new_index.get(block.input_from)
            block = replace(block, cache_from=cache_from, input_from=input_from)
        return block.shrink(MLP_SIZE)

    for index, blocks in enumerate(spec.blocks):
        kind = tuple(map(shrink, blocks))
        new_index[index] = kinds.setdefault(kind, len(kinds))
    return replace(spec, layers=[*kinds, kind], vocab_size=VOCAB_SIZE, max_positions=128, mtp=None, images=None)


def _compute_logits(backend: Backend, spec: DecoderSpec) -> torch.Tensor:
    decoder = assemble_decoder(RandomWeights(spec, backend.dtype, backend.device), spec, backend)
    footprint = Footprint.of(spec, backend)
    groups, state_pages = len(footprint.windows), footprint.state_pages
    pool_pages = LIMITS.pages + len(PAGE_TABLES) * state_pages
    states = [range(LIMITS.pages + sequence, pool_pages, len(PAGE_TABLES)) for sequence in range(len(PAGE_TABLES))]
    cache = backend.new_cache(spec.caches, pool_pages)
    limits = replace(LIMITS, groups=groups, state_pages=state_pages)
    step = backend.compile(partial(decoder.forward, cache=cache), limits)
    adapters = [None, None, backend.load_adapter(_random_adapter(spec))]
    logits = []
    for ranges in STEPS:
        entries = []
        for (start, end), pages, state, adapter in zip(ranges, PAGE_TABLES, states, adapters, strict=False):
            token_ids = [position * 37 % VOCAB_SIZE for position in range(start, end)]
            access = StateAccess(state if start else (), {end - start: state})
            entry = BatchEntry(token_ids, start, for_each_group(pages, groups), 1, adapter, state=access)
            entries.append(entry._replace(spans=[range(end)]) if spec.is_bidirectional else entry)
        logits.append(step(Batch.of(entries)).to("cpu", torch.float32, copy=True))
    return torch.cat(logits)


def _random_adapter(spec: DecoderSpec) -> list[LoraWeights | None]:
    """Return an adapter that changes only the first matrix."""
    generator = torch.Generator().manual_seed(0)

    def random_projection(outputs: int, inputs: int) -> Projection:
        return Projection(torch.randn(outputs, inputs, generator=generator) * inputs**-0.5)

    matrices = adaptable_matrices(spec)
    outputs = sum(module.outputs.size for module in matrices[0].parts)
    lora_slots: list[LoraWeights | None] = [None] * len(matrices)
    lora_slots[0] = LoraWeights(random_projection(8, spec.hidden_size), random_projection(outputs, 8))
    return lora_slots


def _relative_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the largest relative error of any row."""
    return float(((actual - exact).norm(dim=1) / exact.norm(dim=1)).max())
