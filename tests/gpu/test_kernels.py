"""The Triton kernels against the torch back end."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import operations
from tests.support.recurrence import check_recurrence
from tests.support.weight_formats import GPU_KINDS
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.gpu.backend import TritonBackend
from utilities.kernels.interface import Attention, Routing
from utilities.quantization.formats import Projection

TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
# The interpreter cannot multiply bf16.
HAS_BF16 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
DTYPES = st.sampled_from([dtype for dtype in TOLERANCES if dtype != torch.bfloat16 or HAS_BF16])
UNUSED = [Attention(1, 1, 16, 1.0)]
NEAR_A_PAGE_BOUNDARY = st.sampled_from([1, 2, 31, 32, 33, 63, 64, 65])


@settings(max_examples=25 if torch.cuda.is_available() else 10)
@given(
    rows=st.integers(1, 5) | st.just(70),
    outputs=st.integers(1, 1100 if torch.cuda.is_available() else 100),
    dtype=DTYPES,
    options=operations.LINEAR_OPTIONS,
)
@example(rows=70, outputs=70, dtype=torch.float16, options=operations.WITH_EVERYTHING | {"quantized": "int8"})
@example(rows=2, outputs=1100, dtype=torch.float16, options=operations.WITH_EVERYTHING | {"quantized": None})
def test_linear_with_its_activation(gpu, rows, outputs, dtype, options):
    backend = TritonBackend(gpu, dtype, UNUSED, use_graphs=False)
    operations.check_linear(backend, rows, 300 if options["quantized"] else 40, outputs, options, 3 * TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("sharing", "key_dim", "value_dim", "taps", "corrects", "dtype"),
    [(2, 20, 18, 4, True, torch.float16), (1, 130, 20, 3, False, torch.float32)],
)
def test_recurrence(gpu, sharing, key_dim, value_dim, taps, corrects, dtype):
    backend = TritonBackend(gpu, dtype, UNUSED)
    check_recurrence(backend, 2, sharing, key_dim, value_dim, taps, corrects, TOLERANCES[dtype])


@pytest.mark.parametrize("kind", [*GPU_KINDS, "Q5_K in halves"])
def test_every_weight_format(gpu, kind):
    """In 16 bits, since fp32 has tiles of its own, and is widened in another way. An embedding takes that way too."""
    for dtype in (torch.float16, torch.bfloat16) if HAS_BF16 else (torch.float16,):
        backend = TritonBackend(gpu, dtype, UNUSED, use_graphs=False)
        options = operations.WITH_EVERYTHING | {"quantized": kind}
        operations.check_linear(backend, rows=2, inputs=300, outputs=10, options=options, tolerance=TOLERANCES[dtype])
    operations.check_embedding(TritonBackend(gpu, torch.float32, UNUSED, use_graphs=False), kind, tolerance=1e-6)


@settings(max_examples=8 if torch.cuda.is_available() else 5)
@given(
    rows=st.integers(1, 5) | st.just(70),
    routing=st.builds(Routing, st.integers(3, 5), st.integers(1, 3), st.booleans()),
    dtype=DTYPES,
    quantized=operations.QUANTIZED,
)
@example(rows=70, routing=Routing(3, 2), dtype=torch.float16, quantized="Q4_K")
def test_experts(gpu, rows, routing, dtype, quantized):
    backend = TritonBackend(gpu, dtype, UNUSED, use_graphs=False)
    operations.check_experts(backend, rows, 70, 40, routing, quantized, 3 * TOLERANCES[dtype])


def test_experts_in_groups_with_biases_and_no_gates(gpu):
    backend = TritonBackend(gpu, torch.float32, UNUSED, use_graphs=False)
    routing = Routing(6, 2, sigmoid=True, scale=2.5, groups=3, top_groups=2)
    operations.check_experts(backend, 3, 30, 20, routing, None, 1e-4, plain=False)


def test_multiply(gpu):
    operations.check_multiply(TritonBackend(gpu, torch.float32, UNUSED, use_graphs=False), 37, 1, 1e-6)


@pytest.mark.parametrize("check", [operations.check_given_rows, operations.check_rope_axes])
def test_what_a_batch_gives_beside_its_tokens(gpu, check):
    check(TritonBackend(gpu, torch.float32, UNUSED))


@settings(max_examples=15)
@given(size=st.integers(8, 100), runs=st.integers(1, 3), subtract_mean=st.booleans(), bias=st.booleans(), dtype=DTYPES)
def test_norm(gpu, size, runs, subtract_mean, bias, dtype):
    backend = TritonBackend(gpu, dtype, UNUSED, use_graphs=False)
    operations.check_norm(backend, size, runs, subtract_mean, bias, 2 * TOLERANCES[dtype])


@settings(max_examples=12 if torch.cuda.is_available() else 6)
@given(
    heads=st.sampled_from([(1, 1), (2, 1), (2, 3), (1, 4), (1, 7)]),
    head_dim=st.sampled_from([12, 64, 80, 112, 128, 256]),
    window=st.none() | st.integers(1, 70),
    positions=st.sampled_from(["alibi", "rope", "partial rope", "none"]),
    dtype=DTYPES,
    chunks=st.lists(st.tuples(NEAR_A_PAGE_BOUNDARY | st.integers(1, 100), st.integers(1, 35)), min_size=1, max_size=3),
)
@example(heads=(1, 71), head_dim=64, window=None, positions="rope", dtype=torch.float16, chunks=[(3, 2), (1, 1)])
@example(heads=(1, 2), head_dim=80, window=None, positions="alibi", dtype=torch.float16, chunks=[(300, 1), (31, 33)])
@example(heads=(2, 1), head_dim=112, window=150, positions="alibi", dtype=torch.float32, chunks=[(200, 20)])
@example(heads=(1, 2), head_dim=256, window=40, positions="rope", dtype=torch.float16, chunks=[(63, 1), (32, 32)])
def test_attention_over_ragged_batches_and_page_boundaries(gpu, heads, head_dim, window, positions, dtype, chunks):
    attention, rope = operations.attention_of(*heads, head_dim, window, positions, gpu.device)
    operations.check_attention(TritonBackend(gpu, dtype, [attention]), attention, rope, chunks, TOLERANCES[dtype])


def test_attention_with_a_soft_cap_and_temperature_tuning(gpu):
    attention, rope = operations.attention_of(2, 2, 64, None, "alibi", gpu.device, sharpened=True)
    operations.check_attention(TritonBackend(gpu, torch.float32, [attention]), attention, rope, [(33, 5), (1, 1)], 1e-4)


@pytest.mark.parametrize(("window", "lookahead"), [(None, 1000), (6, 5)])
def test_attention_that_looks_ahead(gpu, window, lookahead):
    attention = operations.looking_ahead(Attention(2, 1, 16, 0.25, window), lookahead, gpu.device)
    operations.check_attention(TritonBackend(gpu, torch.float32, [attention]), attention, None, [(70, 9), (1, 1)], 1e-4)


def test_attention_with_sinks(gpu):
    attention = Attention(2, 1, 16, 0.25, window=9, sinks=torch.tensor([3.0, -1.0], device=gpu.device))
    operations.check_attention(TritonBackend(gpu, torch.float32, [attention]), attention, None, [(12, 2)], 1e-4)


def test_attention_beside_a_layer_with_other_heads_and_another_window(gpu):
    attention, wider = Attention(4, 2, 16, 0.25), Attention(3, 3, 24, 0.2, window=20)
    backend = TritonBackend(gpu, torch.float32, [wider, attention])
    operations.check_attention(backend, attention, None, [(33, 5), (1, 1)], 1e-4, neighbour=wider)


def test_a_context_of_65536_positions(gpu):
    """As StoryWriter has, decoded in as many splits as an H100 would use."""
    attention = Attention(2, 1, 64, 0.125, slopes=torch.tensor([2.0**-16, 2.0**-8], device=gpu.device))
    torch.manual_seed(0)
    pages, table = torch.randperm(2048).tolist(), Projection(torch.randn(1, 256) * 3)
    stored = torch.randn(2, 65536, 1, 64).half()

    def run(backend):
        entries, (cache,) = backend.load_matrix(table), backend.new_cache([attention.cache], 2048)

        def forward(ops):
            return ops.attend(*ops.split(ops.embed(entries, None), [128, 64, 64]), None, cache, attention)

        step = backend.compile(forward, StepLimits(1, 1, 2048))
        cache.tensor.copy_(stored)
        return step(Batch.of([BatchEntry([0], 65535, pages, sampled=True)]))

    operations.compare(run, TritonBackend(replace(gpu, multiprocessors=132), torch.float16, [attention]), 2e-3)
