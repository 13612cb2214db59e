"""One operation at a time, on random inputs, in a form that any back end can run, check and time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import TypeAlias

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.device import (
    DEVICE,
    DTYPE,
    GPU,
    IS_CARD,
    random_tensor,
    seconds_behind_other_work,
    seconds_in_a_graph,
)
from benchmarks.gpu.results import RIGHT, WRONG, Line
from tests.support.weight_formats import random_weight
from utilities.engine.cache.pages import pages_for
from utilities.engine.sampling.sampler import pack_rows
from utilities.engine.sampling.types import SamplingRow
from utilities.kernels import reference_sampler
from utilities.kernels.batch import PAGE_TOKENS, Batch, BatchEntry, StateAccess, StepLimits
from utilities.kernels.cache import CacheLayout, CacheSpec, HeadShape, StateSpec
from utilities.kernels.gpu.backend import TritonBackend
from utilities.kernels.gpu.flash_attention import FlashAttention
from utilities.kernels.interface import (
    Activation,
    Attention,
    Backend,
    Convolution,
    ExpertWeights,
    LoraWeights,
    Norm,
    Operations,
    Rope,
    Routing,
    Scan,
)
from utilities.kernels.reference import TorchBackend
from utilities.kernels.sampling import Filters, Result, SamplingBatch
from utilities.loading.self_check import ALLOWED_ERROR_RATIO, ERROR_FLOOR
from utilities.model.positions import alibi_slopes
from utilities.quantization.formats import Projection, QuantizedTensor, Weight, WeightFormat
from utilities.quantization.rounding import quantize

Call: TypeAlias = Callable[[], Tensor]
Judge: TypeAlias = Callable[[Tensor], Line]
Kind: TypeAlias = str | WeightFormat | None  # one of the tests' `GPU_KINDS`, a format to round to, or floating point

ANY_HEADS = HeadShape(1, 1, 64)
DISTINCT_ROWS = 251  # a quantized matrix draws its rows from so many, since making them all would take seconds
ROTATED_BYTES = 200 << 20  # timed calls take turns on copies of their data that fill this, which no L2 cache holds
MAX_COPIES = 200  # enough for the smallest probe, which reads 1 MB
MAX_MIXTURE_COPIES = 8  # each has all of the experts, of which a call may read few
DRAW_TOLERANCE = 2e-4  # of the cumulative distribution, whose last bits depend on the order of its sum


class Probe:
    """An operation with its inputs."""

    nbytes = ROTATED_BYTES  # that one call reads

    def calls(self, backend: Backend) -> Iterator[Call]:
        """Yield a call of the operation, and then more that each have their own copy of what it reads."""
        raise NotImplementedError

    def baseline(self) -> Iterator[Call]:
        """Do the same for what NVIDIA's libraries or torch offer in 16 bits, if anything."""
        return iter(())

    def backend(self) -> TritonBackend:
        return TritonBackend(GPU, DTYPE, [ANY_HEADS], use_graphs=False)

    def judge(self) -> Judge:
        """Return what says if a result is right. As in the self-check, it may err a few times as much as torch does.

        That goes for its worst element, which a row's mean would hide, and for its worst row, since in bf16 one
        element's allowance is so wide that a few percent of noise on all of them would pass.
        """
        references = (TorchBackend(DEVICE, DTYPE, compute_dtype) for compute_dtype in (torch.float32, DTYPE))
        with sdpa_kernel(SDPBackend.MATH):  # cuDNN would plan anew for each length
            exact, in_torch = (self.first_call(reference)() for reference in references)
        scale = exact.square().mean(1, keepdim=True).sqrt()

        def worst_element_and_row(result: Tensor) -> tuple[float, float]:
            errors = (result - exact).abs() / scale
            return float(errors.max()), float(errors.square().mean(1).sqrt().max())

        allowed = [ALLOWED_ERROR_RATIO * error + ERROR_FLOOR for error in worst_element_and_row(in_torch)]

        def judge(result: Tensor) -> Line:
            by_element, by_row = map(verdict, worst_element_and_row(result), allowed)
            return by_element if by_element["status"] == WRONG else by_row

        return judge

    def first_call(self, backend: Backend) -> Call:
        torch.manual_seed(0)  # so that every back end gets the same inputs
        return next(self.calls(backend))

    def copies(self, calls: Iterator[Call]) -> list[Call]:
        torch.manual_seed(0)
        return list(islice(calls, min(math.ceil(ROTATED_BYTES / self.nbytes), MAX_COPIES) if IS_CARD else 1))

    def seconds(self, calls: Sequence[Call]) -> float:
        return seconds_in_a_graph(calls)


