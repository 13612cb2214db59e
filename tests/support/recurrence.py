"""Compare a back end's recurrent operations with the torch back end's, on random inputs."""

import math
from dataclasses import replace

import numpy as np
import torch

from tests.support.operations import compare
from utilities.kernels.batch import Batch, BatchEntry, StateAccess, StepLimits
from utilities.kernels.cache import CacheLayout, CacheSpec, StateSpec
from utilities.kernels.interface import Convolution, Norm, Scan
from utilities.quantization.formats import Projection

KEYS_AND_VALUES = CacheSpec(1, 1, 6)  # its pages are small, so that a state spans many
# The tokens of each sequence in each step. In the last, the first sequence goes back to its state after 2 tokens.
STEPS = [[(0, 5), (0, 1)], [(5, 6), (1, 2)], [(2, 4), (2, 3)]]


def check_recurrence(backend, key_heads, sharing, key_dim, value_dim, taps, corrects, tolerance):
    """A convolution, a scan and a norm in groups, on scattered pages that earlier owners left full of NaN."""
    torch.manual_seed(0)
    heads = key_heads * sharing
    widths = [key_heads * key_dim, key_heads * key_dim, heads * value_dim]
    channels = sum(widths)
    inputs, tokens = torch.randn(20, channels + 2 * heads), torch.randint(20, [2, 6]).tolist()
    inputs[:, channels:] *= 4  # so that the softplus is tried far from 0

    def random(*shape, scale=1.0):
        return scale * torch.randn(shape).to(backend.device)

    bias, skip = (None, None) if corrects else (random(channels), random(heads))
    convolution = Convolution(random(channels, 1, taps, scale=0.5), bias, "silu")
    scan = Scan(heads, key_heads, key_dim, value_dim, random(heads) - 2, random(heads), skip)
    norm = Norm(random(heads * value_dim), None, 0.5, subtract_mean=False, groups=key_heads)
    caches = [StateSpec(taps * channels), KEYS_AND_VALUES, KEYS_AND_VALUES, StateSpec(heads * key_dim * value_dim)]

    def run(backend):
        state_pages = CacheLayout(caches).state_pages(2 * backend.page_bytes(KEYS_AND_VALUES))
        *own, snapshot = torch.randperm(3 * state_pages).view(3, -1).tolist()
        convolution_cache, _, _, scan_cache = backend.new_cache(caches, 3 * state_pages)
        table = backend.load_matrix(Projection(inputs))

        def forward(ops):
            x, steps, strengths = ops.split(ops.embed(table, None), [channels, heads, heads])
            qkv = ops.split(ops.convolve(x, convolution, convolution_cache), widths)
            y = ops.scan(*qkv, steps, strengths if corrects else None, scan, scan_cache)
            return ops.keep_sampled(ops.norm(y, norm))

        step = backend.compile(forward, StepLimits(tokens=8, sequences=4, pages=4, state_pages=state_pages))
        scan_cache.tensor.fill_(math.nan)
        first_sequence = [
            StateAccess((), {2: snapshot, 5: own[0]}),
            StateAccess(own[0], {1: own[0]}),
            StateAccess(snapshot, {2: own[0]}),
        ]
        outputs = []
        for number, (ranges, first) in enumerate(zip(STEPS, first_sequence, strict=True)):
            accesses = [first, StateAccess(own[1] if number else (), {1: own[1]})]
            pieces = zip(tokens, ranges, accesses, strict=True)
            batch = Batch.of([BatchEntry(ids[a:b], a, [0], 1, state=access) for ids, (a, b), access in pieces])
            outputs.append(step(replace(batch, sampled_rows=np.arange(len(batch.token_ids), dtype=np.int32))).clone())
        return torch.cat(outputs)

    compare(run, backend, tolerance)
