"""Read checkpoints that are quantized already, each matrix as a `QuantizedTensor`.

    gptq.py        GPTQ and AWQ, which store a matrix in much the same way
    compressed.py  compressed-tensors, and the FP8 checkpoints that resemble it
    modelopt.py    NVIDIA's ModelOpt, which resembles it too
    mxfp4.py       gpt-oss's 4-bit floats

Each reader extends `Tensors`. GGUF is a kind of file as well as a method, so it has its own package beside this one.
"""

from __future__ import annotations

from pydantic import ValidationError

from utilities.checkpoint.gguf.tensors import GgufTensors
from utilities.checkpoint.quantized.compressed import CompressedTensors, Fp8Tensors
from utilities.checkpoint.quantized.gptq import AwqTensors, GptqTensors
from utilities.checkpoint.quantized.modelopt import ModelOptTensors
from utilities.checkpoint.quantized.mxfp4 import Mxfp4Tensors
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import Tensors, unsupported_setting
from utilities.errors import LoadError, describe_validation_error
from utilities.quantization.converter import IN_TORCH, Converter

READERS: dict[str, type[Tensors]] = {
    "awq": AwqTensors,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8Tensors,
    "fp8": Fp8Tensors,
    "gguf": GgufTensors,
    "gptq": GptqTensors,
    "modelopt": ModelOptTensors,
    "mxfp4": Mxfp4Tensors,
}


def open_tensors(checkpoint: Checkpoint, converter: Converter = IN_TORCH, keeps_fp8: bool = False) -> Tensors:
    """Return the reader for a checkpoint's tensors, or raise `UnsupportedError` for a method that we lack."""
    if checkpoint.quantization_config is None:
        return Tensors(checkpoint, converter)
    method = checkpoint.quantization_config.get("quant_method")
    if method not in READERS:
        raise unsupported_setting("quant_method", method)
    try:
        tensors = READERS[method](checkpoint, converter)
    except ValidationError as error:
        raise LoadError(describe_validation_error(error, prefix="config.json: quantization_config.")) from None
    tensors.keeps_fp8 = keeps_fp8
    return tensors
