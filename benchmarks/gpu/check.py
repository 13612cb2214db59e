"""The `check` stage: every kernel and weight format at real shapes against torch, and graphs against eager steps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.gpu.device import DTYPE, GPU
from benchmarks.gpu.probes import (
    Attending,
    Mixture,
    Normalising,
    Probe,
    Product,
    Recurrence,
    Sampling,
    poisoned_memory,
)
from benchmarks.gpu.repacking import check_repacking
from benchmarks.gpu.results import RIGHT, Cases, Line, NotApplicableError, Run
from benchmarks.gpu.sizes import LLAMA, MODELS, SAMPLED, Sizes
from benchmarks.gpu.tune import served_products
from tests.support.weight_formats import GPU_KINDS
from utilities.errors import UnavailableError
from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.cpu.selection import select_library
from utilities.kernels.gpu.flash_attention import load_flash_attention
from utilities.kernels.interface import Attention, Routing
from utilities.kernels.sampling import Filters
from utilities.kernels.tensor_ops import ACTIVATIONS

FILTERS = [Filters(), SAMPLED, Filters(1.0), Filters(0.7, 20, 0.8), Filters(1.5, min_p=0.05), Filters(1, typical_p=0.7)]
# Decodes on both sides of a page's end, draft tokens on a long prefix, a later chunk and a fresh prompt.
RAGGED = [(31, 1), (32, 1), (8000, 1), (8000, 5), (2048, 700), (0, 333)]


def cases(run: Run) -> Cases:
    """List the cases.

    The slow ones start early, so that the others run beside them. But only two come before the first probe of each
    kernel, or they would keep all of a small GPU's workers for the whole stage.
    """
    sizes = Sizes(run.is_tiny)

    def of_models(*names: str) -> Cases:
        return {f"graphs and overlap, {name}": partial(_check_model, name, run.is_tiny) for name in names}

    def of_probes(probes: Iterator[tuple[str, Probe]]) -> Cases:
        return {name: partial(check_probe, probe) for name, probe in probes}

    flash = Attending(sizes.attention(LLAMA), sizes.sequences([(500, 1), (2048, 1000), (0, 1000), (0, 47)]))
    first, *others = (name for name, model in MODELS.items() if not model.quantize)
    return {
        "the C++ kernels": _check_cpp,
        **of_models(first),
        **of_probes(_each_kernel(sizes)),
        **of_models(*others),
        **of_probes(_served_products(sizes)),
        **of_models(*(name for name, model in MODELS.items() if model.quantize)),
        "repacking": partial(check_repacking, sizes),
        "attention, flash-attn": partial(_check_flash, flash),
        **of_probes(_formats_and_variants(sizes)),
    }


def check_probe(probe: Probe) -> Iterator[Line]:
    judge, call = probe.judge(), probe.first_call(probe.backend())
    with poisoned_memory():
        result = call()
    yield judge(result)


def _each_kernel(sizes: Sizes) -> Iterator[tuple[str, Probe]]:
    hidden, llama, ragged = sizes.width(4096), sizes.attention(LLAMA), sizes.sequences(RAGGED)
    yield "attention, Llama-3-8B", Attending(llama, ragged)
    yield "product, int4", Product("int4", sizes.rows(40), hidden, hidden)
    yield "norm, RMS", Normalising(sizes.rows(300), hidden)
    yield "sampler, every filter", Sampling(len(FILTERS), sizes.width(128256), FILTERS)
    grouped = Routing(8 if sizes.is_tiny else 64, 3, sigmoid=True, scale=2.5, groups=4, top_groups=2)
    yield "experts, chosen by group", Mixture(None, sizes.rows(40), sizes.width(2048), sizes.width(768), grouped)
    prompts = [sizes.length(300), 1, 2]
    yield "recurrence, Mamba-2", Recurrence(sizes.count(48), 1, sizes.dim(128), sizes.dim(64), False, prompts)
    yield "recurrence, delta rule", Recurrence(sizes.count(32), 2, sizes.dim(128), sizes.dim(128), True, prompts)
    for rows in sizes.some([40, 1, 256]):
        yield f"LoRA, {rows} rows", Product(None, sizes.rows(rows), hidden, hidden, rank=16)
    unused_pages = math.ceil((2**12 if sizes.is_tiny else 2**31) / (PAGE_TOKENS * llama.kv_width))
    yield "attention, past 2^31 elements of keys", Attending(llama, ragged, unused_pages=unused_pages)
    beside = sizes.sequences([(32768, 1), *[(300, 1)] * sizes.rows(63)])
    yield "attention, one long context among short ones", Attending(llama, beside)


def _served_products(sizes: Sizes) -> Iterator[tuple[str, Probe]]:
    """Yield probes that compile side by side what a model's load would compile one by one, and in its order."""
    for rows in sizes.some([2048, 512, 256, 128, 64, 32, 1]):
        yield from ((f"{name}, {rows} rows", probe) for name, probe in served_products(sizes, sizes.rows(rows)))


