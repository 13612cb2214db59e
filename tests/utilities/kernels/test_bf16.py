"""bf16 weights on the C++ back end: held in 12 bits without loss, and multiplied in bf16 by the builds that can."""

import pytest
import torch

from tests.support import arm, operations, x86_bf16
from tests.support.weight_formats import BF16_BUILDS
from utilities.kernels.cpu import library as libraries
from utilities.kernels.cpu import selection
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.library import usable_instruction_sets
from utilities.kernels.cpu.packing import WEIGHTS_PER_EXCEPTION
from utilities.kernels.interface import ExpertWeights, Routing
from utilities.quantization.formats import Projection

BUILDS = dict.fromkeys([*usable_instruction_sets(), *x86_bf16.INSTRUCTION_SETS, "NEON-BF16"])


@pytest.fixture(scope="module", params=[name for name in BUILDS if name not in ("NEON", "NEON-DOTPROD")])
def library(request, cpp, tmp_path_factory):
    if request.param not in arm.INSTRUCTION_SETS:
        yield x86_bf16.emulated_library(request.param)
        return
    with arm.open_library(request.param, tmp_path_factory.mktemp("arm")) as opened:
        yield opened


@pytest.fixture
def backend(library):
    torch.manual_seed(0)
    return CpuBackend(library, torch.bfloat16, threads=2)


def apply_to_fp32(library, x, operation):
    """`operations.apply`, with rows that a bf16 table could not hold."""
    return operations.apply(CpuBackend(library, torch.float32, threads=2), x, operation).clone()


def every_finite_bf16():
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    numbers = numbers[numbers.isfinite()]
    return numbers[torch.randperm(len(numbers))].view(-1, 255)


@pytest.mark.parametrize("make", [lambda: torch.randn(70, 333).bfloat16(), every_finite_bf16], ids=["normal", "all"])
def test_no_weight_changes(backend, make):
    weights = make()
    assert torch.equal(operations.apply(backend, weights, lambda ops, x: x), weights.float())


def test_usual_weights_take_12_bits(backend):
    weights = torch.randn(64, 2048) * 0.02
    matrix = backend.load_matrix(Projection(weights))
    stored_bytes = sum(tensor.nbytes for tensor in matrix.tensors.values())
    assert stored_bytes / weights.numel() == pytest.approx(1.5, abs=0.01)
    assert backend.float_weight_bytes == 1.5


@pytest.mark.parametrize("inputs", [1, 39, 64, 1061])
def test_products_are_those_of_torch(library, backend, inputs):
    """The weights span many powers of two, so that each pass has exceptions, and more than their first room holds."""
    weights = (torch.randn(200, inputs) * 2.0 ** -torch.randint(30, [200, inputs])).bfloat16()
    matrix = backend.load_matrix(Projection(weights))
    assert matrix.native.exceptions.count > weights.numel() // WEIGHTS_PER_EXCEPTION

    x = torch.randn(49, inputs)
    multiplied = x.bfloat16() if library.instruction_set in BF16_BUILDS else x
    actual = apply_to_fp32(library, x, lambda ops, x: ops.linear(x, matrix))
    torch.testing.assert_close(actual.double(), multiplied.double() @ weights.double().T, atol=2e-5, rtol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch(library, backend):
    matrix = backend.load_matrix(Projection(torch.randn(200, 550)))
    x = torch.randn(200, 550)
    whole = apply_to_fp32(library, x, lambda ops, x: ops.linear(x, matrix))
    for rows in (1, 2, 3, 7, 16, 17, 32, 33):
        assert torch.equal(apply_to_fp32(library, x[-rows:], lambda ops, x: ops.linear(x, matrix)), whole[-rows:])


def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(library, backend):
    matrix = backend.load_matrix(Projection(torch.ones(3, 5)))
    x = torch.ones(3, 5)
    x[1, 4] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)  # a NaN that rounding up would overflow
    actual = apply_to_fp32(library, x, lambda ops, x: ops.linear(x, matrix))
    assert actual[1].isnan().all()
    assert (actual[::2] == 5).all()


def test_experts(backend):
    operations.check_experts(backend, 40, 70, 90, Routing(5, 2), quantized=None, tolerance=1e-2)


def test_a_router_tells_apart_inputs_that_are_the_same_in_bf16(library, backend):
    ones = Projection(torch.ones(1, 2))
    experts = [ExpertWeights(ones, ones, Projection(torch.full([2, 1], sign))) for sign in (1.0, -1.0)]
    matrices = backend.load_experts(Projection(torch.eye(2)), experts)
    x = torch.tensor([[1.001, 1.0], [1.0, 1.001]])
    actual = apply_to_fp32(library, x, lambda ops, x: ops.experts(x, matrices, Routing(2, 1), activation="relu"))
    assert actual[:, 0].tolist() == pytest.approx([4, -4], rel=0.01)


@pytest.mark.parametrize(
    ("flags", "is_allowed", "expected"),
    [
        ("avx512_vnni", True, "AVX512-VNNI"),
        ("avx512_vnni avx512_bf16", True, "AVX512-BF16"),
        ("avx512_vnni avx512_bf16 amx_tile amx_bf16", True, "AMX"),
        ("avx512_vnni avx512_bf16 amx_tile amx_bf16", False, "AVX512-BF16"),
    ],
)
def test_the_processor_and_linux_choose_the_build(monkeypatch, tmp_path, flags, is_allowed, expected):
    (tmp_path / "cpuinfo").write_text(f"flags\t: avx2 {flags}\n")
    monkeypatch.setattr(libraries, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(libraries, "_request_amx", lambda: is_allowed)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert usable_instruction_sets()[-1] == expected


def test_every_build_passes_the_self_check(library):
    selection.check_products(library)
