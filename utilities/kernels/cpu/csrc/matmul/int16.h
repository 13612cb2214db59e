// The matrix kernel that rounds fp32 weights and inputs to int16, of which one x86 instruction adds two products to a lane.
//
// Each row and each output has one scale, which makes it at most 46,000 levels long. By Cauchy and Schwarz their product
// then fits int32, so a sum is exact and needs no scale along the way. A level is about as fine as fp16 is for a typical
// element, and a few outliers cost little, since it is the length that sets the scale.
#pragma once

#include <vector>

#include "kernel.h"
#include "multiply.h"

namespace int16 {

// Two steps of depth. A `Product` holds each pair of its rows, and each int32 sum, in the place of a float.
struct Pair {
  int16_t levels[2];
};

constexpr Index kPairsAtOnce = 4;  // a matrix's depth is padded to these

}  // namespace int16

template <Index kRows>
struct Tile<int16::Pair, kRows> {
  static void multiply(const Product<int16::Pair>& product, Index first_row, const char* prefetch, Index prefetch_step) {
    // An address can add a stride once or twice, so three rows share a pointer. There are too few registers for one each.
    constexpr Index kVecs = tile_vecs(kRows), kPointers = ceil_div(kRows, 3), kPairs = int16::kPairsAtOnce;
    Index stride = product.left_stride * sizeof(float);
    const Index prefetch_bytes = prefetch_step * kPairs * kVecs / kPanelVecs;
    for (Index column = 0; column < kPanelWidth; column += kVecs * kLanes) {
      const auto sum_at = [&](Index i) { return product.sums + (first_row + i / kVecs) * product.sums_stride + column + i % kVecs * kLanes; };
      const char* rows[kPointers];
      for (Index i = 0; i < kPointers; ++i) rows[i] = reinterpret_cast<const char*>(product.left) + (first_row + 3 * i) * stride;
      IntVec sums[kRows * kVecs] = {};
      if (product.resume) {
#pragma GCC unroll 32
        for (Index i = 0; i < kRows * kVecs; ++i) sums[i] = read_as<IntVec>(sum_at(i));
      }
      const int16::Pair *panel = product.panel + column, *end = panel + product.depth * kPanelWidth;
      for (; panel < end; prefetch += prefetch_bytes) {
        for (Index line = 0; line < prefetch_bytes; line += kCacheLine) __builtin_prefetch(prefetch + line, 0, 2);
#pragma GCC unroll 4
        for (Index pair = 0; pair < kPairs; ++pair, panel += kPanelWidth) {
          IntVec weights[kVecs];
#pragma GCC unroll 8
          for (Index v = 0; v < kVecs; ++v) weights[v] = read_as<IntVec>(panel + v * kLanes);
#pragma GCC unroll 16
          for (Index row = 0; row < kRows; ++row) {
            const IntVec inputs = IntVec{} + read_as<int32_t>(rows[row / 3] + row % 3 * stride + pair * sizeof(float));
#pragma GCC unroll 8
            for (Index v = 0; v < kVecs; ++v) add_pair_products(inputs, weights[v], sums[row * kVecs + v]);
          }
        }
#pragma GCC unroll 4
        for (const char*& pointer : rows) {
          pointer += kPairs * sizeof(float);
          asm("" : "+r"(pointer), "+r"(stride));  // or the compiler gives each row its own again
        }
      }
#pragma GCC unroll 32
      for (Index i = 0; i < kRows * kVecs; ++i) store(sum_at(i), Vec(sums[i]));
    }
  }
};

namespace int16 {

// Rounds a vector, pads it with zeros, and returns its scale. That is not finite if an element is not.
inline float round_vector(const float* __restrict values, Index size, AliasedInt16* __restrict levels) {
  constexpr float kLargestLevel = 32767, kLargestLength = 46000, kSmallestScale = 1e-30f;
  Vec squares{}, peaks{};
  const auto measure = [&](Vec x) { squares = fma(x, x, squares), peaks = max(peaks, max(x, -x)); };
  Index k = 0;
  for (; k + kLanes <= size; k += kLanes) measure(load(values + k));
  Vec rest{};
  for (Index lane = 0; k + lane < size; ++lane) rest[lane] = values[k + lane];
  measure(rest);
  const float scale = std::max({std::sqrt(sum_of(squares)) / kLargestLength, max_of(peaks) / kLargestLevel, kSmallestScale});
  const float inverse = 1 / scale;
  for (k = 0; k < size; ++k) {
    const float shifted = values[k] * inverse + kRounder;  // the low bits of which are the integer
    levels[k] = int16_t(read_as<int32_t>(&shifted));
  }
  for (; k % (2 * kPairsAtOnce); ++k) levels[k] = 0;
  return scale;
}

// A panel is [pairs, kPanelWidth] and then each output's scale. A rounded row is its pairs and then its scale.
struct Kernel : ::Kernel {
  static Index pairs_of(const Matrix& matrix) { return round_up(matrix.depth, 2 * kPairsAtOnce) / 2; }
  static const float* scales_of(const Matrix& matrix, Index panel) {
    return panel_of<float>(matrix, panel) + pairs_of(matrix) * kPanelWidth;
  }

  Index panel_bytes(const Matrix& matrix) const override { return rounded_width(matrix) * kPanelWidth * sizeof(Pair); }

  void pack(const Matrix& matrix, const Weights& weights, Index panel, char* out) const override {
    const Index width = rounded_width(matrix);
    std::vector<float> rounded(kPanelWidth * width);
    for (Index column = 0; column < kPanelWidth; ++column) {
      round_row(matrix, reinterpret_cast<const float*>(weights.values.row(panel, column)), &rounded[column * width]);
    }
    transpose<Pair>({reinterpret_cast<const char*>(rounded.data()), width * Index(sizeof(Pair)), nullptr}, 0, 0, width, out);
  }

  Index rounded_width(const Matrix& matrix) const override { return pairs_of(matrix) + 1; }

  void round_row(const Matrix& matrix, const float* row, float* rounded) const override {
    rounded[pairs_of(matrix)] = round_vector(row, matrix.depth, reinterpret_cast<AliasedInt16*>(rounded));
  }

  void run(const Matrix& matrix, const Task& task) const override {
    const Index pairs = pairs_of(matrix), pass = depth_per_pass(task.rows);
    for (Index i = 0; i < task.panels; ++i) {
      float* sums = task.sums_of(i);
      for (Index k = 0; k < pairs; k += pass) {
        const Index length = std::min(pass, pairs - k);
        const Pair* steps = panel_of<Pair>(matrix, task.first_panel + i) + k * kPanelWidth;
        multiply<Pair>({task.left + k, task.stride, steps, length, sums, kPanelWidth, k > 0, steps + length * kPanelWidth}, task.rows);
      }
      const float* scales = scales_of(matrix, task.first_panel + i);
      for (Index row = 0; row < task.rows; ++row, sums += kPanelWidth) {
        const float row_scale = task.left[row * task.stride + pairs];
        for (Index column = 0; column < kPanelWidth; column += kLanes) {
          store(sums + column, __builtin_convertvector(IntVec(load(sums + column)), Vec) * load(scales + column) * row_scale);
        }
      }
    }
  }

  void add_weights(const Matrix& matrix, Index output, Index width, float* out) const override {
    const Pair* column = panel_of<Pair>(matrix, output / kPanelWidth) + output % kPanelWidth;
    const float scale = scales_of(matrix, output / kPanelWidth)[output % kPanelWidth];
    for (Index k = 0; k < width; ++k) out[k] += column[k / 2 * kPanelWidth].levels[k % 2] * scale;
  }
};

}  // namespace int16
