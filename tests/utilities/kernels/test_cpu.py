"""The C++ kernels against the torch back end, on every instruction set that this processor has, and on Arm's."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import arm, operations
from tests.support.recurrence import check_recurrence
from tests.support.weight_formats import BF16_BUILDS, KINDS, random_weight
from utilities.errors import LoadError
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.library import load_library, usable_instruction_sets
from utilities.kernels.cpu.packing import PANELS_PER_CALL
from utilities.kernels.interface import ExpertWeights, Routing
from utilities.kernels.reference import TorchBackend
from utilities.kernels.tensor_ops import ACTIVATIONS
from utilities.quantization.formats import Projection

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
ATTENTION_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}  # by the cache's type


@pytest.fixture(scope="module", params=arm.INSTRUCTION_SETS)
def library(request, cpp, tmp_path_factory):
    with arm.open_library(request.param, tmp_path_factory.mktemp("arm")) as opened:
        yield opened


@settings(max_examples=40)
@given(
    rows=st.just(1) | st.integers(1, 30) | st.integers(190, 200),
    inputs=st.integers(1, 130) | st.just(1100),
    outputs=st.integers(1, 100) | st.integers(161, 300),
    dtype=DTYPES,
    options=operations.LINEAR_OPTIONS,
)
def test_linear(library, rows, inputs, outputs, dtype, options):
    operations.check_linear(CpuBackend(library, dtype, threads=2), rows, inputs, outputs, options, tolerance=1e-4)


@pytest.mark.parametrize("kind", [*KINDS, "Q5_K in halves"])
def test_every_weight_format_with_one_row_and_with_many(library, kind):
    backend, options = CpuBackend(library, torch.float32, threads=1), operations.WITH_EVERYTHING | {"quantized": kind}
    for rows in (1, 11):
        operations.check_linear(backend, rows, inputs=600, outputs=90, options=options, tolerance=1e-4)
    operations.check_embedding(backend, kind, tolerance=1e-6)


@pytest.mark.parametrize(("kind", "gate"), [(None, False), ("int4", True)])
def test_a_matrix_that_is_packed_in_several_calls(library, kind, gate):
    options = operations.WITH_EVERYTHING | {"quantized": kind, "gate": gate}
    outputs = (PANELS_PER_CALL + 1) * 32 + 5
    operations.check_linear(CpuBackend(library, torch.float16, threads=2), 2, 70, outputs, options, tolerance=1e-4)


@pytest.mark.parametrize("corrects", [True, False], ids=["delta rule", "Mamba-2"])
@pytest.mark.parametrize(("key_dim", "value_dim", "taps"), [(20, 70, 4), (3, 5, 1), (256, 16, 8)])
def test_recurrence(library, key_dim, value_dim, taps, corrects):
    check_recurrence(CpuBackend(library, torch.float16, threads=2), 2, 2, key_dim, value_dim, taps, corrects, 1e-4)


def test_a_format_that_no_kernel_takes_is_refused(library):
    weight = random_weight("int4", 8, 64, "cpu")
    weight = replace(weight, format=replace(weight.format, bits=3))
    with pytest.raises(LoadError, match=r"No C\+\+ kernel takes .*bits=3"):
        CpuBackend(library, torch.float16, threads=1).load_matrix(Projection(weight))


@pytest.mark.parametrize("kind", [None, "int8", "int4", "Q5_K", "Q6_K"])
def test_a_row_has_the_same_bits_alone_and_beside_others(library, kind):
    backend, x = CpuBackend(library, torch.float16, threads=1), torch.randn(40, 300)
    matrix = backend.load_matrix(Projection(random_weight(kind, 200, 300, "cpu") if kind else torch.randn(200, 300)))
    together = operations.apply(backend, x, lambda ops, x: ops.linear(x, matrix))
    for rows in (slice(3, 4), slice(2, 4), slice(1, 6), slice(1, 8)):  # each row has another place in its tile
        assert torch.equal(operations.apply(backend, x[rows], lambda ops, x: ops.linear(x, matrix)), together[rows])


@pytest.mark.parametrize("inputs", [1, 37, 2100])
def test_int16_keeps_its_precision_beside_outliers_and_never_overflows(library, inputs):
    """The first row is parallel to the first output's weights, which gives the largest sum that there can be."""
    if library.instruction_set.startswith("NEON"):
        pytest.skip("Only x86 has this kernel")
    torch.manual_seed(0)
    x, weight = torch.randn(60, inputs), torch.randn(70, inputs)
    x[0], weight[0] = 3, 2
    x[1:, 0] *= 30
    backend = CpuBackend(library, torch.int16, threads=2)
    matrix = backend.load_matrix(Projection(weight))
    together = operations.apply(backend, x, lambda ops, x: ops.linear(x, matrix)).clone()
    errors = (together - x @ weight.T) / x.norm(dim=1, keepdim=True) / weight.norm(dim=1)
    assert errors[1:, 1:].abs().max() < 1e-4
    assert errors.abs().max() < 2e-3  # equal elements are all rounded the same way
    assert torch.equal(operations.apply(backend, x[3:4], lambda ops, x: ops.linear(x, matrix)), together[3:4])


def test_int8_has_the_same_bits_on_every_processor(library):
    """Its integer sums are exact, however a build arranges them."""
    x, weight = torch.randn(7, 300), Projection(random_weight("int8", 100, 300, "cpu"))

    def run(backend):
        matrix = backend.load_matrix(weight)
        return operations.apply(backend, x, lambda ops, x: ops.linear(x, matrix))

    assert torch.equal(*(run(CpuBackend(each, torch.float16, threads=1)) for each in (library, load_library())))


