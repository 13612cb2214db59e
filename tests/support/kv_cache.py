"""Load a service in which reading a freed page of the KV cache cannot go unnoticed."""

import math

import pytest

from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.cache import CacheSpec
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.tensor_ops import TensorStorage


def load_with_poisoned_pages(load, folder, **options):
    """Return `load(folder, **options)`, changed so that every empty page is filled with NaN before each step."""
    caches = []

    def recording(new_cache):
        def record(*args):
            caches.append(new_cache(*args))
            return caches[-1]

        return record

    with pytest.MonkeyPatch.context() as patch:
        for backend in (CpuBackend, TensorStorage):
            patch.setattr(backend, "new_cache", recording(backend.new_cache))
        service = load(folder, **options)

    # Any earlier cache is the self-check's. Recurrent states are in the same memory as the keys and values.
    parts = zip(caches[-1], service.spec.caches, strict=True)
    layers = [cache.tensor for cache, spec in parts if isinstance(spec, CacheSpec)]
    if isinstance(service.backend, TensorStorage):
        layers = [layer.unflatten(1, (-1, PAGE_TOKENS)).transpose(0, 1) for layer in layers]  # pages first
    forward = service.engine.runner.forward

    def poison_and_forward(batch):
        pool = service.engine.scheduler.pool
        empty = [page for page in range(pool.size) if not pool.ref_count(page) and page not in pool.prefix_cache]
        for layer in layers:
            layer[empty] = math.nan
        return forward(batch)

    service.engine.runner.forward = poison_and_forward
    return service
