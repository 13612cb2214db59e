"""The C++ kernels against the torch back end, on every instruction set that this processor has."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from utilities.engine.pages import pages_for
from utilities.engine.runner import flatten
from utilities.engine.sequence import Sequence, Work
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.library import load_library
from utilities.kernels.interface import Attention, Norm, Projection, Rope
from utilities.kernels.reference import ACTIVATIONS, TorchBackend
from utilities.model.positions import alibi_slopes

INSTRUCTION_SETS = ["AVX2", "AVX512"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else ["AVX2"]
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def library(request, cpp):
    return load_library(request.param)


def both(library, dtype):
    return CpuBackend(library, dtype, threads=2), TorchBackend(torch.device("cpu"), dtype)


def apply(backend, rows, operation):
    """`operation(ops, x)`, where x holds `rows`: each enters as the embedding of a one-token sequence."""
    table = backend.load_matrix(Projection(rows))
    run = backend.compile(lambda ops: operation(ops, ops.keep_sampled(ops.embed(table, None))), len(rows), len(rows))
    return run(flatten([Work(Sequence([token], pages=[0]), 0, 1) for token in range(len(rows))]))


@settings(max_examples=60)
@given(
    rows=st.integers(1, 30) | st.integers(190, 200),
    inputs=st.integers(1, 130) | st.just(1100),
    outputs=st.integers(1, 100),
    dtype=DTYPES,
    activation=st.sampled_from(list(ACTIVATIONS)),
    flags=st.fixed_dictionaries(dict.fromkeys(["bias", "gate", "residual", "clip"], st.booleans())),
)
def test_linear(library, rows, inputs, outputs, dtype, activation, flags):
    torch.manual_seed(0)
    x = torch.randn(rows, inputs)
    main, gate, skip = (
        Projection(torch.randn(outputs, inputs) * 2 / inputs**0.5, torch.randn(outputs) if flags["bias"] else None)
        for _ in range(3)
    )

    def linear(backend, ops, x):
        return ops.linear(
            x,
            backend.load_matrix(main, gate if flags["gate"] else None),
            scale=1.25,
            clip=2.0 if flags["clip"] else math.inf,
            activation=activation,
            residual=ops.linear(x, backend.load_matrix(skip)) if flags["residual"] else None,
        )

    actual, expected = (apply(backend, x, partial(linear, backend)) for backend in both(library, dtype))
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(library, activation):
    x = torch.cat([torch.linspace(-12, 12, 480), torch.tensor([-1e9, -1e4, -100, -70, 0, 70, 100, 1e4, 1e9])])[:, None]
    backend = CpuBackend(library, torch.float32, threads=1)
    identity = backend.load_matrix(Projection(torch.ones(1, 1)))
    actual = apply(backend, x, lambda ops, x: ops.linear(x, identity, activation=activation))
    np.testing.assert_allclose(actual, ACTIVATIONS[activation](x.double()), atol=1e-6, rtol=1e-6)


@settings(max_examples=40)
@given(size=st.integers(2, 100), runs=st.integers(1, 3), subtract_mean=st.booleans(), bias=st.booleans())
def test_norm(library, size, runs, subtract_mean, bias):
    torch.manual_seed(0)
    x = torch.randn(9, size * runs) * 3 + 1
    norm = Norm(torch.randn(size), torch.randn(size) if bias else None, 1e-3, subtract_mean)
    actual, expected = (apply(each, x, lambda ops, x: ops.norm(x, norm)) for each in both(library, torch.float32))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@settings(max_examples=60)
@given(
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7, 15]),
    head_dim=st.sampled_from([2, 10, 32, 64, 80, 112, 256]),
    window=st.none() | st.integers(1, 300),
    positions=st.sampled_from(["alibi", "rope", "none"]),
    dtype=DTYPES,
    chunks=st.lists(st.tuples(st.integers(1, 290), st.integers(1, 40)), min_size=1, max_size=4),
)
def test_attention(library, kv_heads, group, head_dim, window, positions, dtype, chunks):
    """Two ragged steps, on scattered pages that earlier owners left full of NaN."""
    torch.manual_seed(0)
    heads = kv_heads * group
    slopes = alibi_slopes(heads, 8) if positions == "alibi" else None
    attention = Attention(heads, kv_heads, head_dim, head_dim**-0.5, window, slopes)
    rope = Rope(torch.rand(head_dim // 2), scale=1.1) if positions == "rope" else None
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    entries = torch.randn(50, sum(widths))
    pages = torch.randperm(sum(pages_for(sum(chunk)) for chunk in chunks)).tolist()
    free = iter(pages)
    sequences = [
        Sequence(torch.randint(50, [sum(chunk)]).tolist(), pages=[next(free) for _ in range(pages_for(sum(chunk)))])
        for chunk in chunks
    ]

    def run(backend):
        table, (cache,) = backend.load_matrix(Projection(entries)), backend.new_cache(1, attention, len(pages))
        cache.fill_(math.nan)

        def forward(ops):
            qkv = ops.split(ops.embed(table, None), widths)
            return ops.keep_sampled(ops.attend(*qkv, rope and ops.rotation(rope), cache, attention))

        step = backend.compile(forward, max_tokens=4 * 290, max_sequences=4)
        step(flatten([Work(each, 0, first) for each, (first, _) in zip(sequences, chunks, strict=True)]))
        return step(flatten([Work(each, chunk[0], sum(chunk)) for each, chunk in zip(sequences, chunks, strict=True)]))

    actual, expected = map(run, both(library, dtype))
    np.testing.assert_allclose(actual, expected, atol=2e-5 if dtype == torch.float32 else 5e-3, equal_nan=False)