@settings(max_examples=30)
@given(
    rows=st.just(1) | st.integers(1, 30) | st.just(400),
    hidden=st.integers(9, 130),
    mlp_size=st.integers(1, 100),
    routing=st.builds(Routing, st.integers(3, 9), st.integers(1, 3), st.booleans()),
    dtype=DTYPES,
    quantized=operations.QUANTIZED,
)
def test_experts(library, rows, hidden, mlp_size, routing, dtype, quantized):
    backend = CpuBackend(library, dtype, threads=2)
    tolerance = {None: 1e-5, "int8": 1e-3}.get(quantized, 8e-2)  # what the experts compute is rounded on the way
    if not quantized and dtype == torch.bfloat16 and library.instruction_set in BF16_BUILDS:
        tolerance = 3e-2
    operations.check_experts(backend, rows, hidden, mlp_size, routing, quantized, tolerance)


def test_experts_whose_blocks_differ_in_size(library):
    """They have one kernel, but it rounds a row in its own way for each."""
    torch.manual_seed(0)
    x, router = torch.randn(3, 256), Projection(torch.zeros(2, 256))
    experts = [
        ExpertWeights(*(Projection(random_weight(kind, *shape, "cpu")) for shape in [(64, 256), (64, 256), (256, 64)]))
        for kind in ("int4", "Q4_0")
    ]

    def run(backend):
        matrices = backend.load_experts(router, experts)
        return operations.apply(backend, x, lambda ops, x: ops.experts(x, matrices, Routing(2, 2), activation="silu"))

    operations.compare(run, CpuBackend(library, torch.float32, threads=1), tolerance=8e-2)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_experts_in_groups_with_biases_and_no_gates(library, sigmoid):
    routing = Routing(12, 3, sigmoid=sigmoid, scale=2.5, eps=0.1, groups=4, top_groups=2)
    operations.check_experts(CpuBackend(library, torch.float32, 2), 30, 50, 40, routing, None, 1e-5, plain=False)


@pytest.mark.parametrize("gate_width", [0, 1, 37])
def test_multiply(library, gate_width):
    operations.check_multiply(CpuBackend(library, torch.float32, threads=2), 37, gate_width, 1e-6)


@pytest.mark.parametrize("check", [operations.check_given_rows, operations.check_rope_axes])
def test_what_a_batch_gives_beside_its_tokens(library, check):
    check(CpuBackend(library, torch.float32, threads=2))
    check(TorchBackend(torch.device("cpu"), torch.float32))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(library, activation):
    x = torch.cat([torch.linspace(-12, 12, 480), torch.tensor([-1e9, -1e4, -100, -70, 0, 70, 100, 1e4, 1e9])])[:, None]
    backend = CpuBackend(library, torch.float32, threads=1)
    identity = backend.load_matrix(Projection(torch.ones(1, 1)))
    actual = operations.apply(backend, x, lambda ops, x: ops.linear(x, identity, activation=activation))
    torch.testing.assert_close(actual.double(), ACTIVATIONS[activation](x.double()), atol=1e-6, rtol=1e-6)


@settings(max_examples=40)
@given(size=st.integers(2, 100), runs=st.integers(1, 3), subtract_mean=st.booleans(), bias=st.booleans())
def test_norm(library, size, runs, subtract_mean, bias):
    operations.check_norm(
        CpuBackend(library, torch.float32, threads=2), size, runs, subtract_mean, bias, tolerance=1e-4
    )


@pytest.mark.parametrize(
    ("group", "head_dim", "window", "positions", "dtype"),
    [
        (1, 10, None, "alibi", torch.float32),
        (3, 80, 20, "partial rope", torch.float16),
        (7, 34, 41, "rope", torch.bfloat16),
    ],
)
def test_attention_in_a_few_cases(library, group, head_dim, window, positions, dtype):
    """The test below would take minutes under qemu."""
    attention, rope = operations.attention_of(2, group, head_dim, window, positions, "cpu", sharpened=group == 3)
    backend = CpuBackend(library, dtype, threads=2)
    operations.check_attention(backend, attention, rope, [(70, 5), (1, 33)], ATTENTION_TOLERANCES[backend.cache_dtype])


@pytest.mark.parametrize(
    ("group", "window", "lookahead", "dtype"), [(1, None, 1000, torch.float16), (2, 20, 19, torch.float32)]
)
def test_attention_that_looks_ahead(library, group, window, lookahead, dtype):
    attention, rope = operations.attention_of(1, group, 16, window, "rope", "cpu")
    attention, backend = operations.looking_ahead(attention, lookahead, "cpu"), CpuBackend(library, dtype, threads=2)
    operations.check_attention(backend, attention, rope, [(290, 9), (1, 33)], ATTENTION_TOLERANCES[backend.cache_dtype])


@pytest.mark.parametrize("instruction_set", usable_instruction_sets())
@settings(max_examples=60)
@given(
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7, 15]),
    head_dim=st.sampled_from([2, 10, 32, 64, 80, 112, 256]),
    window=st.none() | st.integers(1, 300),
    positions=st.sampled_from(["alibi", "rope", "partial rope", "none"]),
    dtype=DTYPES,
    chunks=st.lists(st.tuples(st.integers(1, 290), st.integers(1, 40)), min_size=1, max_size=4),
    sharpened=st.booleans(),
)
def test_attention(cpp, instruction_set, kv_heads, group, head_dim, window, positions, dtype, chunks, sharpened):
    library = load_library(instruction_set)
    attention, rope = operations.attention_of(kv_heads, group, head_dim, window, positions, "cpu", sharpened)
    backend = CpuBackend(library, dtype, threads=2)
    operations.check_attention(backend, attention, rope, chunks, ATTENTION_TOLERANCES[backend.cache_dtype])
