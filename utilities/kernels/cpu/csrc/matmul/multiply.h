// Rows times a panel, in tiles of fp32 sums. Linear layers, attention scores and attention outputs all use it.
//
// Each sum is a single chain of fused multiply-adds in order of depth, whatever the tile or thread. That is why a
// row's result does not depend on the rows beside it.
#pragma once

#include <array>
#include <utility>

#include "../simd.h"

// sums[rows, kPanelWidth] (+)= left[rows, depth] @ panel[depth, kPanelWidth]
template <class Weight>
struct Product {
  const float* left;
  Index left_stride;
  const Weight* panel;
  Index depth;
  float* sums;
  Index sums_stride;
  bool resume;           // add to the sums instead of starting at zero
  const void* upcoming;  // what the caller reads next, which is prefetched
  Index upcoming_bytes = kPanelWidth * sizeof(Weight);  // for each step of depth
};

constexpr Index kAccumulators = kRegisters * 3 / 4;
constexpr Index kTileRows = kAccumulators / 2;

// With few rows memory is the limit, and short passes keep the prefetch just ahead of the reads.
// With many, long passes spare the sums their trips through the cache.
constexpr Index depth_per_pass(Index rows) { return rows <= 4 * kTileRows ? 64 : 1024; }

// A tile spans the whole panel if that leaves registers for the weights. Otherwise it is two vectors wide.
constexpr Index tile_vecs(Index rows) { return (rows + 1) * kPanelVecs < kRegisters ? kPanelVecs : 2; }

// How a tile multiplies by one type of weight. bf16_tiles.h has other ways.
template <class Weight>
struct Arithmetic {
  static constexpr Index kParts = 1;  // how many floats of a row meet each step of the panel
  static Vec load_part(const Weight* from, Index /*part*/) { return load(from); }
  static Vec add_products(Vec inputs, Vec weights, Vec sums) { return fma(inputs, weights, sums); }
};

template <class Weight, Index kRows>
struct Tile : Arithmetic<Weight> {
  static void multiply(const Product<Weight>& product, Index first_row, const char* prefetch, Index prefetch_step) {
    constexpr Index kVecs = tile_vecs(kRows);
    const Index left_stride = product.left_stride, sums_stride = product.sums_stride, depth = product.depth;
    for (Index column = 0; column < kPanelWidth; column += kVecs * kLanes) {
      const float* left = product.left + first_row * left_stride;
      const Weight* panel = product.panel + column;
      float* out = product.sums + first_row * sums_stride + column;

      Vec sums[kRows * kVecs] = {};
      if (product.resume) {
#pragma GCC unroll 32
        for (Index i = 0; i < kRows * kVecs; ++i) sums[i] = load(out + i / kVecs * sums_stride + i % kVecs * kLanes);
      }
#pragma GCC unroll 2
      for (Index k = 0; k < depth; ++k, panel += kPanelWidth, prefetch += prefetch_step * kVecs / kPanelVecs) {
        __builtin_prefetch(prefetch);
#pragma GCC unroll 2
        for (Index part = 0; part < Tile::kParts; ++part) {
          if (kRegisters == 16 && part > 0) asm volatile("" : "+r"(panel));  // reload: no register is free to keep them
          Vec weights[kVecs];
#pragma GCC unroll 8
          for (Index v = 0; v < kVecs; ++v) weights[v] = Tile::load_part(panel + v * kLanes, part);
#pragma GCC unroll 16
          for (Index row = 0; row < kRows; ++row) {
            const Vec inputs = splat(left[row * left_stride + k * Tile::kParts + part]);
#pragma GCC unroll 8
            for (Index v = 0; v < kVecs; ++v) sums[row * kVecs + v] = Tile::add_products(inputs, weights[v], sums[row * kVecs + v]);
          }
        }
      }
#pragma GCC unroll 32
      for (Index i = 0; i < kRows * kVecs; ++i) store(out + i / kVecs * sums_stride + i % kVecs * kLanes, sums[i]);
    }
  }
};

template <class Weight, Index... kRowsLessOne>
constexpr auto tiles_by_height(std::integer_sequence<Index, kRowsLessOne...>) {
  return std::array{Tile<Weight, kRowsLessOne + 1>::multiply...};
}

// Cuts the rows into tiles of even height. Each prefetches its share, so memory stays busy during all of them.
template <class Weight>
void multiply(const Product<Weight>& product, Index rows) {
  static constexpr auto kTiles = tiles_by_height<Weight>(std::make_integer_sequence<Index, kTileRows>{});
  const Index tiles = ceil_div(rows, kTileRows);
  const Index height = rows / tiles, taller = rows % tiles;
  const Index prefetch_step = ceil_div(product.upcoming_bytes, tiles);
  const char* prefetch = static_cast<const char*>(product.upcoming);
  for (Index tile = 0, row = 0; tile < tiles; ++tile, prefetch += prefetch_step * product.depth) {
    const Index tile_rows = height + (tile < taller);
    kTiles[tile_rows - 1](product, row, prefetch, prefetch_step);
    row += tile_rows;
  }
}
