"""Check that a rank converts only its own portion of a checkpoint, on its own device."""

import math
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from utilities.checkpoint.quantized import open_tensors
from utilities.kernels.gpu.gpu_info import INTERPRETER
from utilities.model.loading import assemble_decoder
from utilities.model.parameters import quantizable_modules, tensor_shapes
from utilities.model.sharding import Shard, ShardedWeights
from utilities.model.weights import StoredWeights, Weights
from utilities.quantization.converter import Converter
from utilities.quantization.formats import QuantizedTensor


class Counting(Converter):
    """Counts the weights that it converts."""

    weights = 0

    def repack(self, levels, format, input_order):
        self.weights += math.prod(levels.outputs) * levels.inputs
        return super().repack(levels, format, input_order)

    def read_blocks(self, rows, type_name):
        weight = super().read_blocks(rows, type_name)
        self.weights += math.prod(weight.shape)
        return weight


def portions(spec, rank, ranks):
    shard = Shard(spec, rank, ranks)
    stored = [module for module in quantizable_modules(spec) if module.weight in spec.quantization.stored]
    return {module.weight: shard.portion(module.tensor_axes[module.weight]) for module in stored}


def check_portions(checkpoint, spec, converter, ranks=3):
    """Each must have the very bits that cutting it out of the whole matrix gives. Three ranks cut through blocks."""
    whole, own = StoredWeights(checkpoint, spec), StoredWeights(checkpoint, spec, converter)
    for rank in range(1, ranks):
        for name, portion in portions(spec, rank, ranks).items():
            actual, expected = own.read_portion(name, portion), Weights.read_portion(whole, name, portion)
            if isinstance(expected, QuantizedTensor):
                assert (actual.format, actual.inputs) == (expected.format, expected.inputs)
                actual, expected = (vars(replace(each, format=None)) for each in (actual, expected))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def share_converted(checkpoint, spec, ranks):
    """Return the share of the weights that the last rank converts. The meta device stands in for its GPU."""
    converter, shapes = Counting(torch.device("meta")), tensor_shapes(spec)
    tensors, own = open_tensors(checkpoint, converter), portions(spec, ranks - 1, ranks)
    for name, portion in own.items():
        weight = tensors.read_quantized(name, shapes[name], portion)
        assert all(tensor.is_meta for tensor in weight.tensors.values())
    return converter.weights / sum(math.prod(shapes[name]) for name in own)


class LikeAGpu(TorchDispatchMode):
    """Holds the meta device to a GPU's rule: only copies and indices may come from the host.

    It has no values, so its tensors are all equal, and each number that is read from one is 0.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        name = function.overloadpacket.__name__
        if any(each.is_meta for each in tensors):
            together = tensors[:1] if name in ("index", "copy_") else [each for each in tensors if each.ndim]
            assert all(each.is_meta for each in together), f"{name} has tensors on two devices"
            if name in ("equal", "_local_scalar_dense"):
                return name == "equal"
        return function(*args, **(kwargs or {}))


def load_on_another_device(checkpoint, spec, ranks):
    """Load the last rank's shard into the Triton back end, and check that each matrix arrives whole on the device."""
    if not find_spec("triton"):  # the rest of the calling test does without it
        return
    from utilities.kernels.gpu.backend import TritonBackend

    class Checked(TritonBackend):
        def load_matrix(self, projection, gate=None):
            matrix = super().load_matrix(projection, gate)
            held = tree_leaves([vars(matrix.weight) or matrix.weight, matrix.bias])
            assert all(each.is_meta for each in held if isinstance(each, torch.Tensor))
            return matrix

    gpu, shard = replace(INTERPRETER, device=torch.device("meta")), Shard(spec, ranks - 1, ranks)
    weights = ShardedWeights(StoredWeights(checkpoint, spec, Converter(gpu.device)), shard)
    with LikeAGpu():
        assemble_decoder(weights, shard.spec, Checked(gpu, torch.float16, shard.spec.kv_caches))
