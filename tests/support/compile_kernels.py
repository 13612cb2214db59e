"""Compile, for one architecture, every kernel launch that real models make. Prints one JSON line per kernel.

A script, because Triton decides on import whether it interprets or compiles.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.gpu.backend import TritonBackend
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.interface import Attention, Rope, Routing
from utilities.model.loading import assemble_decoder
from utilities.model.parameters import tensor_shapes
from utilities.model.recipes import apply_recipe
from utilities.model.spec import DecoderSpec, ExpertsSpec, LayerSpec, WeightNames

POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
NAMES = WeightNames("embedding", "{}.norm_1", ("{}.qkv",), "{}.out", "{}.norm_2", "{}.up", "{}.down", "norm", "head")


def decoder(attention, rope=None, **changes):
    hidden = attention.query_width
    layers = [LayerSpec(attention, rope)] * 2
    spec = DecoderSpec(NAMES, 50432, hidden, 4 * hidden, layers, 2048, "gelu", 1e-5, rms_norm=False, tied_head=True)
    return replace(spec, **changes)


def mpt(heads, head_dim, **changes):
    return decoder(Attention(heads, heads, head_dim, head_dim**-0.5, slopes=torch.ones(heads)), **changes)


def llama(heads, kv_heads, head_dim, mlp_size, window=None, activation="silu", soft_cap=None):
    attention = Attention(heads, kv_heads, head_dim, head_dim**-0.5, window, soft_cap=soft_cap)
    names = replace(NAMES, mlp_gate="{}.gate")
    rope = Rope(torch.ones(head_dim // 2))
    return decoder(attention, rope, names=names, mlp_size=mlp_size, rms_norm=True, activation=activation)


def mixture(spec, experts, top_k):
    names = {"router": "{}.router", "gate": None, "up": "{}.experts.up", "down": "{}.experts.down"}
    return spec.with_experts(ExpertsSpec(Routing(experts, top_k), spec.mlp_size, **names))


class Model(NamedTuple):
    spec: DecoderSpec
    dtype: torch.dtype
    quantize: str | None = None


MODELS = [
    Model(mpt(32, 128), torch.bfloat16),  # MPT-7B
    Model(mpt(64, 112, activation="relu"), torch.float16),  # MPT-30B
    Model(
        mpt(32, 80, norm_bias=True, names=replace(NAMES, qk_norms=("{}.q", "{}.k"))), torch.float16
    ),  # replit's heads
    Model(mixture(llama(32, 8, 128, 14336), experts=8, top_k=2), torch.bfloat16),  # Mixtral, with Llama 3's attention
    Model(llama(32, 8, 128, 14336, window=4096), torch.float16),  # Mistral-7B
    Model(llama(9, 3, 64, 1536), torch.bfloat16, "int8"),  # SmolLM2-135M
    Model(mixture(llama(9, 3, 64, 512), experts=32, top_k=8), torch.bfloat16, "int4"),  # Granite's experts
    Model(mpt(16, 256, rope=Rope(torch.ones(32))), torch.float32),  # GPT-J, whose tiles are the largest
    Model(llama(16, 8, 256, 14336, activation="gelu_tanh", soft_cap=50.0), torch.bfloat16),  # Gemma 2
]


class ShapesOnly:
    def __init__(self, spec, dtype):
        self.dtype, self.shapes = dtype, tensor_shapes(spec)

    def read(self, name):
        return torch.empty(self.shapes[name], dtype=self.dtype, device="meta")


def launches(capability):
    """The back end's own launches, on tensors that have only shapes."""
    recorded = {}

    def record(kernel, *arguments, grid, warmup, **keywords):
        options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
        source = specialised(kernel, dict(zip(kernel.arg_names, arguments, strict=False)), keywords)
        recorded[source.hash(), str(options)] = source, options

    triton.JITFunction.run = record
    for spec, dtype, quantize in MODELS:
        gpu = GpuInfo("shapes only", torch.device("meta"), capability, 108, has_bf16=capability >= (8, 0))
        backend = TritonBackend(gpu, dtype if gpu.has_bf16 else torch.float16, spec.head_shape)
        loaded = assemble_decoder(ShapesOnly(spec, backend.dtype), apply_recipe(spec, quantize), backend)
        cache = backend.new_cache(spec.cached_layers, spec.head_shape, 8)
        step = backend.compile(partial(loaded.forward, cache=cache), StepLimits(128, 2, 8))
        step(
            Batch.of(
                [
                    BatchEntry([0], 40, [0, 1], True),
                    BatchEntry([0] * 100, 0, [2, 3, 4, 5], True, backend.load_adapter([None])),
                ]
            )
        )
    return recorded.values()


def specialised(kernel, arguments, constants):
    """As Triton does at a launch: it folds None into the code, and notes what is a multiple of 16."""
    constants |= {name: None for name, value in arguments.items() if value is None}
    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (name, value) in enumerate(arguments.items()):
        if isinstance(value, torch.Tensor):
            signature[name], divisible = POINTERS[value.dtype], value.storage_offset() * value.itemsize % 16 == 0
        elif value is None:
            continue
        else:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
            divisible = isinstance(value, int) and value % 16 == 0 and not kernel.params[index].do_not_specialize
        if divisible:
            aligned[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, aligned)


if __name__ == "__main__":
    for source, options in launches(divmod(int(sys.argv[1]), 10)):
        compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
        tensor_cores = "mma" in compiled.asm["ptx"]
        print(json.dumps({"kernel": source.name, "shared": compiled.metadata.shared, "tensor_cores": tensor_cores}))
