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


def choose_block(rows: int, element_bytes: int, gpu: GpuInfo) -> tuple[int, int, int]:
    """Return the rows, columns and depth of one program's block, for a product with this many rows."""
    if gpu.capability < AMPERE or element_bytes > 2:
        return BLOCK_WITHOUT_TENSOR_CORES
    return DECODING_BLOCK if rows <= 2 * TENSOR_CORE_ROWS else PREFILLING_BLOCK


def int8_linear(x: Tensor, projection: Projection, gpu: GpuInfo) -> Tensor:
    """Return `x @ weight.T + bias` for a projection in the int8 format."""
    assert projection.format is not None
    outputs, inputs = projection.weight.shape
    out = x.new_empty(len(x), outputs)
    rows, columns, depth = choose_block(len(x), x.itemsize, gpu)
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
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)  # a head can pass 2 GiB
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first in range(0, INPUTS, BLOCK_DEPTH):
        k = first + tl.arange(0, BLOCK_DEPTH)[None, :]
        left = tl.load(x + row * x_stride + k, (row < rows) & (k < INPUTS), 0.0)
        right = load_weights(
            weights, scales, column, column < outputs, first, left, INPUTS, GROUP, BLOCK_COLUMNS, BLOCK_DEPTH
        )
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, column < outputs, 0.0)[None, :]
    tl.store(out + row.to(tl.int64) * outputs + column[None, :], sums, (row < rows) & (column[None, :] < outputs))


@triton.jit
def load_weights(
    weights, scales, weight_row, live, first, like, INPUTS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Load [BLOCK_COLUMNS, BLOCK_DEPTH] weights from input `first` on, in the type of `like`. int8 ones have scales."""
    k = first + tl.arange(0, BLOCK_DEPTH)[None, :]
    values = tl.load(weights + weight_row[:, None] * INPUTS + k, live[:, None] & (k < INPUTS), 0)
    if scales is not None:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        BLOCK_GROUPS: tl.constexpr = BLOCK_DEPTH // GROUP
        group = first // GROUP + tl.arange(0, BLOCK_GROUPS)[None, :]
        scale = tl.load(scales + weight_row[:, None] * GROUPS + group, live[:, None] & (group < GROUPS), 0.0)
        scale = scale.to(tl.float32) if like.dtype == tl.float32 else scale
        groups = tl.reshape(values, [BLOCK_COLUMNS, BLOCK_GROUPS, GROUP]).to(scale.dtype) * scale[:, :, None]
        values = tl.reshape(groups, [BLOCK_COLUMNS, BLOCK_DEPTH])
    return values.to(like.dtype)
