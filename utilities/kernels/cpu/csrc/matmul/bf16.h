// The matrix kernel for bf16 weights. It holds them in 12 bits, and multiplies them with the tiles of bf16_tiles.h.
//
// Each pass unpacks a part of a panel into the L1 cache, where all of the rows share it.
#pragma once

#include <vector>

#include "bf16_tiles.h"
#include "kernel.h"
#include "twelve_bits.h"

namespace bf16 {

// Unpacked, a panel is [depth / kRun, kPanelWidth] runs. Zeros fill its depth up to a multiple of kDepthStep.
constexpr Index kRun = Bf16Run::kLength, kDepthStep = 32;
constexpr Index kInputsPerFloat = kHasBf16Products ? 2 : 1;
constexpr Index kStoredStepBytes = kRun * kPanelWidth * 3 / 2;

inline Index padded_depth(const Matrix& matrix) { return round_up(matrix.depth, kDepthStep); }

template <Index kDepth>
struct alignas(kCacheLine) Unpacked {
  Bf16Run runs[kDepth / kRun * kPanelWidth];
};

// Unpacks some neighbouring panels side by side.
class Unpacker {
 public:
  Unpacker(const Matrix& matrix, Index first_panel, Index panels) : matrix_(matrix), first_panel_(first_panel), panels_(panels) {
    for (Index i = 0; i < panels; ++i) readers_[i] = {panel_of(matrix, first_panel + i), matrix.exceptions};
  }

  // Returns the address that far ahead in what is read of panel `i`. Past its end, that is in the next task's panel.
  const char* ahead(Index i, Index bytes) const {
    const char* address = readers_[i].next_byte() + bytes;
    return address < panel_of(matrix_, first_panel_ + i + 1) ? address : address + (panels_ - 1) * matrix_.panel_bytes;
  }

  // Unpacks the next `depth` steps of panel `i`, and prefetches as much from further on.
  void unpack(Index i, Index depth, Bf16Run* out) {
    constexpr Index kBytesAhead = 1024;
    readers_[i].read(depth * kPanelWidth, reinterpret_cast<Bf16*>(out), ahead(i, kBytesAhead));
  }

 private:
  const Matrix& matrix_;
  const Index first_panel_, panels_;
  twelve_bits::Reader readers_[kTaskPanels];
};

// Calls `multiply_pass(product)` for each pass over each of the panels. A pass prefetches that panel's next.
template <Index kMaxPass, class MultiplyPass>
void multiply_in_passes(const Matrix& matrix, const Task& task, Index pass, MultiplyPass multiply_pass) {
  Unpacker unpacker(matrix, task.first_panel, task.panels);
  Unpacked<kMaxPass> weights;
  for (Index k = 0; k < padded_depth(matrix); k += pass) {
    const Index depth = std::min(pass, padded_depth(matrix) - k);
    for (Index i = 0; i < task.panels; ++i) {
      unpacker.unpack(i, depth, weights.runs);
      multiply_pass(Product<Bf16Run>{task.left + k / kInputsPerFloat, task.stride, weights.runs, depth / kRun, task.sums_of(i),
                                     kPanelWidth, k > 0, unpacker.ahead(i, 0), kStoredStepBytes});
    }
  }
}

struct VectorKernel : Kernel {
  Index panel_bytes(const Matrix& matrix) const override { return twelve_bits::panel_bytes(padded_depth(matrix) * kPanelWidth); }

  void pack(const Matrix& matrix, const Weights& weights, Index panel, char* out) const override {
    std::vector<Bf16Run> runs(padded_depth(matrix) / kRun * kPanelWidth);
    const Index whole_runs = matrix.depth / kRun, rest = matrix.depth % kRun;
    transpose<Bf16Run>(weights.values, panel, 0, whole_runs, runs.data());
    for (Index column = 0; rest && column < kPanelWidth; ++column) {
      const char* row = weights.values.row(panel, column);
      std::memcpy(&runs[whole_runs * kPanelWidth + column], row + whole_runs * sizeof(Bf16Run), rest * sizeof(Bf16));
    }
    twelve_bits::encode(reinterpret_cast<const Bf16*>(runs.data()), runs.size() * kRun, matrix.exceptions, out);
  }

  // Rows that stay in fp32 are copied only if they need padding.
  Index rounded_width(const Matrix& matrix) const override {
    return kHasBf16Products || matrix.depth % kDepthStep ? padded_depth(matrix) / kInputsPerFloat : 0;
  }

  void round_row(const Matrix& matrix, const float* row, float* rounded) const override {
    const Index width = rounded_width(matrix);
    std::fill(rounded + matrix.depth / kInputsPerFloat, rounded + width, 0.f);
    if (kHasBf16Products) round_to_bf16(row, matrix.depth, reinterpret_cast<Bf16*>(rounded));
    else std::copy_n(row, matrix.depth, rounded);
  }

  // With few rows memory is the limit, and short passes keep it busy. With many, long passes spare the sums their trips.
  void run(const Matrix& matrix, const Task& task) const override {
    constexpr Index kMinPass = 16, kMaxPass = 256;
    if (task.rows == 1) {
      return multiply_in_passes<kMinPass>(matrix, task, kMinPass, [](const Product<Bf16Run>& product) {
        Tile<Bf16Run, 1>::multiply(product, 0, static_cast<const char*>(product.upcoming), 0);
      });
    }
    const Index pass = std::min(kMinPass * ceil_div(task.rows, kInputsPerFloat), kMaxPass);
    multiply_in_passes<kMaxPass>(matrix, task, pass, [&](const Product<Bf16Run>& product) { ::multiply(product, task.rows); });
  }

  void add_weights(const Matrix& matrix, Index output, Index width, float* out) const override {
    Unpacker unpacker(matrix, output / kPanelWidth, 1);
    Unpacked<kDepthStep> weights;
    const Bf16Run* column = weights.runs + output % kPanelWidth;
    for (Index first = 0; first < width; first += kDepthStep) {
      unpacker.unpack(0, kDepthStep, weights.runs);
      for (Index k = 0; k < std::min(kDepthStep, width - first); ++k) out[first + k] += widen(column[k / kRun * kPanelWidth].weights[k % kRun]);
    }
  }
};

}  // namespace bf16
