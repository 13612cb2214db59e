"""The `cpu` stage: how the C++ back end scales over this machine's cores, on a quarter of SmolLM2-1.7B's layers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.gpu.results import Cases, Line, NotApplicableError, Run
from benchmarks.support.shapes import TINY_SHAPES, llama_config
from handlers.llama import llama_spec
from utilities.checkpoint.config import config_class
from utilities.engine.cache.pages import pages_for
from utilities.errors import UnavailableError
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.converter import NativeConverter
from utilities.kernels.cpu.selection import select_library
from utilities.model.loading import assemble_decoder
from utilities.model.parameters import active_weight_bytes
from utilities.model.recipes import apply_recipe
from utilities.model.weights import RandomWeights
from utilities.system.machine import usable_cores

CONFIG = llama_config(hidden=2048, mlp=8192, layers=6, heads=32, kv_heads=32, vocabulary=49152)
STREAMS, PROMPT_TOKENS = 16, 256
SECONDS_EACH = 0.2


def cases(run: Run) -> Cases:
    return {name: partial(scale, recipe, run.is_tiny) for name, recipe in [("int4", "int4"), ("16 bits", None)]}


def scale(recipe: str | None, is_tiny: bool) -> Iterator[Line]:
    """Yield the rates of the forward pass with every core, with one, and then with the powers of two between."""
    try:
        library, cores = select_library(), usable_cores()
    except UnavailableError as reason:
        raise NotApplicableError(reason) from None
    config = (TINY_SHAPES["Llama-3-8B"] if is_tiny else CONFIG) | {"tie_word_embeddings": True}
    spec = apply_recipe(llama_spec(config_class("llama")(**config)), recipe)
    loader = CpuBackend(library, torch.bfloat16, cores)
    weights = RandomWeights(spec, loader.dtype, loader.device, NativeConverter(library, cores))
    decoder = assemble_decoder(weights, spec, loader)
    step_bytes = active_weight_bytes(spec, loader.float_weight_bytes)
    pages = range(pages_for(PROMPT_TOKENS))
    limits = StepLimits(PROMPT_TOKENS, STREAMS, STREAMS * len(pages))
    cache = loader.new_cache(spec.caches, limits.pages)
    tables = [[stream * len(pages) + page for page in pages] for stream in range(STREAMS)]
    batches = {
        "1 stream": Batch.of([BatchEntry([1], 0, tables[0], 1)]),
        f"{STREAMS} streams": Batch.of([BatchEntry([token], 0, table, 1) for token, table in enumerate(tables)]),
        "prompt": Batch.of([BatchEntry(range(PROMPT_TOKENS), 0, tables[0], 1)]),
    }
    best_seconds = partial(_best_seconds, 0 if is_tiny else SECONDS_EACH)
    memory = torch.ones(1 << (16 if is_tiny else 28))
    for threads in dict.fromkeys([cores, 1, *(1 << power for power in reversed(range((cores - 1).bit_length())))]):
        torch.set_num_threads(threads)
        forward = CpuBackend(library, loader.dtype, threads).compile(partial(decoder.forward, cache=cache), limits)
        rates = {name: len(batch.token_ids) / best_seconds(partial(forward, batch)) for name, batch in batches.items()}
        yield {
            "threads": threads,
            "instruction_set": library.instruction_set,
            "rates": rates,
            "gb_per_s": rates["1 stream"] * step_bytes / 1e9,
            "peak_gb_per_s": memory.nbytes / best_seconds(memory.sum) / 1e9,
        }


def _best_seconds(budget: float, call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) <= budget:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)