def _formats_and_variants(sizes: Sizes) -> Iterator[tuple[str, Probe]]:
    """Yield every weight format at one number of rows, then the other kernels' variants, and then more rows."""
    hidden, mlp = sizes.width(4096), sizes.width(14336)
    # Each number of rows has other tiles. The matrices take turns, since tiles and splits depend on their shapes too.
    matrices = [(hidden, mlp, "none"), (sizes.width(1024), hidden, "none"), (2 * mlp, hidden, "silu")]
    routing = Routing(sizes.count(128), sizes.count(8))
    for turn, rows in enumerate(sizes.some([1, 61, 2000, 13, 250])):
        for index, kind in enumerate(GPU_KINDS):
            outputs, inputs, activation = matrices[(index + turn) % len(matrices)]
            yield f"product, {kind}, {rows} rows", Product(kind, rows, outputs, inputs, activation, has_bias=turn == 1)
        for kind in (None, "int4", "Q4_K", "MXFP4", "FP8"):
            mixture = Mixture(kind, rows, sizes.width(2048), sizes.width(768), routing)
            yield f"experts, {kind or '16 bits'}, {rows} rows", mixture
        if turn == 0:
            yield from _variants(sizes)


def _variants(sizes: Sizes) -> Iterator[tuple[str, Probe]]:
    ragged = sizes.sequences(RAGGED)

    def attending(*heads: int, window: int | None = None, soft_cap: float | None = None, **options: bool) -> Attending:
        shape = sizes.attention(Attention(*heads, scale=1.0))
        return Attending(replace(shape, window=window and sizes.length(window), soft_cap=soft_cap), ragged, **options)

    yield "attention, MPT-7B", attending(32, 32, 128, has_alibi=True)
    yield "attention, MPT-30B", attending(64, 64, 112, has_alibi=True)
    yield "attention, Gemma 2", attending(16, 8, 256, window=4096, soft_cap=50.0)
    yield "attention, Gemma 4", attending(8, 1, 512)
    yield "attention, gpt-oss", attending(64, 8, 64, window=128, has_sinks=True)
    yield "attention, Falcon-7B", attending(71, 1, 64)
    yield "norm, LayerNorm", Normalising(sizes.rows(300), sizes.width(4096), subtracts_mean=True)
    yield "norm, by head", Normalising(sizes.rows(300), sizes.dim(128), runs=sizes.count(32))
    for vocabulary in sizes.some([128256, 50432, 262144]):
        for rows in sizes.some([1, 96]):
            filters = FILTERS if rows > 1 else [SAMPLED]
            yield f"sampler, {rows} rows of {vocabulary}", Sampling(rows, sizes.width(vocabulary), filters)
    for name in sizes.some([name for name in ACTIVATIONS if name != "none"]):
        yield f"activation, {name}", Product(None, sizes.rows(40), sizes.width(28672), sizes.width(1024), name)
    yield "product, a head of over 2^31 bytes", Product("int8", 2, sizes.width(262144), sizes.width(8448))


def _check_flash(probe: Attending) -> Iterator[Line]:
    try:
        flash = load_flash_attention(GPU, DTYPE, [probe.attention], [Path("lib/extra_dependencies")])
    except UnavailableError as reason:
        raise NotApplicableError(reason) from None
    yield from check_probe(replace(probe, flash=flash))


def _check_cpp() -> Iterator[Line]:
    """Build and check the C++ kernels now, since that takes one core for a long time and the `cpu` stage is short."""
    try:
        yield {"status": RIGHT, "instruction_set": select_library().instruction_set}
    except UnavailableError as reason:
        raise NotApplicableError(reason) from None


def _check_model(name: str, is_tiny: bool) -> Iterator[Line]:
    from benchmarks.gpu.models import check_graphs_and_overlap  # the other cases do without the engine's imports

    yield from check_graphs_and_overlap(name, is_tiny)
