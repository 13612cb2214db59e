"""Compile, for one architecture, every kernel launch that real models make. Prints one JSON line per kernel.

The launches go through Triton's own JIT, with a stand-in for the CUDA driver. It is a script, because Triton decides on
import whether it interprets or compiles.
"""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.support import machine_code
from tests.support.weight_formats import random_weight
from utilities.engine.capacity import Footprint
from utilities.engine.sampling.sampler import pack_rows
from utilities.engine.sampling.types import SamplingRow
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.gpu.backend import TritonBackend
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.packing import pack
from utilities.kernels.gpu.product import multiply
from utilities.kernels.interface import Attention, Rope, Routing
from utilities.kernels.sampling import Filters
from utilities.model.blocks.attention import AttentionBlock, RelativeBias
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.blocks.gated_delta import GatedDeltaBlock
from utilities.model.blocks.mamba import MambaBlock
from utilities.model.loading import assemble_decoder
from utilities.model.modules import Quantization
from utilities.model.parameters import quantizable_modules, tensor_shapes
from utilities.model.recipes import apply_recipe
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames
from utilities.quantization.converter import IN_TORCH
from utilities.quantization.formats import MXFP4, QuantizedTensor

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
    return spec.with_experts(ExpertsBlock(Routing(experts, top_k), spec.mlp_size, **names))


def gpt_oss():
    """In Mixtral's sizes, so that the kernels that they share are compiled once."""
    spec = mixture(llama(32, 8, 128, 14336, activation="swiglu_oai"), experts=8, top_k=2)
    changes = {ExpertsBlock: {"bias": True}, AttentionBlock: {"sinks": "{}.sinks"}}
    spec = spec.map_blocks(lambda block: replace(block, **changes[type(block)]))
    formats = {module.weight: MXFP4 for module in quantizable_modules(spec) if module.expert}
    return replace(spec, quantization=Quantization("MXFP4", formats))


def hybrid(spec):
    """With Qwen3.5's Gated DeltaNet, and Nemotron's Mamba-2."""
    sizes = {"module": "{}.mixer", "key_dim": 128, "taps": 4, "norm_eps": 1e-5}
    delta_net = GatedDeltaBlock(heads=32, key_heads=16, value_dim=128, **sizes)
    mamba = MambaBlock(heads=96, key_heads=8, value_dim=80, convolution_bias=True, **sizes)
    return replace(spec, layers=[*spec.layers, [delta_net], [mamba]])


def mpnet():
    names = replace(NAMES, positions="positions", token_types="types")
    spec = decoder(Attention(12, 12, 64, 0.125), names=names, token_types=2, post_norm=True).in_both_directions()
    changes = {AttentionBlock: {"relative_bias": RelativeBias("bias", 32, 128, spec.max_positions)}}
    return spec.map_blocks(lambda block: replace(block, **changes.get(type(block), {})))


class Model(NamedTuple):
    spec: DecoderSpec
    dtype: torch.dtype
    quantize: str | None = None


# Between them, these launch every kernel.
FEW_MODELS = [
    Model(hybrid(llama(32, 8, 128, 14336)), torch.bfloat16),
    Model(mixture(llama(9, 3, 64, 512), experts=32, top_k=8), torch.bfloat16, "int4"),  # Granite's experts
    Model(mpt(16, 256, rope=Rope(torch.ones(32))), torch.float32),  # GPT-J, whose tiles are the largest
]
MORE_MODELS = [
    Model(mpnet(), torch.float16),
    Model(mpt(32, 128), torch.bfloat16),  # MPT-7B
    Model(mpt(64, 112, activation="relu"), torch.float16),  # MPT-30B
    Model(
        mpt(32, 80, norm_bias=True, names=replace(NAMES, qk_norms=("{}.q", "{}.k"))), torch.float16
    ),  # replit's heads
    Model(mixture(llama(32, 8, 128, 14336), experts=8, top_k=2), torch.bfloat16),  # Mixtral, with Llama 3's attention
    Model(llama(32, 8, 128, 14336, window=4096), torch.float16),  # Mistral-7B
    Model(llama(9, 3, 64, 1536), torch.bfloat16, "int8"),  # SmolLM2-135M
    Model(llama(16, 8, 256, 14336, activation="gelu_tanh", soft_cap=50.0), torch.bfloat16),  # Gemma 2
    Model(llama(8, 1, 512, 14336, activation="gelu_tanh"), torch.bfloat16),  # Gemma 4's global layers
    Model(gpt_oss(), torch.bfloat16),
]