def verdict(error: float, allowed: float) -> Line:
    status = RIGHT if error <= allowed else WRONG  # so that NaN is wrong
    return {"status": status, "error": error if math.isfinite(error) else None, "allowed": allowed}


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Have torch fill new tensors with NaN. An output that is left unwritten might else hold the last right result."""
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode("default")


def operations_on(backend: Backend, entries: Sequence[BatchEntry], state_pages: int = 0) -> Operations:
    """Return the back end's operations for a step of these entries, to be called one by one."""
    steps: list[Operations] = []

    def forward(ops: Operations) -> Tensor:
        steps.append(ops)
        return torch.zeros(1, 1, device=DEVICE)

    tokens, pages = sum(len(entry.token_ids) for entry in entries), sum(len(entry.pages) for entry in entries)
    backend.compile(forward, StepLimits(tokens, len(entries), pages, state_pages=state_pages))(Batch.of(entries))
    steps[-1].entries = entries  # to keep their adapters alive, of which the device has only the addresses
    return steps[-1]


def one_prompt(rows: int) -> list[BatchEntry]:
    return [BatchEntry([0] * rows, 0, range(pages_for(rows)), sampled=1)]


def finished(ops: Operations, operation: Callable[..., object], *arguments: object, **options: object) -> Call:
    """Return a call that gives a tensor, where an operation may leave some of its work to the next one."""
    return lambda: ops.call_torch(lambda rows: rows, operation(*arguments, **options))


def activations(backend: Backend, *shape: int, deviation: float = 1.0) -> Tensor:
    return random_tensor(*shape, deviation=deviation).to(backend.cache_dtype)


def random_matrix(kind: Kind, outputs: int, inputs: int) -> Weight:
    """Return a matrix on the device whose outputs have a variance near 1."""
    if kind is None:
        return random_tensor(outputs, inputs, deviation=inputs**-0.5)
    return _distinct_rows(kind, inputs)[torch.randint(DISTINCT_ROWS, [outputs], device=DEVICE)]


def _least_bytes(kind: Kind, weights: int) -> int:
    """Return the size of so many weights, as if every quantized kind had 4 bits."""
    return weights * DTYPE.itemsize if kind is None else weights // 2


@cache
def _distinct_rows(kind: str | WeightFormat, inputs: int) -> QuantizedTensor:
    with torch.random.fork_rng(devices=[]):  # or only the first back end's later inputs would follow these
        if isinstance(kind, str):
            return random_weight(kind, DISTINCT_ROWS, inputs, DEVICE)
        return quantize(torch.randn(DISTINCT_ROWS, inputs) * inputs**-0.5, kind, DEVICE)


