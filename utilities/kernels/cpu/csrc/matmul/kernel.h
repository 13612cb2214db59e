// What a matrix kernel does for the linear layers, the experts and the embedding. table.h chooses one for each matrix.
//
// A kernel lays out its own panels and its own rounded inputs. Python only allocates as much as it asks for.
// It must add up each sum in one order, whatever the number of rows, so that a row does not depend on its neighbours.
#pragma once

#include "../simd.h"

// A lone row only waits for memory, and a core reads several runs of memory together faster than it reads one.
constexpr Index kLonePanels = 3;

// What one thread multiplies at a time: sums[panels, rows, kPanelWidth] = left[rows] @ each of some neighbouring panels.
struct Task {
  const float* left;
  Index stride, rows;  // the stride is in floats
  Index first_panel, panels;  // at most kLonePanels
  float* sums;

  float* sums_of(Index i) const { return sums + i * rows * kPanelWidth; }
};

struct Kernel {
  virtual Index panel_bytes(const Matrix& matrix) const = 0;
  // Fills `out`, which starts as zeros, with one panel of `weights`.
  virtual void pack(const Matrix& matrix, const Weights& weights, Index panel, char* out) const = 0;

  // How many floats hold a row of inputs once it is rounded. With 0, the kernel is given its inputs as they are.
  virtual Index rounded_width(const Matrix&) const { return 0; }
  // Rounds the `matrix.depth` inputs of one row. That is done once, for all the panels.
  virtual void round_row(const Matrix&, const float* /*row*/, float* /*rounded*/) const {}

  virtual void run(const Matrix& matrix, const Task& task) const = 0;

  // Adds the first `width` weights of one output to `out`, which is how an embedding is looked up.
  virtual void add_weights(const Matrix& matrix, Index output, Index width, float* out) const = 0;
};

// A kernel that takes a task's panels one after another, unless it has a lone row.
struct PanelKernel : Kernel {
  // sums[rows, kPanelWidth] = left[rows] @ one panel
  virtual void multiply(const Matrix& matrix, Index panel, const float* left, Index stride, Index rows, float* sums) const = 0;
  // sums[kLonePanels, kPanelWidth] = one row @ that many neighbouring panels
  virtual void multiply_lone_row(const Matrix& matrix, Index first_panel, const float* row, float* sums) const = 0;

  void run(const Matrix& matrix, const Task& task) const final {
    if (task.rows == 1 && task.panels == kLonePanels) return multiply_lone_row(matrix, task.first_panel, task.left, task.sums);
    for (Index i = 0; i < task.panels; ++i) multiply(matrix, task.first_panel + i, task.left, task.stride, task.rows, task.sums_of(i));
  }
};

// A kernel that can serve a LoRA adapter too. An adapter's inputs are never rounded, and it lengthens another kernel's sums.
struct AdapterKernel : PanelKernel {
  // sums[rows, kPanelWidth] (+)= left[rows] @ one panel
  virtual void multiply_adapter(const Matrix& matrix, Index panel, const float* left, Index stride, Index rows, float* sums,
                                Index sums_stride, bool resume) const = 0;
};

template <class Word = char>
const Word* panel_of(const Matrix& matrix, Index panel) {
  return reinterpret_cast<const Word*>(matrix.data + panel * matrix.panel_bytes);
}

// out[count, kPanelWidth] = `count` words of each of a panel's outputs, from word `first` on. An absent tensor has none.
template <class Word>
void transpose(const WeightRows& tensor, Index panel, Index first, Index count, void* out) {
  constexpr Index kRun = 64;  // few enough that what is written stays in the L1 cache
  for (Index begin = 0; tensor.data && begin < count; begin += kRun) {
    for (Index column = 0; column < kPanelWidth; ++column) {
      const auto* row = reinterpret_cast<const Word*>(tensor.data + (panel * kPanelWidth + column) * tensor.row_bytes) + first;
      for (Index i = begin; i < std::min(begin + kRun, count); ++i) static_cast<Word*>(out)[i * kPanelWidth + column] = row[i];
    }
  }
}

// Returns what a lone row should prefetch when it reads `read`, which is in its first panel. Near that panel's end, it
// is in the next kLonePanels.
inline const char* ahead_of(const void* read, const void* first_panel, Index panel_bytes) {
  constexpr Index kBytesAhead = 768;
  const char* ahead = static_cast<const char*>(read) + kBytesAhead;
  return ahead < static_cast<const char*>(first_panel) + panel_bytes ? ahead : ahead + (kLonePanels - 1) * panel_bytes;
}

inline void prefetch_lone_panels(const void* read, const void* first_panel, Index panel_bytes) {
  const char* ahead = ahead_of(read, first_panel, panel_bytes);
#pragma GCC unroll 4
  for (Index panel = 0; panel < kLonePanels; ++panel) __builtin_prefetch(ahead + panel * panel_bytes);
}
