// The matrix kernel for fp32, fp16 and bf16 weights, which it widens and multiplies in fp32 with the tiles of multiply.h.
#pragma once

#include "kernel.h"
#include "multiply.h"

// A panel is [depth, kPanelWidth]: in 16 bits, one cache line per step of depth.
template <class Weight>
struct FloatKernel : AdapterKernel {
  Index panel_bytes(const Matrix& matrix) const override { return matrix.depth * kPanelWidth * sizeof(Weight); }

  void pack(const Matrix& matrix, const Weights& weights, Index panel, char* out) const override {
    transpose<Weight>(weights.values, panel, 0, matrix.depth, out);
  }

  void multiply(const Matrix& matrix, Index panel, const float* left, Index stride, Index rows, float* sums) const override {
    const Index pass = depth_per_pass(rows), depth = matrix.depth;
    const Weight* weights = panel_of<Weight>(matrix, panel);
    for (Index k = 0; k < depth; k += pass) {
      const Index length = std::min(pass, depth - k);
      const Weight* steps = weights + k * kPanelWidth;
      ::multiply<Weight>({left + k, stride, steps, length, sums, kPanelWidth, k > 0, steps + length * kPanelWidth}, rows);
    }
  }

  void multiply_adapter(const Matrix& matrix, Index panel, const float* left, Index stride, Index rows, float* sums,
                        Index sums_stride, bool resume) const override {
    const Weight *weights = panel_of<Weight>(matrix, panel), *upcoming = panel_of<Weight>(matrix, panel + 1);
    ::multiply<Weight>({left, stride, weights, matrix.depth, sums, sums_stride, resume, upcoming}, rows);
  }

  void multiply_lone_row(const Matrix& matrix, Index first_panel, const float* row, float* out) const override {
    constexpr Index kVecs = kTaskPanels * kPanelVecs;
    const Index depth = matrix.depth, size = depth * kPanelWidth;
    const Weight* panels = panel_of<Weight>(matrix, first_panel);
    Vec sums[kVecs] = {};
    for (Index k = 0; k < depth; ++k) {
      const Weight* step = panels + k * kPanelWidth;
      prefetch_lone_panels(step, panels, size * sizeof(Weight));
      const Vec value = splat(row[k]);
#pragma GCC unroll 24
      for (Index v = 0; v < kVecs; ++v) sums[v] = fma(value, load(step + v / kPanelVecs * size + v % kPanelVecs * kLanes), sums[v]);
    }
#pragma GCC unroll 24
    for (Index v = 0; v < kVecs; ++v) store(out + v * kLanes, sums[v]);
  }

  void add_weights(const Matrix& matrix, Index output, Index width, float* out) const override {
    const Weight* column = panel_of<Weight>(matrix, output / kPanelWidth) + output % kPanelWidth;
    for (Index k = 0; k < width; ++k) out[k] += widen(column[k * kPanelWidth]);
  }
};