@dataclass
class Product(Probe):
    """A linear layer. With `rank`, each row is a sequence of its own, and all but the last have one of two adapters."""

    kind: Kind
    rows: int
    outputs: int
    inputs: int
    activation: Activation = "none"  # with one, half of the outputs are a gate
    has_bias: bool = False
    rank: int = 0

    @property
    def nbytes(self) -> int:
        return _least_bytes(self.kind, self.outputs * self.inputs)

    def calls(self, backend: Backend) -> Iterator[Call]:
        x, entries = activations(backend, self.rows, self.inputs), one_prompt(self.rows)
        if self.rank:
            adapters = [backend.load_adapter([self._lora(rank)]) for rank in (self.rank, self.rank // 2 + 1)]
            by_row = [adapters[2 * row // self.rows] for row in range(max(self.rows - 1, 1))] + [None]
            entries = [BatchEntry([0], 0, [0], 1, adapter) for adapter in by_row[: self.rows]]
        ops, parts = operations_on(backend, entries), 1 if self.activation == "none" else 2
        while True:
            matrix = backend.load_matrix(*(self._projection(self.outputs // parts) for _ in range(parts)))
            yield finished(ops, ops.linear, x, matrix, activation=self.activation, lora_slot=0 if self.rank else None)

    def baseline(self) -> Iterator[Call]:
        x = random_tensor(self.rows, self.inputs)
        while True:
            yield partial(functional.linear, x, random_matrix(None, self.outputs, self.inputs))

    def _projection(self, outputs: int) -> Projection:
        bias = random_tensor(outputs) if self.has_bias else None
        return Projection(random_matrix(self.kind, outputs, self.inputs), bias)

    def _lora(self, rank: int) -> LoraWeights:
        shapes = [(rank, self.inputs), (self.outputs, rank)]
        return LoraWeights(*(Projection(random_matrix(None, *shape)) for shape in shapes))


@dataclass
class Mixture(Probe):
    """A mixture of experts. The router's logits are exact and all differ, so that rounding cannot change a choice."""

    kind: Kind
    rows: int
    hidden: int
    mlp_size: int
    routing: Routing

    def calls(self, backend: Backend) -> Iterator[Call]:
        count, routing = self.routing.experts, self.routing
        x, routed = (activations(backend, self.rows, self.hidden) for _ in range(2))
        routed[:, :count] = (torch.rand(self.rows, count).argsort() - count // 2) / 32
        if routing.sigmoid:
            routing = replace(routing, choice_bias=torch.rand(count).to(DEVICE) / 4)
        ops, router = operations_on(backend, one_prompt(self.rows)), Projection(torch.eye(count, self.hidden))
        shapes = [(self.mlp_size, self.hidden), (self.mlp_size, self.hidden), (self.hidden, self.mlp_size)]
        while True:
            experts = (
                ExpertWeights(*(Projection(random_matrix(self.kind, *shape)) for shape in shapes)) for _ in range(count)
            )
            matrices = backend.load_experts(router, experts)
            yield finished(ops, ops.experts, x, matrices, routing, activation="silu", router_input=routed)

    @property
    def nbytes(self) -> int:
        in_use = min(self.rows * self.routing.top_k, self.routing.experts)
        read = _least_bytes(self.kind, 3 * in_use * self.hidden * self.mlp_size)
        return max(read, ROTATED_BYTES // MAX_MIXTURE_COPIES)


@dataclass
class Attending(Probe):
    """Attention over scattered pages, in a cache whose other slots hold NaN."""

    attention: Attention
    sequences: Sequence[tuple[int, int]]  # how many tokens each has in the cache, and how many in the step
    has_alibi: bool = False  # and otherwise RoPE
    has_sinks: bool = False
    unused_pages: int = 0  # come first in the Triton back end's cache
    flash: FlashAttention | None = None

    @property
    def nbytes(self) -> int:
        return 2 * sum(map(sum, self.sequences)) * self.attention.kv_width * DTYPE.itemsize

    def backend(self) -> TritonBackend:
        return TritonBackend(GPU, DTYPE, [self.attention], self.flash, use_graphs=False)

    def calls(self, backend: Backend) -> Iterator[Call]:
        shape, page_counts = self.attention, [pages_for(sum(each)) for each in self.sequences]
        first_page = self.unused_pages if isinstance(backend, TritonBackend) else 0
        tables = (first_page + torch.randperm(sum(page_counts))).split(page_counts)
        entries, slots = [], []
        for (cached, tokens), pages in zip(self.sequences, tables, strict=True):
            entries.append(BatchEntry([0] * tokens, cached, pages.tolist(), sampled=1))
            slots.append((pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()[:cached])
        ops, written = operations_on(backend, entries), torch.cat(slots).to(DEVICE)
        widths, rows = [shape.query_width, shape.kv_width, shape.kv_width], sum(each[1] for each in self.sequences)
        qkv = ops.split(activations(backend, rows, sum(widths), deviation=1.5), widths)
        attention = replace(
            shape,
            slopes=alibi_slopes(shape.heads, 8).to(DEVICE) if self.has_alibi else None,
            sinks=3 + random_tensor(shape.heads).float() if self.has_sinks else None,
        )
        rotation = None if self.has_alibi else ops.rotation(Rope(torch.logspace(0, -5, shape.head_dim // 2).to(DEVICE)))
        while True:
            (cache,) = backend.new_cache([shape.cache], first_page + sum(page_counts))
            for half in cache.tensor:
                half[first_page * PAGE_TOKENS :] = math.nan
                half[written] = activations(backend, len(written), shape.kv_heads, shape.head_dim, deviation=1.5)
            yield finished(ops, ops.attend, *qkv, rotation, cache, attention)

    def baseline(self) -> Iterator[Call]:
        """SDPA on dense keys, where all sequences are alike. It neither rotates nor stores them, as ours does."""
        if len(set(self.sequences)) > 1:
            return
        shape, (cached, tokens) = self.attention, self.sequences[0]
        sizes = {"sequence": len(self.sequences), "dim": shape.head_dim}

        def dense(length: int, width: int) -> Tensor:
            rows = random_tensor(len(self.sequences) * length, width)
            return rearrange(rows, "(sequence token) (head dim) -> sequence head token dim", **sizes)

        while True:
            qkv = dense(tokens, shape.query_width), *(dense(cached + tokens, shape.kv_width) for _ in range(2))
            yield partial(functional.scaled_dot_product_attention, *qkv, is_causal=not cached, enable_gqa=True)


@dataclass
class Normalising(Probe):
    """A norm of a residual sum."""

    rows: int
    size: int
    runs: int = 1
    subtracts_mean: bool = False

    def calls(self, backend: Backend) -> Iterator[Call]:
        x, residual = (activations(backend, self.rows, self.size * self.runs) + 1 for _ in range(2))
        weight, bias = random_tensor(2, self.size).float()
        norm = Norm(weight, bias if self.subtracts_mean else None, 1e-5, self.subtracts_mean)
        ops = operations_on(backend, one_prompt(self.rows))
        yield finished(ops, lambda: ops.norm(ops.multiply(x, residual=residual), norm))


@dataclass
class Recurrence(Probe):
    """A convolution and a scan, over a step of prompts and then a step that goes on from their states."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    is_delta_rule: bool
    prompts: Sequence[int]

    def calls(self, backend: Backend) -> Iterator[Call]:
        widths = [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]
        channels, taps, paged = sum(widths), 4, CacheSpec(8, 8, self.key_dim)
        caches = [StateSpec(taps * channels), paged, StateSpec(self.heads * self.key_dim * self.value_dim)]
        state_pages = CacheLayout(caches).state_pages(backend.page_bytes(paged))
        convolution_cache, _, scan_cache = backend.new_cache(caches, len(self.prompts) * state_pages)
        scan_cache.tensor.fill_(math.nan)
        log_rates, step_bias, skip = random_tensor(3, self.heads).float()
        scan = Scan(self.heads, self.key_heads, self.key_dim, self.value_dim, log_rates - 3, step_bias, skip)
        scan = replace(scan, skip=None) if self.is_delta_rule else scan
        convolution = Convolution(random_tensor(channels, 1, taps, deviation=0.5).float(), None, "silu")

        def step(starts: Sequence[int], lengths: Sequence[int]) -> Call:
            entries = []
            for sequence, (start, tokens) in enumerate(zip(starts, lengths, strict=True)):
                state = range(sequence, len(starts) * state_pages, len(starts))
                access = StateAccess(state if start else (), {tokens: state})
                entries.append(BatchEntry([0] * tokens, start, [0] * pages_for(start + tokens), 1, state=access))
            ops = operations_on(backend, entries, state_pages)
            x, steps, strengths = (activations(backend, sum(lengths), n) for n in (channels, self.heads, self.heads))

            def mix() -> object:
                qkv = ops.split(ops.convolve(x, convolution, convolution_cache), widths)
                return ops.scan(*qkv, steps, strengths if self.is_delta_rule else None, scan, scan_cache)

            return finished(ops, mix)

        both = step([0] * len(self.prompts), self.prompts), step(self.prompts, [1] * len(self.prompts))
        yield lambda: torch.cat([each() for each in both])


@dataclass
class Sampling(Probe):
    """The sampler, on rows that take these filters in turn."""

    rows: int
    vocabulary: int
    filters: Sequence[Filters]

    def calls(self, backend: Backend) -> Iterator[Call]:
        logits, batch = self._inputs()
        yield lambda: backend.sample(logits, batch)[:, Result.TOKEN]

    def judge(self) -> Judge:
        """The error is the share of the rows whose token a draw that is nearly theirs would not give."""
        logits, batch = self._inputs()
        lowest, highest = (
            reference_sampler.sample(logits, replace(batch, draws=batch.draws + shift))[:, Result.TOKEN].to(DEVICE)
            for shift in (-DRAW_TOLERANCE, DRAW_TOLERANCE)
        )
        return lambda tokens: verdict(float((tokens.clamp(lowest, highest) != tokens).float().mean()), 0)

    def seconds(self, calls: Sequence[Call]) -> float:
        return seconds_behind_other_work(calls[0])  # no graph holds the sampler

    def _inputs(self) -> tuple[Tensor, SamplingBatch]:
        torch.manual_seed(0)
        draws = np.random.default_rng(0).uniform(0.01, 0.99, self.rows)
        rows = [SamplingRow(self.filters[row % len(self.filters)], draw) for row, draw in enumerate(draws)]
        return random_tensor(self.rows, self.vocabulary, deviation=3), pack_rows(rows)
