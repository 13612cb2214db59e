"""Find out how much of a GPU's memory a step takes, by running the largest one that the engine could ask for."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from utilities.engine.capacity import BYTES_PER_LOGIT, Capacity, Footprint, largest_capacity
from utilities.engine.kv_cache import pages_for
from utilities.engine.sampling.sampler import Sampler
from utilities.engine.sampling.types import GREEDY
from utilities.kernels.batch import MAX_SCORED_ROWS, Batch, BatchEntry
from utilities.kernels.interface import Step
from utilities.kernels.sampling import SampleKernel
from utilities.settings import Settings

MAX_TOP_LOGPROBS = 20


def with_measured_step(
    model: Footprint, settings: Settings, compile_step: Callable[[Capacity], Step], sample: SampleKernel
) -> Footprint:
    """Return the footprint with its `step_bytes`, if the model is on a GPU.

    The driver's own figure is used, so graphs, libraries' workspaces and fragmentation all count.
    """
    if model.device.type != "cuda":
        return model
    free_before = _free_bytes(model.device)
    capacity = largest_capacity(settings, model)
    step = compile_step(capacity)
    logit_width = run_largest_step(step, capacity, sample)
    free_during, _ = torch.cuda.mem_get_info(model.device)
    del step
    # What stays, such as the kernels' code, is not needed twice. The other ranks' logits were not part of the step.
    step_bytes = min(_free_bytes(model.device), free_before) - free_during
    gathered_bytes = capacity.step_limits.sampled * max(model.vocab_size - logit_width, 0) * BYTES_PER_LOGIT
    return replace(model, step_bytes=max(step_bytes, 0) + gathered_bytes)


def run_largest_step(step: Step, capacity: Capacity, sample: SampleKernel) -> int:
    """Run a full batch, with a chunk that ends the longest prompt, and return the width of its logits.

    Every page table names the first page throughout, so the KV cache needs no more than that.
    """
    chunk = min(capacity.prefill_tokens, capacity.context)
    entries = [BatchEntry([0], start=0, pages=[0], sampled=1)] * (capacity.sequences - 1)
    pages = [0] * pages_for(capacity.context)
    entries.append(BatchEntry([0] * chunk, capacity.context - chunk, pages, sampled=min(chunk, MAX_SCORED_ROWS)))
    logits = step(Batch.of(entries))
    Sampler(sample, logits, [GREEDY.with_logprobs(MAX_TOP_LOGPROBS)] * len(logits)).collect()
    return logits.shape[1]


def _free_bytes(device: torch.device) -> int:
    gc.collect()  # a step's graphs refer to each other
    torch.cuda.empty_cache()
    free: int = torch.cuda.mem_get_info(device)[0]
    return free
