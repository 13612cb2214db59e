"""The product kernel, the unpacking of its weights and the routing to its experts, against torch."""

import weakref
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.compile_kernels import llama, mixture
from tests.support.tools import variation
from tests.support.weight_formats import GPU_KINDS, random_weight
from utilities.errors import LoadError, UnavailableError
from utilities.kernels import tensor_ops
from utilities.kernels.gpu import packing, product, routing
from utilities.kernels.gpu.backend import TritonBackend
from utilities.kernels.gpu.packing import SLAB, pack
from utilities.kernels.gpu.tuning import trying
from utilities.kernels.gpu.unpacking import format_constants, load_slab
from utilities.kernels.interface import ExpertWeights, Routing
from utilities.loading import product_check, self_check
from utilities.loading.backend_selection import select_backend
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.modules import Quantization
from utilities.model.parameters import quantizable_modules
from utilities.quantization.formats import FP8, INT8, Projection, QuantizedTensor, to_dense
from utilities.quantization.ggml import BLOCK_TYPES
from utilities.quantization.grouping import format_for
from utilities.quantization.rounding import quantize
from utilities.settings import Settings

LLAMA_3_8B = [(1024, 4096), (4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]


@triton.jit
def widen_kernel(
    levels, high_bits, scales, group_scales, group_mins, out, KIND: tl.constexpr, BITS: tl.constexpr,  # noqa: N803
    TABLE: tl.constexpr, SHIFT: tl.constexpr, GAIN: tl.constexpr, UNIT: tl.constexpr, START: tl.constexpr,  # noqa: N803
    BLOCKS: tl.constexpr, GROUPS: tl.constexpr, BF16: tl.constexpr,  # noqa: N803
):  # fmt: skip
    output = tl.arange(0, 16)
    weights = load_slab(
        levels, high_bits, scales, group_scales, group_mins, 0, output, tl.bfloat16 if BF16 else tl.float16,
        KIND, BITS, TABLE, SHIFT, GAIN, UNIT, START, BLOCKS, GROUPS,
    )  # fmt: skip
    tl.store(out + output[:, None] * 128 + tl.arange(0, 128)[None, :], weights.to(tl.int16, bitcast=True))


def widened(weight, dtype):
    out = torch.empty(16, SLAB, dtype=torch.int16, device=weight.device)
    widen_kernel[(1,)](*pack(weight).slabs, out, **format_constants(weight.format, dtype), BF16=dtype == torch.bfloat16)
    return out.view(dtype)


@pytest.mark.parametrize("kind", [kind for kind in GPU_KINDS if kind not in ("desc_act", "scaled inputs")])
def test_every_format_is_widened_to_bf16(gpu, kind):
    """The interpreter cannot multiply bf16, but it can make the same bits. Each weight is rounded at most thrice."""
    if not gpu.has_bf16 and gpu.device.type == "cuda":
        pytest.skip("this GPU has no bf16")
    torch.manual_seed(0)
    weight = random_weight(kind, 16, SLAB, gpu.device)
    exact = weight.dequantize()
    floor = exact.abs().max().item() * 2**-7 if weight.format.has_mins else 0
    torch.testing.assert_close(widened(weight, torch.bfloat16).float(), exact, rtol=2**-7, atol=floor)


def test_weights_near_the_limit_of_fp16_do_not_overflow(gpu):
    weight = quantize(torch.linspace(-30000, 30000, 16 * SLAB).view(SLAB, 16).T, format_for(4, 128), gpu.device)
    x = torch.eye(SLAB, dtype=torch.float16, device=gpu.device)[[0, -1]]
    expected = weight.dequantize().T[[0, -1]].half()
    torch.testing.assert_close(product.multiply(x, pack(weight), None, gpu), expected)


@pytest.mark.parametrize(
    ("kind", "rows", "experts"),
    [("Q5_K", 3, 1), variation("int4", 20, 1), variation("int8", 130, 1), variation("int6", 40, 3), (None, 100, 3)],
)
def test_every_tile_gives_the_same_product(gpu, kind, rows, experts):
    """On a GPU of 12 multiprocessors, so that there are splits, and not all of the same length."""
    torch.manual_seed(0)
    gpu, outputs, inputs = replace(gpu, multiprocessors=12), 70, 600
    x, bias = torch.randn(rows, inputs).to(gpu.device).half(), torch.randn(experts, outputs).to(gpu.device).half()
    weight = random_weight(kind or "int8", experts * outputs, inputs, gpu.device)
    weight = weight if kind else to_dense(weight, torch.float16).contiguous()
    chosen = torch.randint(2, [rows, 1], dtype=torch.int32, device=gpu.device) * (experts - 1)  # the middle one is idle
    by_expert = (x.float() @ to_dense(weight, torch.float32).T).view(rows, experts, outputs) + bias
    expected = by_expert[torch.arange(rows), chosen[:, 0]]
    grouping = routing.group_by_expert(chosen, experts) if experts > 1 else None

    def check(forced):
        with trying(forced) as trial:
            actual = product.multiply(x, pack(weight, experts), bias.flatten(), gpu, grouping)
        torch.testing.assert_close(actual.float(), expected, atol=5e-3, rtol=5e-3)
        return trial.posed

    ((problem, (default, *others)),) = check({}).items()
    assert default.splits > 1
    for tile in others:
        check({problem: tile})


@pytest.mark.parametrize(("capability", "multiprocessors"), [((8, 6), 80), ((8, 0), 108), ((8, 9), 142), ((9, 0), 132)])
def test_every_multiprocessor_has_a_program_at_every_batch_size(gpu, monkeypatch, capability, multiprocessors):
    class Recorder(list):
        def __getitem__(self, grid):
            return lambda *_, **__: self.append(grid[0] * grid[1])

    monkeypatch.setattr(product, "product_kernel", programs := Recorder())
    monkeypatch.setattr(product, "add_parts", lambda *_: None)
    gpu, meta = replace(gpu, capability=capability, multiprocessors=multiprocessors), torch.device("meta")
    small = pack(random_weight("int4", 1, SLAB, meta))
    for outputs, inputs in LLAMA_3_8B:
        levels = torch.empty(1, inputs // SLAB, outputs, 16, device=meta)
        weight = replace(small, outputs=outputs, inputs=inputs, slabs=small.slabs._replace(levels=levels))
        with trying():
            for rows in range(1, 257):
                product.multiply(torch.empty(rows, inputs, dtype=torch.bfloat16, device=meta), weight, None, gpu)
    assert min(programs) >= multiprocessors


@pytest.mark.parametrize(
    "rule",
    [
        Routing(60, 4, renormalize=False),
        Routing(160, 6, sigmoid=True, scale=2.5, groups=5, top_groups=3),
        Routing(24, 5, groups=8, top_groups=2),
    ],
)
def test_routing(gpu, rule):
    torch.manual_seed(0)
    logits = torch.randn(4, rule.experts).to(gpu.device)
    if rule.sigmoid:
        choice_bias, expert_scales = torch.randn(2, rule.experts).to(gpu.device)
        rule = replace(rule, choice_bias=choice_bias, expert_scales=expert_scales)
    weights, chosen = routing.route(logits, rule, scale=0.5)
    expected_weights, expected = tensor_ops.route(logits, rule)
    assert chosen.tolist() == expected.tolist()
    torch.testing.assert_close(weights, expected_weights * 0.5 * rule.scale)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [Routing(6, 3), Routing(6, 3, sigmoid=True, groups=3, top_groups=2)])
def test_a_row_that_is_not_a_number_chooses_experts_that_exist(gpu, rule):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=gpu.device)[:, None].repeat(1, 6)
    for experts in routing.route(logits, rule, scale=1.0)[1].tolist():
        assert len(set(experts) & set(range(6))) == 3


