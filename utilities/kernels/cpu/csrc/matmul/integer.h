// The matrix kernel for int8 weights: rows rounded to int16, times a panel of groups.
//
// A group's products add up exactly, in integers, and the groups are then added in order of depth. So here too a row's
// result does not depend on the rows beside it.
#pragma once

#include <cmath>

#include "multiply.h"

namespace integer {

// A row of int16 is followed by the float that scales it back.
inline float& scale_of(float* rounded, Index depth) { return rounded[depth / 2]; }

// `row` has `depth` inputs, which is a whole number of groups.
inline void round_row(const float* __restrict row, Index depth, float* __restrict rounded) {
  // Magnitudes order as their bits do, and this way a NaN wins, so it reaches the output.
  int32_t largest = 0;
  for (Index k = 0; k < depth; ++k) largest = std::max(largest, read_as<int32_t>(row + k) & INT32_MAX);
  const float peak = std::max(read_as<float>(&largest), 1e-30f), factor = INT16_MAX / peak;
  auto* values = reinterpret_cast<AliasedInt16*>(rounded);
  for (Index k = 0; k < depth; ++k) {
    const float shifted = row[k] * factor + kRounder;  // the low bits of which are the integer
    values[k] = int16_t(read_as<int32_t>(&shifted));
  }
  scale_of(rounded, depth) = peak / INT16_MAX;
}

// The width of a tile, in vectors. There is one register less to spare than in fp32, since each product waits in one.
constexpr Index tile_vecs(Index rows) { return (rows + 1) * kPanelVecs + 1 < kRegisters ? kPanelVecs : 2; }

// Adds the first `width` weights of one output to `out`, which is how an embedding is looked up.
inline void add_weights(const Matrix& matrix, Index output, Index width, float* out) {
  const auto* groups = static_cast<const Int8Group*>(matrix.data) + output / kPanelWidth * (matrix.depth / kGroupDepth);
  const Index column = output % kPanelWidth;
  for (Index k = 0; k < width; ++k) {
    const Int8Group& group = groups[k / kGroupDepth];
    out[k] += group.values[k % kGroupDepth / 2][column][k % 2] * widen(group.scales[column]);
  }
}

}  // namespace integer

// `left` holds two int16 in the place of each float, and `depth` counts groups.
template <Index kRows>
struct Tile<Int8Group, kRows> {
  static constexpr Index kPrefetchBytes = sizeof(Int8Group);

  static void multiply(const Product<Int8Group>& product, Index first_row, const char* prefetch, Index prefetch_step) {
    constexpr Index kVecs = integer::tile_vecs(kRows), kPairs = kGroupDepth / 2;
    const Index left_stride = product.left_stride, sums_stride = product.sums_stride;
    const float* left = product.left + first_row * left_stride;
    float* const sums = product.sums + first_row * sums_stride;
    if (!product.resume) {
#pragma GCC unroll 32
      for (Index i = 0; i < kRows * kPanelVecs; ++i) store(sums + i / kPanelVecs * sums_stride + i % kPanelVecs * kLanes, Vec{});
    }

    for (const Int8Group *group = product.panel, *end = group + product.depth; group < end; ++group, left += kPairs) {
      for (Index line = 0; line < prefetch_step; line += kCacheLine) __builtin_prefetch(prefetch + line);
      prefetch += prefetch_step;
      for (Index column = 0; column < kPanelWidth; column += kVecs * kLanes) {
        IntVec dots[kRows * kVecs] = {};
#pragma GCC unroll 4
        for (Index pair = 0; pair < kPairs; ++pair) {
          IntVec weights[kVecs];
#pragma GCC unroll 8
          for (Index v = 0; v < kVecs; ++v) weights[v] = load_pairs(group->values[pair][column + v * kLanes]);
#pragma GCC unroll 16
          for (Index row = 0; row < kRows; ++row) {
            const IntVec values = IntVec{} + read_as<int32_t>(left + row * left_stride + pair);
#pragma GCC unroll 8
            for (Index v = 0; v < kVecs; ++v) add_pair_products(values, weights[v], dots[row * kVecs + v]);
          }
        }
#pragma GCC unroll 8
        for (Index v = 0; v < kVecs; ++v) {
          const Vec scales = load(group->scales + column + v * kLanes);
#pragma GCC unroll 16
          for (Index row = 0; row < kRows; ++row) {
            float* sum = sums + row * sums_stride + column + v * kLanes;
            store(sum, fma(__builtin_convertvector(dots[row * kVecs + v], Vec), scales, load(sum)));
          }
        }
      }
    }
  }
};
