// What a matrix kernel does for the linear layers, the experts and the embedding. table.h chooses one for each matrix.
//
// A kernel lays out its own panels and its own rounded inputs. Python only allocates as much as it asks for.
// It must add up each sum in one order, whatever the number of rows, so that a row does not depend on its neighbours.
#pragma once

#include <type_traits>

#include "../simd.h"

// The most panels in a task. Few rows only wait for memory, and a core reads several runs of it together faster than one.
constexpr Index kTaskPanels = 3;

// What one thread multiplies at a time: sums[panels, rows, kPanelWidth] = left[rows] @ each of some neighbouring panels.
struct Task {
  const float* left;
  Index stride, rows;  // the stride is in floats
  Index first_panel, panels;  // at most kTaskPanels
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
  // With up to so many rows, it is fastest on a task that has all kTaskPanels.
  virtual Index few_rows() const { return 1; }

  // Adds the first `width` weights of one output to `out`, which is how an embedding is looked up.
  virtual void add_weights(const Matrix& matrix, Index output, Index width, float* out) const = 0;
};

// A kernel that takes a task's panels one after another, unless it has a lone row.
struct PanelKernel : Kernel {
  // sums[rows, kPanelWidth] = left[rows] @ one panel
  virtual void multiply(const Matrix& matrix, Index panel, const float* left, Index stride, Index rows, float* sums) const = 0;
  // sums[kTaskPanels, kPanelWidth] = one row @ that many neighbouring panels
  virtual void multiply_lone_row(const Matrix& matrix, Index first_panel, const float* row, float* sums) const = 0;

  void run(const Matrix& matrix, const Task& task) const override {
    if (task.rows == 1 && task.panels == kTaskPanels) return multiply_lone_row(matrix, task.first_panel, task.left, task.sums);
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

// Transposes a square of words whose rows are 16 bytes long. Each round interleaves its upper rows with its lower ones.
template <class Bits>
[[gnu::always_inline]] inline void transpose_square(const char* from, Index from_stride, char* to, Index to_stride) {
  constexpr Index kSide = 16 / sizeof(Bits);
  typedef Bits Row __attribute__((vector_size(16)));
  Row rows[kSide], before[kSide], first_halves{};
  for (Index i = 0; i < kSide; ++i) rows[i] = read_as<Row>(from + i * from_stride), first_halves[i] = i / 2 + i % 2 * kSide;
  for (Index round = 1; round < kSide; round *= 2) {
    for (Index i = 0; i < kSide; ++i) before[i] = rows[i];
    for (Index i = 0; i < kSide / 2; ++i) {
      rows[2 * i] = __builtin_shuffle(before[i], before[kSide / 2 + i], first_halves);
      rows[2 * i + 1] = __builtin_shuffle(before[i], before[kSide / 2 + i], first_halves + Bits(kSide / 2));
    }
  }
  for (Index i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, &rows[i], sizeof(Row));
}

// out[count, kPanelWidth] = `count` words of each of a panel's outputs, from word `first` on. An absent tensor has none.
template <class Word>
void transpose(const WeightRows& tensor, Index panel, Index first, Index count, void* out) {
  constexpr Index kSize = sizeof(Word), kSide = 16 / kSize;
  constexpr Index kRun = 64;  // few enough that what is written stays in the L1 cache
  using Bits = std::conditional_t<kSize == 4, uint32_t, uint16_t>;
  if (!tensor.data) return;
  const Index stride = tensor.row_bytes, in_squares = kSize == sizeof(Bits) ? count / kSide * kSide : 0;
  const auto from = [&](Index i, Index column) { return tensor.row(panel, column) + (first + i) * kSize; };
  const auto to = [&](Index i, Index column) { return static_cast<char*>(out) + (i * kPanelWidth + column) * kSize; };
  for (Index begin = 0; begin < in_squares; begin += kRun) {
    for (Index column = 0; column < kPanelWidth; column += kSide) {
      for (Index i = begin; i < std::min(begin + kRun, in_squares); i += kSide) {
        transpose_square<Bits>(from(i, column), stride, to(i, column), kPanelWidth * kSize);
      }
    }
  }
  for (Index i = in_squares; i < count; ++i) {
    for (const Index half : {Index{0}, kPanelWidth / 2}) {
      const char* word = from(i, half);
      for (Index column = half; column < half + kPanelWidth / 2; ++column, word += stride) std::memcpy(to(i, column), word, kSize);
    }
  }
}

// Returns what a lone row should prefetch when it reads `read`, which is in its first panel. Near that panel's end, it
// is in the next kTaskPanels.
inline const char* ahead_of(const void* read, const void* first_panel, Index panel_bytes) {
  constexpr Index kBytesAhead = 768;
  const char* ahead = static_cast<const char*>(read) + kBytesAhead;
  return ahead < static_cast<const char*>(first_panel) + panel_bytes ? ahead : ahead + (kTaskPanels - 1) * panel_bytes;
}

inline void prefetch_lone_panels(const void* read, const void* first_panel, Index panel_bytes) {
  const char* ahead = ahead_of(read, first_panel, panel_bytes);
#pragma GCC unroll 4
  for (Index panel = 0; panel < kTaskPanels; ++panel) __builtin_prefetch(ahead + panel * panel_bytes);
}
