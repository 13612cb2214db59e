"""A torch module whose matrices are on our kernels computes what it did, whatever its code does with them."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.t5.modeling_t5 import T5Config, T5DenseActDense
from transformers.pytorch_utils import Conv1D

from tests.support.checkpoints import randomised
from utilities.fallback.kernel_weight import KernelWeight
from utilities.fallback.matrices import Kernels, move_to_kernels
from utilities.fallback.quick_modules import shorten_modules
from utilities.kernels.eager import TensorMatrices
from utilities.kernels.gpu.gpu_info import INTERPRETER, find_gpu
from utilities.loading.matrix_kernels import select_kernels, triton_matrices
from utilities.settings import Settings

WIDTH = 72


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def kernels(cpp):
    return select_kernels(Settings(device_id=-1), torch.float32)


def with_and_without(kernels, model):
    model.load_state_dict(randomised({name: each.shape for name, each in model.state_dict().items()}))
    moved = copy.deepcopy(model)
    move_to_kernels(moved, kernels)
    return moved, model


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.cpu() - expected).norm() / expected.norm())


def inputs(*shape):
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(1))


def layers():
    return nn.Sequential(nn.Linear(WIDTH, 101), nn.LayerNorm(101), Conv1D(96, 101), nn.Linear(96, 67, bias=False))


@pytest.mark.parametrize(
    ("dtype", "quantize", "least", "most"),
    [
        ("fp32", None, 0, 1e-5),
        ("fp16", None, 1e-5, 1e-3),
        ("bf16", None, 1e-3, 0.01),
        ("fp32", "int8", 1e-3, 0.02),
        ("fp32", "int4", 0.02, 0.2),
    ],
)
def test_layers_take_any_number_of_rows(backend, caplog, dtype, quantize, least, most):
    settings = Settings(device_id=-1, attention_backend=backend, dtype=dtype, quantize=quantize)
    if (kernels := select_kernels(settings, torch.float32)) is None:
        assert (backend, quantize) == ("torch", None)
        return
    moved, plain = with_and_without(kernels, layers())
    for x in (inputs(), inputs(1), inputs(3, 70).transpose(0, 1)):
        assert least <= error(moved(x), plain(x)) < most
    assert moved(inputs(2, 0)).shape == (2, 0, 67)
    assert not caplog.text


def test_triton_multiplies_as_torch_does():
    gpu = find_gpu(0) or INTERPRETER
    moved, _ = with_and_without(Kernels(triton_matrices(gpu, torch.float32, "int4"), "int4"), layers())
    in_torch = select_kernels(Settings(device_id=-1, attention_backend="torch", quantize="int4"), torch.float32)
    expected = with_and_without(in_torch, layers())[0](inputs(2, 3))
    assert error(moved(inputs(2, 3).to(gpu.device)), expected) < 1e-3


def scale_in_place(layer, x):
    layer.weight.div_(2)
    return layer(x)


def zero_through_a_view(layer, x):
    transposed = layer.weight.T
    layer.weight.data[:5].zero_()
    return x @ transposed


def assign(layer, x):
    layer.weight.data = layer.weight.data.flip(0)
    return layer(x)


USES = {
    "its type": (lambda layer, x: layer(x.to(layer.weight.device, layer.weight.dtype)) * layer.weight.size(0), False),
    "transposed": (lambda layer, x: x @ layer.weight.T + torch.matmul(x, layer.weight.t()), False),
    "as a table": (lambda layer, x: functional.embedding(torch.tensor([[70, 3]]), layer.weight), False),
    "the other way round": (lambda layer, x: x @ layer.weight, True),
    "from the left": (lambda layer, x: layer.weight @ x.T, True),
    "by head": (lambda layer, x: torch.einsum("hoi,ti->tho", layer.weight.view(4, -1, WIDTH), x), True),
    "in doubles": (lambda layer, x: functional.linear(x.double(), layer.weight.double()), True),
    "a scaled product": (lambda layer, x: torch.addmm(layer.bias, x, layer.weight.T, alpha=3), True),
    "a bias for each row": (lambda layer, x: torch.addmm(x, x, layer.weight.T), True),
    "scaled in place": (scale_in_place, True),
    "zeroed through a view": (zero_through_a_view, True),
    "assigned": (assign, True),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_code_that_reads_or_changes_a_weight_stays_right(kernels, caplog, use, mode):
    compute, unpacks = USES[use]
    moved, plain = with_and_without(kernels, nn.Linear(WIDTH, WIDTH))
    for _ in range(2):
        with mode():
            assert error(compute(moved, inputs(5)), compute(plain, inputs(5))) < 1e-5
    assert caplog.text.count("are unpacked") == unpacks


def test_bad_inputs_raise_as_they_do_in_torch(kernels):
    table, _ = with_and_without(kernels, nn.Embedding(70, WIDTH))
    for index in (70, -1):
        with pytest.raises(IndexError):
            table(torch.tensor([3, index]))
    with pytest.raises(RuntimeError, match="shapes"):
        functional.linear(torch.ones(2, WIDTH - 1), table.weight)


def test_what_rounding_would_harm_stays_in_torch_and_a_tie_stays(kernels):
    names = ("embed_tokens", "position_embeddings", "gate", "dt_proj", "up_proj", "huge", "lm_head")
    model = nn.ModuleDict({name: (nn.Embedding if "embed" in name else nn.Linear)(80, 80) for name in names})
    model["narrow"] = nn.Linear(80, 16)
    model["lm_head"].weight = model["embed_tokens"].weight
    model["huge"].weight[3, 3] = 1e7
    move_to_kernels(nn.Sequential(model.bfloat16()), replace(kernels, quantize="int4"))
    moved = [name for name in model if isinstance(model[name].weight, KernelWeight)]
    assert moved == ["embed_tokens", "up_proj", "lm_head"]
    assert model["lm_head"].weight is model["embed_tokens"].weight
    assert {each.dtype for each in model.parameters()} == {torch.float32}


def test_a_tied_head_is_rounded_most_finely_where_the_final_norm_magnifies_it(kernels):
    trunk = nn.ModuleDict({"embed_tokens": nn.Embedding(300, WIDTH), "norm": nn.RMSNorm(WIDTH)})
    model = nn.ModuleDict({"model": trunk, "lm_head": nn.Linear(WIDTH, 300, bias=False)})
    model.lm_head.weight = trunk.embed_tokens.weight
    trunk.norm.weight[::20] = 30
    without_norm, exact = (
        nn.ModuleDict({"lm_head": copy.deepcopy(model.lm_head)}),
        model.lm_head.weight[:, ::20].clone(),
    )
    for module in (model, without_norm):
        move_to_kernels(module, replace(kernels, quantize="int4"))
    assert error(model.lm_head.weight[:, ::20], exact) < 0.8 * error(without_norm.lm_head.weight[:, ::20], exact)


def test_a_layer_that_t5_keeps_in_fp32_does_not_overflow_fp16():
    layer = T5DenseActDense(T5Config(d_model=WIDTH, d_ff=WIDTH)).eval()
    layer.wi.half()
    layer.wo.weight.fill_(1e4)
    x = inputs(3).half()
    expected = layer(x)
    as_on_a_gpu = TensorMatrices(torch.device("cpu"), torch.float16)
    as_on_a_gpu.compute_dtype = torch.float16
    move_to_kernels(layer, Kernels(as_on_a_gpu, "int8"))
    assert isinstance(layer.wi.weight, KernelWeight)
    assert error(layer(x), expected) < 0.02


def test_fine_inputs_leave_a_hundredth_of_the_error_of_rounding_them(kernels):
    layer, _ = with_and_without(replace(kernels, quantize="int4"), nn.Linear(WIDTH, 300))
    x = inputs(5) * torch.arange(5)[:, None]
    with kernels.backend.with_fine_inputs():
        fine = layer(x)
    coarse, exact = layer(x), functional.linear(x, layer.weight.clone(), layer.bias)
    assert error(fine, exact) < 0.01 * error(coarse, exact)


class OwnRMSNorm(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.weight, self.eps, self._compute = nn.Parameter(torch.ones(WIDTH)), 1e-6, compute

    def forward(self, x):
        return self._compute(x, self.weight, self.eps)


NORMS = {
    "plain": (lambda x, weight, eps: functional.rms_norm(x, [WIDTH], weight, eps), True),
    "with 1 added": (lambda x, weight, eps: functional.rms_norm(x, [WIDTH], 1 + weight, eps), True),
    "epsilon outside the root": (lambda x, weight, eps: x * weight / (x.square().mean(-1, True).sqrt() + eps), False),
    "in groups": (
        lambda x, w, eps: functional.rms_norm(x.unflatten(-1, (2, -1)), [36], eps=eps).flatten(-2) * w,
        False,
    ),
    "clipped": (lambda x, weight, eps: functional.rms_norm(x.clamp(-500, 500), [WIDTH], weight, eps), False),
}


@pytest.mark.parametrize("kind", NORMS)
def test_only_a_norm_that_computes_what_ours_does_is_replaced(kernels, kind):
    compute, is_replaced = NORMS[kind]
    moved, plain = with_and_without(kernels, OwnRMSNorm(compute))
    shorten_modules(moved, kernels.backend)
    assert ("forward" in vars(moved)) == is_replaced
    x = inputs(3, 5).transpose(0, 1)
    assert max(error(moved(x), plain(x)), error(moved(x=x), plain(x))) < 1e-6


def test_threads_share_a_layer_and_a_row_does_not_depend_on_its_neighbours(kernels):
    moved, _ = with_and_without(replace(kernels, quantize="int4"), nn.Linear(WIDTH, 300))
    x = inputs(200)
    with ThreadPoolExecutor(3) as pool:
        assert torch.equal(torch.cat(list(pool.map(moved, x.split(7)))), moved(x))