class ShapesOnly:
    converter = IN_TORCH

    def __init__(self, spec, dtype):
        self.dtype, self.shapes, self.spec = dtype, tensor_shapes(spec), spec

    def read(self, name):
        *outputs, inputs = self.shapes[name]
        empty = partial(torch.empty, *outputs, device="meta")
        if self.spec.format_of(name) == MXFP4:
            return QuantizedTensor(MXFP4, inputs, empty(inputs // 8, dtype=torch.int32), empty(inputs // 32).half())
        return empty(inputs, dtype=self.dtype)


class NoCard:
    """Stands in for Triton's CUDA driver. It describes each kernel that it is given, and its launches do nothing."""

    def __init__(self, architecture):
        self._target = GPUTarget("cuda", architecture, 32)
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1 << 30},
            load_binary=lambda *_: (1, 1, 0, 0, 1024)[: 4 if triton.__version__.startswith(("3.2.", "3.3.")) else 5],
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        files = get_cache_manager(metadata.hash).get_group(f"{metadata.name}.json")
        ttir, ptx = (Path(files[f"{metadata.name}.{suffix}"]).read_text() for suffix in ("ttir", "ptx"))
        description = {
            "kernel": metadata.name,
            "shared": metadata.shared,
            "tensor_cores": "mma" in ptx,
            "sign_extends_a_bool": bool(re.search(r"arith\.extsi .*[ x]i1>? to", ttir)),  # which makes True -1
        }
        if metadata.name == "product_kernel":
            cubin = files[f"{metadata.name}.cubin"]
            description |= {"spilled": machine_code.spilled_bytes(cubin), "loop": machine_code.main_loop(cubin)}
        print(json.dumps(description))
        return lambda *arguments: None


def run_a_step(model, capability):
    """Make the back end's own launches, on tensors that have only shapes."""
    spec, dtype, quantize = model
    gpu = GpuInfo("shapes only", torch.device("meta"), capability, 108, has_bf16=capability >= (8, 0))
    backend = TritonBackend(gpu, dtype if gpu.has_bf16 else torch.float16, spec.kv_caches, use_graphs=False)
    loaded = assemble_decoder(ShapesOnly(spec, backend.dtype), apply_recipe(spec, quantize), backend)
    cache = backend.new_cache(spec.caches, 8)
    groups = cache[0].groups
    limits = StepLimits(128, 2, 8, groups, Footprint.of(spec, backend).state_pages)
    step = backend.compile(partial(loaded.forward, cache=cache), limits)
    prompt = BatchEntry([0] * 100, 0, [1] * 4 * groups, sampled=1, adapter=backend.load_adapter([None]))
    logits = step(Batch.of([BatchEntry([0], 40, [0] * 2 * groups, sampled=1), prompt]))
    backend.sample(logits, pack_rows([SamplingRow(Filters(temperature=1, top_p=0.5))] * 2))


def run_products(kinds, capability):
    """Launch each of the tiles that Llama-3-8B's output projection gets, in these kinds of weights."""
    gpu = GpuInfo("shapes only", torch.device("meta"), capability, 108, has_bf16=True)
    for kind in kinds:
        weight = pack(random_weight(kind, 1, 4096, gpu.device).map(lambda row: row.expand(4096, -1)))
        for rows in (1, 32, 64, 2048):
            multiply(torch.empty(rows, weight.inputs, dtype=torch.bfloat16, device=gpu.device), weight, None, gpu)


if __name__ == "__main__":
    architecture, (what, *kinds) = int(sys.argv[1]), sys.argv[2:]
    triton.runtime.driver.set_active(NoCard(architecture))
    if what == "products":
        run_products(kinds, capability=divmod(architecture, 10))
    else:
        for each in FEW_MODELS if what == "few" else FEW_MODELS + MORE_MODELS:
            run_a_step(each, capability=divmod(architecture, 10))
