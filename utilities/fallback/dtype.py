"""Choose the type in which transformers computes on a CPU, and tell how much memory the weights then take."""

from __future__ import annotations

import logging

import torch

from utilities.checkpoint.files import weight_files
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import FLOAT_TYPES
from utilities.kernels.cpu.library import CPUINFO
from utilities.kernels.interface import dtype_name
from utilities.model.recipes import RECIPES
from utilities.quantization.formats import MAX_BLOCK_SIZE
from utilities.system.machine import available_memory

logger = logging.getLogger(__name__)

# Any one of these flags means that the processor, x86 or Arm, multiplies in the type without converting it.
NATIVE_ARITHMETIC_FLAGS = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "asimdhp"},
}
MAX_WEIGHTS_SHARE_OF_FREE_RAM = 0.7  # the KV cache and the activations need the remainder


def should_widen_to_fp32(checkpoint: Checkpoint) -> bool:
    """Return whether to load a 16-bit checkpoint in fp32, and log why.

    torch emulates 16-bit arithmetic on a CPU that lacks it, which makes prompts several times slower.
    """
    stored = stored_dtype(checkpoint)
    cpu_flags = CPUINFO.read_text().split() if CPUINFO.is_file() else []
    if stored not in NATIVE_ARITHMETIC_FLAGS or NATIVE_ARITHMETIC_FLAGS[stored].intersection(cpu_flags):
        return False

    name = dtype_name(stored)
    fp32_bytes = 2 * _stored_bytes(checkpoint)
    if fp32_bytes > MAX_WEIGHTS_SHARE_OF_FREE_RAM * available_memory():
        logger.warning(
            "Computing in %s, which is slow on this CPU, because the weights would take %.1f GB in fp32. With more "
            "free memory, prompts would be several times faster.",
            name,
            fp32_bytes / 1e9,
        )
        return False
    logger.info(
        "Computing in fp32, because this CPU has no %s arithmetic. Set option.dtype=%s to halve the memory.", name, name
    )
    return True


def loaded_bytes(checkpoint: Checkpoint, dtype: str, quantize: str | None = None) -> int:
    """Estimate the memory that the weights take with this option.dtype, or the least under this option.quantize."""
    if checkpoint.quantization_config or (dtype == "auto" and not quantize):
        return _stored_bytes(checkpoint)
    weights = _stored_bytes(checkpoint) // commonest_dtype(checkpoint).itemsize
    if quantize:
        return int(weights * RECIPES[quantize](None, MAX_BLOCK_SIZE, False).bytes_per_weight)
    itemsize: int = getattr(torch, dtype).itemsize
    return weights * itemsize


def _stored_bytes(checkpoint: Checkpoint) -> int:
    return sum(file.stat().st_size for file in weight_files(checkpoint.folder))


def commonest_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the type that most weights have in the files. A fine-tune's config often still states its base's."""
    tensors = checkpoint.meta_tensors
    return max(FLOAT_TYPES, key=lambda dtype: sum(each.numel() for each in tensors if each.dtype == dtype))


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the type that transformers would choose: the config's, or else that of the first weight."""
    if checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype"):
        return checkpoint.stated_dtype
    tensors = map(checkpoint.read, checkpoint.tensor_names)
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), checkpoint.stated_dtype)
