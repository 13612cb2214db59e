"""Find out how much of a GPU's memory a step takes, by running the largest one that the engine could ask for."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from utilities.engine.cache.pages import pages_for
from utilities.engine.capacity import BYTES_PER_LOGIT, Capacity, Footprint, largest_capacity
from utilities.engine.sampling.sampler import Sampler
from utilities.engine.sampling.types import GREEDY, SamplingRow
from utilities.kernels.batch import MAX_SCORED_ROWS, PAGE_TOKENS, Batch, BatchEntry
from utilities.kernels.interface import Step
from utilities.kernels.sampling import Filters, SampleKernel
from utilities.settings import Settings
from utilities.types import MAX_TOP_LOGPROBS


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
    if full_groups := model.windows.count(None):  # then no sequence can outgrow their pages in the largest cache
        pages = free_before // model.page_bytes * len(model.windows) // full_groups
        affordable = max(pages * PAGE_TOKENS, capacity.prefill_tokens)
        capacity = replace(capacity, context=min(capacity.context, affordable))
    step = compile_step(capacity)
    logit_width = run_largest_steps(step, capacity, sample, model.vocab_size)
    free_during, _ = torch.cuda.mem_get_info(model.device)
    del step
    # What stays, such as the kernels' code, is not needed twice. The other ranks' logits were not part of the step.
    step_bytes = min(_free_bytes(model.device), free_before) - free_during
    gathered_bytes = capacity.step_limits.sampled * max(model.vocab_size - logit_width, 0) * BYTES_PER_LOGIT
    return replace(model, step_bytes=max(step_bytes, 0) + gathered_bytes)


def run_largest_steps(step: Step, capacity: Capacity, sample: SampleKernel, vocab_size: int) -> int:
    """Run a full batch with the first chunk of the longest prompt, and one with its last. Return the logits' width.

    If that prompt is too short to fill a step, others join it. Either batch may then go to flash-attn, outside the
    graphs. Every page table names one page throughout, so the KV cache needs no more than that for each group.
    """
    budget, context = capacity.prefill_tokens, capacity.context
    chunk, *other_prompts = (min(context, budget - used) for used in range(0, budget, context))
    first_pages = list(range(len(capacity.windows)))
    lengths = [*other_prompts, *[1] * capacity.sequences][: capacity.sequences - 1]
    others = [BatchEntry([0] * length, 0, first_pages * pages_for(length), sampled=1) for length in lengths]
    for end in (chunk, context):
        prompt = BatchEntry([0] * chunk, end - chunk, first_pages * pages_for(end), sampled=min(chunk, MAX_SCORED_ROWS))
        logits = step(Batch.of([*others, prompt]))
        Sampler(sample, logits, [GREEDY.with_logprobs(MAX_TOP_LOGPROBS)] * len(logits)).collect()
    warm_up_sampler(sample, logits.new_zeros(1, vocab_size))  # a rank has only its own part of the logits
    return logits.shape[1]


def warm_up_sampler(sample: SampleKernel, logits: torch.Tensor) -> None:
    """Sample one row through every kernel, since Triton compiles those for each width and type of logits."""
    Sampler(sample, logits, [SamplingRow(Filters(temperature=1, top_p=0.5))]).collect()


def _free_bytes(device: torch.device) -> int:
    gc.collect()  # a step that runs without graphs refers to itself
    torch.cuda.empty_cache()
    free: int = torch.cuda.mem_get_info(device)[0]
    return free