def test_more_choices_than_one_block_are_sorted_by_expert(gpu):
    chosen = torch.randint(1, 4, [routing.SORTED_BLOCK + 7, 2], dtype=torch.int32, device=gpu.device)
    choices, bounds = routing.group_by_expert(chosen, experts=5)
    assert choices.tolist() == chosen.flatten().argsort(stable=True).tolist()
    assert bounds.tolist() == [0, *chosen.flatten().bincount(minlength=5).cumsum(0).tolist()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_fp8_number_is_widened_exactly(gpu, dtype):
    if dtype == torch.bfloat16 and not gpu.has_bf16 and gpu.device.type == "cuda":
        pytest.skip("this GPU has no bf16")
    codes = torch.arange(256, dtype=torch.uint8).repeat(8).view(16, SLAB)
    codes[codes & 127 == 127] = 0  # NaN
    weight = QuantizedTensor(FP8, SLAB, codes.view(torch.int32), torch.full([16, 1], 256.0).half()).copy_to(gpu.device)
    assert torch.equal(widened(weight, dtype).cpu().float(), codes.view(torch.float8_e4m3fn).float())


def mixed_model():
    """Only its last layer's experts have mins, and only its table has group scales."""
    spec = replace(mixture(llama(2, 1, 16, 32), experts=4, top_k=2), vocab_size=40)
    formats = {"embedding.weight": BLOCK_TYPES["Q6_K"].format, "0.out.weight": FP8}
    formats["1.experts.down"] = BLOCK_TYPES["Q4_1"].format
    assert formats.keys() <= {module.weight for module in quantizable_modules(spec)}
    return replace(spec, quantization=Quantization("mixed", formats))


def test_the_self_check_passes_the_kernels_that_a_model_uses(gpu):
    product_check.check_model_kernels(mixed_model(), gpu, torch.float16)


@pytest.mark.parametrize("tensor", ["mins", "group_scales"])
def test_the_self_check_notices_a_fault_that_only_one_matrix_has(gpu, monkeypatch, tensor):
    def pack_wrongly(weight, matrices):
        if getattr(weight, tensor, None) is not None:
            weight = replace(weight, **{tensor: getattr(weight, tensor).roll(1, 0)})
        return packing.pack(weight, matrices)

    monkeypatch.setattr(product_check, "pack", pack_wrongly)
    with pytest.raises(UnavailableError, match="bit weights failed the self-check"):
        product_check.check_model_kernels(mixed_model(), gpu, torch.float16)


def test_a_load_that_chooses_the_wrong_experts_is_refused(gpu, monkeypatch):
    """The small model of the self-check cannot show this, since each of its rows takes every expert."""
    route = routing.route
    monkeypatch.setattr(routing, "route", lambda logits, rule, scale: route(-logits, rule, scale))
    monkeypatch.setattr(self_check, "_compute_logits", lambda *_, **__: torch.ones(1, 1))
    monkeypatch.setattr(self_check, "check_sampler", lambda *_: None)
    monkeypatch.setattr(product_check, "check_products", lambda *_: None)
    settings = Settings(attention_backend="triton", device_id=0 if gpu.device.type == "cuda" else -1)
    with pytest.raises(LoadError, match="choice of experts failed the self-check"):
        select_backend(settings, mixed_model(), torch.float16)


def test_the_self_check_passes_a_matrix_with_one_output(gpu, monkeypatch):
    """RoBERTa's table of token types is one. Among many rows, some have a product that is nearly zero by chance."""
    monkeypatch.setattr(product_check, "ROW_COUNTS", (256,))
    product_check.check_products([product_check.Variant(INT8, 1, SLAB, is_table=True)], gpu, torch.float16)


def test_the_self_check_takes_the_format_that_unlike_matrices_are_joined_in():
    spec = replace(llama(2, 1, 16, 48), quantization=Quantization("mixed", {"0.gate.weight": FP8}))
    assert product_check.variants_of(spec) == [product_check.Variant(INT8, 96, 32)]

    spec = mixture(spec, experts=2, top_k=1)
    apart = {"up": "{}.experts.{}.up", "down": "{}.experts.{}.down"}
    spec = spec.map_blocks(lambda block: replace(block, **apart) if isinstance(block, ExpertsBlock) else block)
    spec = replace(spec, quantization=Quantization("mixed", {"0.experts.1.down": FP8}))
    assert product_check.Variant(INT8, 32, 48, experts=2) in product_check.variants_of(spec)


class PeakMemory(TorchDispatchMode):
    """Follows the bytes of the tensors that are made in its block, and are alive at once."""

    def __init__(self, *older):
        super().__init__()
        self.peak, self._live, self._older = 0, weakref.WeakSet(), {each.untyped_storage() for each in older}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage() not in self._older:
            self._live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def test_loading_experts_takes_little_more_than_twice_their_memory(gpu, monkeypatch):
    """The last layer's are loaded when the GPU is nearly full."""
    monkeypatch.setattr(packing, "CHUNK_WEIGHTS", 32 * SLAB)  # as small a share as it is of real experts
    backend = TritonBackend(gpu, torch.float16, llama(2, 1, 16, 32).kv_caches)
    weight, router = random_weight("int4", SLAB, SLAB, gpu.device), Projection(torch.zeros(8, SLAB))
    with PeakMemory(*weight.tensors.values()) as memory:
        backend.load_experts(router, [ExpertWeights(*[Projection(weight)] * 3)] * 8)
    assert 1 < memory.peak / (3 * 8 * sum(tensor.nbytes for tensor in weight.tensors.values())) < 2.5


def test_fp8_is_searched_for_nan_without_a_copy(gpu):
    weight = random_weight("FP8", 16, SLAB, gpu.device)
    with PeakMemory(*weight.tensors.values()) as memory:
        assert weight.is_finite()
    assert memory.peak < weight.levels.nbytes / 16
    for nan in (0x7F, 0xFF):
        weight.levels.view(torch.uint8)[3, 5] = nan
        assert not weight.is_finite()
