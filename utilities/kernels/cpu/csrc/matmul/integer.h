// The matrix kernel for int8 weights: rows rounded to int16, times a panel of groups.
//
// A group's products add up exactly, in integers, and the groups are then added in order of depth. So here too a row's
// result does not depend on the rows beside it.
#pragma once

#include <cmath>

#include "kernel.h"
#include "multiply.h"

// How many of an output's int8 weights share a scale.
constexpr Index kGroupDepth = 32;

// A panel is a run of these. Steps come in pairs, because one instruction multiplies and adds two.
struct Int8Group {
  int8_t values[kGroupDepth / 2][kPanelWidth][2];
  Fp16 scales[kPanelWidth];
};

// `left` holds two int16 in the place of each float, and `depth` counts groups.
template <Index kRows>
struct Tile<Int8Group, kRows> {
  static void multiply(const Product<Int8Group>& product, Index first_row, const char* prefetch, Index prefetch_step) {
    // There is one register less to spare than in fp32, since each product waits in one.
    constexpr Index kVecs = (kRows + 1) * kPanelVecs + 1 < kRegisters ? kPanelVecs : 2, kPairs = kGroupDepth / 2;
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

struct Int8Kernel : PanelKernel {
  Index panel_bytes(const Matrix& matrix) const override { return matrix.depth / kGroupDepth * sizeof(Int8Group); }

  void pack(const Matrix& matrix, const Weights& weights, Index panel, char* out) const override {
    auto* groups = reinterpret_cast<Int8Group*>(out);
    for (Index i = 0; i < matrix.depth / kGroupDepth; ++i) {
      transpose<int16_t>(weights.values, panel, i * kGroupDepth / 2, kGroupDepth / 2, groups[i].values);
      transpose<Fp16>(weights.scales, panel, i, 1, groups[i].scales);
    }
  }

  // A row of int16 is followed by the float that scales it back.
  Index rounded_width(const Matrix& matrix) const override { return matrix.depth / 2 + 1; }

  void round_row(const Matrix& matrix, const float* __restrict row, float* __restrict rounded) const override {
    const Index depth = matrix.depth;
    // Magnitudes order as their bits do, and this way a NaN wins, so it reaches the output.
    int32_t largest = 0;
    for (Index k = 0; k < depth; ++k) largest = std::max(largest, read_as<int32_t>(row + k) & INT32_MAX);
    const float peak = std::max(read_as<float>(&largest), 1e-30f), factor = INT16_MAX / peak;
    auto* values = reinterpret_cast<AliasedInt16*>(rounded);
    for (Index k = 0; k < depth; ++k) {
      const float shifted = row[k] * factor + kRounder;  // the low bits of which are the integer
      values[k] = int16_t(read_as<int32_t>(&shifted));
    }
    rounded[depth / 2] = peak / INT16_MAX;
  }

  static void scale_back(const Matrix& matrix, const float* rounded, Index count, float* sums) {
    const float scale = rounded[matrix.depth / 2];
    for (Index i = 0; i < count; ++i) sums[i] *= scale;
  }

  void multiply(const Matrix& matrix, Index panel, const float* left, Index stride, Index rows, float* sums) const override {
    const Index pass = depth_per_pass(rows) / kGroupDepth, count = matrix.depth / kGroupDepth;
    const Int8Group* groups = panel_of<Int8Group>(matrix, panel);
    for (Index i = 0; i < count; i += pass) {
      const Index length = std::min(pass, count - i);
      ::multiply<Int8Group>({left + i * kGroupDepth / 2, stride, groups + i, length, sums, kPanelWidth, i > 0,
                             groups + i + length, sizeof(Int8Group)}, rows);
    }
    for (Index row = 0; row < rows; ++row) scale_back(matrix, left + row * stride, kPanelWidth, sums + row * kPanelWidth);
  }

  void multiply_lone_row(const Matrix& matrix, Index first_panel, const float* row, float* __restrict sums) const override {
    constexpr Index kVecs = kTaskPanels * kPanelVecs;
    const Index count = matrix.depth / kGroupDepth;
    const float* left = row;
    const Int8Group* panels = panel_of<Int8Group>(matrix, first_panel);
    std::fill_n(sums, kTaskPanels * kPanelWidth, 0.f);
    for (const Int8Group* group = panels; group < panels + count; ++group) {
      IntVec dots[kVecs] = {};
#pragma GCC unroll 1
      for (Index pair = 0; pair < kGroupDepth / 2; ++pair) {
        prefetch_lone_panels(group->values[pair], panels, count * sizeof(Int8Group));
        const IntVec values = IntVec{} + read_as<int32_t>(left++);
#pragma GCC unroll 24
        for (Index v = 0; v < kVecs; ++v) {
          add_pair_products(values, load_pairs(group[v / kPanelVecs * count].values[pair][v % kPanelVecs * kLanes]), dots[v]);
        }
      }
      prefetch_lone_panels(group->scales, panels, count * sizeof(Int8Group));
#pragma GCC unroll 24
      for (Index v = 0; v < kVecs; ++v) {
        const Vec scales = load(group[v / kPanelVecs * count].scales + v % kPanelVecs * kLanes);
        store(sums + v * kLanes, fma(__builtin_convertvector(dots[v], Vec), scales, load(sums + v * kLanes)));
      }
    }
    scale_back(matrix, row, kTaskPanels * kPanelWidth, sums);
  }

  void add_weights(const Matrix& matrix, Index output, Index width, float* out) const override {
    const Int8Group* groups = panel_of<Int8Group>(matrix, output / kPanelWidth);
    const Index column = output % kPanelWidth;
    for (Index k = 0; k < width; ++k) {
      const Int8Group& group = groups[k / kGroupDepth];
      out[k] += group.values[k % kGroupDepth / 2][column][k % 2] * widen(group.scales[column]);
    }
  }
};
