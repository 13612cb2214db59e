"""Measure our engine, with no server, beside transformers' `generate`."""

from __future__ import annotations

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.device import BACKEND, DEVICE, DTYPE, HAS_GPU
from benchmarks.support.shapes import with_random_weights
from handlers.bench.contenders import TransformersContender
from handlers.bench.workloads import WARM_UP, WorkloadSizes, workloads

PEER_WORKING_BYTES = 16e9  # transformers' KV cache and score matrices at 64 sequences
# There are enough requests that the end of the run, where the batch empties, has little effect on the rate.
REAL_SIZES = WorkloadSizes(requests=512, in_flight=64)
TINY_SIZES = WorkloadSizes(requests=2, in_flight=2, divisor=32)


def measure_beside_transformers(config: dict, is_tiny: bool) -> None:
    """Print each workload's rate in both. Loading ours has turned cuDNN's attention off, which helps transformers."""
    sizes = TINY_SIZES if is_tiny else REAL_SIZES
    suite = workloads(config["vocab_size"], sizes)
    limits = {"max_rolling_batch_size": sizes.in_flight, "max_model_len": max(each.context for each in suite)}
    engine = with_random_weights(config, DTYPE, attention_backend=BACKEND, **limits)
    print(f"  {engine.description}")
    if HAS_GPU and torch.cuda.mem_get_info()[0] < engine.weight_bytes + PEER_WORKING_BYTES:
        print("  The GPU has no room for a second model.")
        return
    with DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=DTYPE)
    contenders = engine, TransformersContender(model.eval())
    for contender in contenders:
        contender.run(WARM_UP, 1)
    for workload in suite:
        ours, theirs = (workload.rate(contender.run(workload.jobs, workload.in_flight)) for contender in contenders)
        print(f"  {workload.name:11}{ours:10.1f} tokens/s, transformers {theirs:.1f}: {ours / theirs:.2f}x", flush=True)
