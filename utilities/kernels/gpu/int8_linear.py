"""The Triton kernel for int8 weights. They cross the memory bus as int8, and are widened in registers."""

import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo
from utilities.kernels.gpu.tiling import TENSOR_CORE_ROWS
from utilities.quantization.formats import Projection

# Rows, columns and depth. With few rows memory is the limit, and narrow blocks make enough programs to saturate it.
DECODING_BLOCK = (TENSOR_CORE_ROWS, 32, 256)
PREFILLING_BLOCK = (64, 128, 64)
BLOCK_WITHOUT_TENSOR_CORES = (TENSOR_CORE_ROWS, 32, 32)


def int8_linear(x: Tensor, projection: Projection, gpu: GpuInfo) -> Tensor:
    """Return `x @ weight.T + bias` for a projection in the int8 format."""
    assert projection.format is not None
    outputs, inputs = projection.weight.shape
    out = x.new_empty(len(x), outputs)
    rows, columns, depth = DECODING_BLOCK if len(x) <= 2 * TENSOR_CORE_ROWS else PREFILLING_BLOCK
    if gpu.capability < AMPERE or x.itemsize > 2:
        rows, columns, depth = BLOCK_WITHOUT_TENSOR_CORES
    int8_linear_kernel[triton.cdiv(len(x), rows), triton.cdiv(outputs, columns)](
        x, projection.weight, projection.scales, projection.bias, out, len(x), outputs, x.stride(0),
        INPUTS=inputs, GROUP=projection.format.group_size,
        BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, BLOCK_DEPTH=depth,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def int8_linear_kernel(
    x, weights, scales, bias, out, rows, outputs, x_stride, INPUTS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one block of the output. Neighbouring programs read the same weights, so most reads hit the cache."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    BLOCK_GROUPS: tl.constexpr = BLOCK_DEPTH // GROUP
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)  # a head can pass 2 GiB
    live = column[:, None] < outputs
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first in range(0, INPUTS, BLOCK_DEPTH):
        k, group = first + tl.arange(0, BLOCK_DEPTH)[None, :], first // GROUP + tl.arange(0, BLOCK_GROUPS)[None, :]
        left = tl.load(x + row * x_stride + k, (row < rows) & (k < INPUTS), 0.0)
        values = tl.load(weights + column[:, None] * INPUTS + k, live & (k < INPUTS), 0)
        scale = tl.load(scales + column[:, None] * GROUPS + group, live & (group < GROUPS), 0.0)
        scale = scale.to(tl.float32) if x.dtype.element_ty == tl.float32 else scale
        right = tl.reshape(values, [BLOCK_COLUMNS, BLOCK_GROUPS, GROUP]).to(scale.dtype) * scale[:, :, None]
        right = tl.reshape(right, [BLOCK_COLUMNS, BLOCK_DEPTH]).to(left.dtype)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, column < outputs, 0.0)[None, :]
    tl.store(out + row.to(tl.int64) * outputs + column[None, :], sums, (row < rows) & (column[None, :] < outputs))
