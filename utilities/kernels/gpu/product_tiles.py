"""How a matrix product is cut into Triton programs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch

from utilities.kernels.gpu.gpu_info import AMPERE, GpuInfo
from utilities.kernels.gpu.packing import SLAB
from utilities.kernels.gpu.tuning import choose_tile
from utilities.quantization.formats import WeightFormat

HOPPER = (9, 0)
MIN_ROWS = 16  # the fewest that tensor cores multiply
MAX_ROWS = 2048  # beyond this, more rows are only more of the same tiles
COST_OF_A_PROGRAM = 2  # starting its loads and storing its sums, in steps of its loop


@dataclass(frozen=True)
class Product:
    """What a tile is chosen for."""

    rows: int  # for each matrix, as `round_rows` returns them
    outputs: int
    inputs: int
    matrices: int  # how many experts are in use
    format: WeightFormat | None
    dtype: torch.dtype


@dataclass(frozen=True)
class ProductTile:
    """One program's share: it takes `depth` inputs at a step, over one of `splits` parts of them all."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1


def round_rows(rows: int) -> int:
    """Round up to a power of two, or to a multiple of 64 while the number of tiles matters."""
    if 64 < rows <= 256:
        return math.ceil(rows / 64) * 64
    return min(max(1 << (rows - 1).bit_length(), MIN_ROWS), MAX_ROWS)


def choose_product_tile(product: Product, gpu: GpuInfo) -> ProductTile:
    return choose_tile(product, _default(product, gpu), _candidates(product, gpu), gpu)


@cache
def _default(product: Product, gpu: GpuInfo) -> ProductTile:
    return _with_splits(_shapes(product, gpu)[0], product, gpu)


def _candidates(product: Product, gpu: GpuInfo) -> Iterator[ProductTile]:
    default = _default(product, gpu)
    for splits in (default.splits // 2, default.splits * 2, 1):
        if 1 <= splits <= math.ceil(product.inputs / default.depth) and product.rows <= 256:
            yield replace(default, splits=splits)
    for shape in _shapes(product, gpu)[1:]:
        yield _with_splits(shape, product, gpu)


def _shapes(product: Product, gpu: GpuInfo) -> list[ProductTile]:
    """Return the tiles worth trying, the likeliest first. That one fits the 99 KiB of shared memory on sm_86.

    They are wide rather than tall, because Triton has several warps unpack the same weights in a tall one.
    """
    depth = SLAB if product.format else 64
    if gpu.capability < AMPERE or product.dtype.itemsize > 2:  # without tensor cores, more would spill
        return [ProductTile(16, columns, SLAB if product.format else 32, 4, 2) for columns in (32, 16)]
    if product.rows <= 16:
        return [ProductTile(16, 64, SLAB, 4, 4), ProductTile(16, 128, depth, 4, 4), ProductTile(16, 64, SLAB, 4, 6)]
    if product.rows <= 32:
        small = ProductTile(32, 128, depth, 4, 3 if product.format and product.format.bits == 8 else 4)
        return [small, replace(small, columns=64, depth=SLAB), replace(small, warps=8)]
    middle, large = ProductTile(64, 128, depth, 8, 3), ProductTile(128, 128, depth, 8, 3)
    if product.rows <= 64:
        return [middle, replace(middle, warps=4), replace(middle, columns=64, warps=4)]
    # Only Hopper's tensor cores read the inputs from shared memory. Others have no registers left to unpack in.
    if _count_tiles(large, product) < gpu.multiprocessors or (product.format and gpu.capability != HOPPER):
        return [middle, large, replace(middle, warps=4)]
    return [large, replace(large, rows=256), replace(large, columns=256), middle]


def _count_tiles(tile: ProductTile, product: Product) -> int:
    return product.matrices * math.ceil(product.rows / tile.rows) * math.ceil(product.outputs / tile.columns)


def _with_splits(tile: ProductTile, product: Product, gpu: GpuInfo) -> ProductTile:
    """Split the inputs until every multiprocessor has a program, and further if that shares the work more evenly.

    With few rows it needs two, to keep enough loads under way to saturate the memory.
    """
    tiles, steps = _count_tiles(tile, product), math.ceil(product.inputs / tile.depth)
    if tiles >= gpu.multiprocessors * 3 // 2 or (tiles >= gpu.multiprocessors and tile.rows > 32):
        return tile
    fewest = min(math.ceil(gpu.multiprocessors * (2 if tile.rows <= 32 else 1) / tiles), steps)

    def longest_wait(splits: int) -> int:
        return math.ceil(tiles * splits / gpu.multiprocessors) * (math.ceil(steps / splits) + COST_OF_A_PROGRAM)

    return replace(tile, splits=min(range(fewest, min(2 * fewest, steps) + 1), key=longest_wait))
