"""The native conversions against those in torch, which other tests compare with each format's own library."""

import platform

import pytest
import torch

from tests.support import arm
from tests.support.driving import load
from tests.support.weight_formats import ROUNDED
from utilities.kernels.cpu.converter import NativeConverter
from utilities.quantization.converter import IN_TORCH, Converter
from utilities.quantization.ggml import BLOCK_TYPES
from utilities.quantization.grouping import PackedLevels, format_for, from_groups

CPU = torch.device("cpu")
FORMATS = {**ROUNDED, "widest block": format_for(4, 256), "as for Q2_K": BLOCK_TYPES["Q2_K"].format}


@pytest.fixture(scope="module", params=arm.INSTRUCTION_SETS)
def native(request, cpp, tmp_path_factory):
    with arm.open_library(request.param, tmp_path_factory.mktemp("arm")) as library:
        yield NativeConverter(library, threads=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_bits(actual, expected):
    assert (actual.format, actual.shape, list(actual.tensors)) == (
        expected.format,
        expected.shape,
        list(expected.tensors),
    )
    for name, tensor in expected.tensors.items():
        assert torch.equal(actual.tensors[name].view(torch.uint8), tensor.view(torch.uint8)), name


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_row_peaks(native, dtype):
    weight = (torch.randn(70, 75) * torch.logspace(-9, 6, 70)[:, None]).to(dtype)
    weight[40], weight[41, 74] = 0, torch.nan
    for tensor in (weight, weight.T, weight[:, 9:30], weight.view(2, 35, 75), weight[50], weight[50, :, None]):
        torch.testing.assert_close(native.row_peaks(tensor), IN_TORCH.row_peaks(tensor), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, torch adds up a block in another order")
@pytest.mark.parametrize("name", FORMATS)
def test_rounding(native, name):
    weight, importance = torch.randn(70, 300) * torch.logspace(-9, 3, 70)[:, None], torch.rand(300)
    weight[1], weight[40], weight[41] = 0, weight[40].abs(), -weight[41].abs()
    importance[:64] = 0
    for matrix, weighs in [
        (weight, importance),
        (weight.half().T, None),
        (weight.bfloat16().view(2, 35, 300), importance),
    ]:
        actual, expected = (each.quantize(matrix, FORMATS[name], CPU, weighs) for each in (native, IN_TORCH))
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_weight_that_no_scale_can_hold_is_not_hidden(native, name, damage):
    weight = torch.randn(2, 64)
    weight[1, 5] = damage
    rounded = native.quantize(weight, ROUNDED[name], CPU)
    assert rounded[:1].is_finite()
    assert not rounded[1:].is_finite()


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_bytes_as_gguf_blocks(native, name):
    data = torch.randint(256, [70, 3 * sum(BLOCK_TYPES[name].field_bytes)], dtype=torch.uint8)
    assert_same_bits(native.read_blocks(data, name), IN_TORCH.read_blocks(data, name))


@pytest.mark.parametrize(
    ("layout", "bits"), [*((layout, bits) for layout in ("by output", "GPTQ") for bits in range(2, 9)), ("AWQ", 4)]
)
def test_repacking(native, layout, bits):
    outputs, inputs, words = 136, 203, -(-203 * bits // 32)
    stored = {
        "by output": random_words(2, outputs // 2, words),
        "GPTQ": random_words(words, outputs).T,
        "AWQ": random_words(inputs, outputs // 8),
    }
    levels = PackedLevels(stored[layout], bits, inputs, is_awq=layout == "AWQ")
    scales, zeros = torch.rand(*levels.outputs, 4), torch.full([*levels.outputs, 4], levels.middle)
    for groups in (torch.arange(inputs) // 64, torch.randperm(inputs) // 60):
        actual = from_groups(levels, bits, scales, zeros, groups, native.repack)
        assert_same_bits(actual, from_groups(levels, bits, scales, zeros, groups, IN_TORCH.repack))
        assert torch.equal(
            actual.dequantize(), (levels.unpack() - zeros[..., groups]) * scales.half().float()[..., groups]
        )


def test_a_load_on_the_cpp_back_end_does_not_round_in_torch(cpp, tiny_mpt, monkeypatch):
    monkeypatch.delattr(Converter, "quantize")
    assert load(tiny_mpt, quantize="int4", attention_backend="cpu").spec.quantization.name == "int4"
    with pytest.raises(AttributeError, match="no attribute 'quantize'"):
        load(tiny_mpt, quantize="int4", attention_backend="torch")
