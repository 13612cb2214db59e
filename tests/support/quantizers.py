"""Quantize a checkpoint with each method's own library, and save what that library reads back beside it.

Each function returns two folders: the quantized checkpoint, and a plain one with its dequantized weights.
"""

import importlib
import json
import sys
import types

import torch
from safetensors.torch import load_file, save_file

from tests.support.saving import edit_json
from tests.support.tools import ROOT

LIBRARIES = ROOT / ".venv/quantizers"  # where `make test` installs them


def import_without_package(module):
    """Import one module of a library whose `__init__` files need much that the module does not."""
    parts = module.split(".")
    for length in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:length]))
        package.__path__ = [str(LIBRARIES.joinpath(*parts[:length]))]
        sys.modules.setdefault(package.__name__, package)
    try:
        return importlib.import_module(module)
    finally:  # or transformers would take the library for a usable one
        for name in [name for name in sys.modules if name.partition(".")[0] == parts[0]]:
            del sys.modules[name]


def rewrite(source, folder, quantize, config):
    """`quantize(weight)` returns a layer's parts by their names, and its dequantized weight."""
    quantized, plain = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name, weight in plain.items():
        if weight.ndim == 2 and any(block in name for block in (".layers.", ".blocks.")) and len(weight) >= 32:
            parts, plain[name] = quantize(weight)
            del quantized[name]
            quantized |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    folders = folder / "quantized", folder / "plain"
    for each, tensors in zip(folders, (quantized, plain), strict=True):
        each.mkdir(parents=True)
        for file in source.glob("*.json"):
            (each / file.name).write_bytes(file.read_bytes())
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, each / "model.safetensors")
    edit_json(folders[0] / "config.json", quantization_config=config)
    return folders


def on_a_grid(weight, bits, group_of_input, symmetric=False):
    """Return a layer with rounded weights, and its scales and zeros, [outputs, groups]: what calibration would give."""
    shape, top = (len(weight), int(group_of_input.max()) + 1), 2**bits - 1
    scales = (weight.std() * 5 / top * (1 + torch.rand(shape))).half().float()
    zeros = torch.full(shape, 2.0 ** (bits - 1)) + (0 if symmetric else torch.randint(-1, 2, shape) * max(top // 8, 1))
    levels = (weight / scales[:, group_of_input] + zeros[:, group_of_input]).round().clamp(0, top)
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = (levels - zeros[:, group_of_input]) * scales[:, group_of_input]
    return layer, scales, zeros


def with_gptq(source, folder, bits=4, group_size=32, desc_act=False, sym=False):
    library = import_without_package("auto_gptq.nn_modules.qlinear.qlinear_cuda")

    def quantize(weight):
        outputs, inputs = weight.shape
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if desc_act else torch.arange(inputs)
        group_of_input = order // (group_size if group_size > 0 else inputs)
        packed = library.QuantLinear(bits, group_size, inputs, outputs, bias=True, weight_dtype=torch.float32)
        packed.pack(*on_a_grid(weight, bits, group_of_input, sym), group_of_input.int())
        return packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(inputs)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    return rewrite(source, folder, quantize, config)


def with_awq(source, folder, group_size=32):
    library = import_without_package("awq.modules.linear.gemm")

    def quantize(weight):
        layer, scales, zeros = on_a_grid(weight, 4, torch.arange(weight.shape[1]) // group_size)
        packed = library.WQLinear_GEMM.from_linear(layer, 4, group_size, scales=scales.T, zeros=zeros.T)
        dequantized = library.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size)
        return packed.state_dict(), dequantized.T

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return rewrite(source, folder, quantize, config)


def with_compressed_tensors(source, folder, preset, layout, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        tiles = weight.unflatten(0, (-1, len(weight) if arguments.strategy == "tensor" else rows))
        tiles = tiles.unflatten(2, (-1, columns))
        whole = generate_gparam(weight.min(), weight.max()) if arguments.strategy == "tensor_group" else None
        scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, whole)
        unpacked = {"weight": weight, "weight_scale": scales.half().float(), "weight_zero_point": zeros}
        if whole is not None:
            unpacked |= {"weight_global_scale": whole, "input_global_scale": torch.ones(1)}
        parts = compressor.compress(unpacked, scheme)
        if scheme.input_activations and not scheme.input_activations.dynamic:
            parts["input_scale"] = torch.ones(1)
        return parts, compressor.decompress(parts, scheme)["weight"].float()

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"])
    return rewrite(source, folder, quantize, json.loads(config.model_dump_json()))
