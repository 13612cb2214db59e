// The matrix kernel for bf16 weights on Intel's AMX. It has bf16.h's panels, and multiplies them in tile registers.
//
// One instruction multiplies up to 16 rows by 16 outputs over 32 steps of depth. It adds in another order than the vector
// instructions do, so a lone row uses it too.
#pragma once

#include "bf16.h"

namespace amx {

constexpr Index kHeight = 16, kRowBytes = 64, kTiles = 8;
constexpr Index kPanelStride = kPanelWidth * sizeof(Bf16Run), kSumsStride = kPanelWidth * sizeof(float);

// g++'s intrinsics for tiles do not tell it what memory they read, so it would drop or delay the stores before them.
inline void flush_stores() { asm volatile("" ::: "memory"); }

// Gives each tile register its number of rows, and fills it with zeros. One of no rows must not be used.
inline void configure(const std::array<Index, kTiles>& heights) {
  struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } configuration;
  for (Index tile = 0; tile < kTiles; ++tile) {
    configuration.rows[tile] = heights[tile];
    configuration.row_bytes[tile] = heights[tile] ? kRowBytes : 0;
  }
  asm volatile("" : : "r"(&configuration) : "memory");  // as `flush_stores`
  _tile_loadconfig(&configuration);
}

// Multiplies rows that fit one tile. Memory is the limit then, so all the panels' sums stay in tiles 0 to 5 to the end.
inline void multiply_few_rows(const Matrix& matrix, const Task& task) {
  static_assert(kTaskPanels == 3);
  const Index rows = task.rows, depth = bf16::padded_depth(matrix);
  configure({rows, rows, rows, rows, rows, rows, rows, kHeight});
  bf16::Unpacker unpacker(matrix, task.first_panel, task.panels);
  // A tile cannot be loaded until the stores to it have reached the cache, so the unpacking stays a few turns ahead.
  // With an even number of them, a load is never a multiple of 4 KiB from the last stores, and so does not wait for those.
  constexpr Index kTurnsAhead = 4, kBuffers = 2 * kTurnsAhead;
  bf16::Unpacked<bf16::kDepthStep> buffers[kBuffers];
  const Index turns = depth / bf16::kDepthStep * task.panels;
  const auto unpack = [&](Index turn) {
    if (turn < turns) unpacker.unpack(turn % task.panels, bf16::kDepthStep, buffers[turn % kBuffers].runs);
  };
  for (Index turn = 0; turn < kTurnsAhead; ++turn) unpack(turn);

  for (Index k = 0, turn = 0; k < depth; k += bf16::kDepthStep) {
    _tile_loadd(6, task.left + k / bf16::kInputsPerFloat, task.stride * sizeof(float));
    for (Index i = 0; i < task.panels; ++i, ++turn) {
      flush_stores();
      const Bf16Run* weights = buffers[turn % kBuffers].runs;
      _tile_loadd(7, weights, kPanelStride);
      if (i == 0) _tile_dpbf16ps(0, 6, 7);
      if (i == 1) _tile_dpbf16ps(2, 6, 7);
      if (i == 2) _tile_dpbf16ps(4, 6, 7);
      _tile_loadd(7, weights + kLanes, kPanelStride);
      if (i == 0) _tile_dpbf16ps(1, 6, 7);
      if (i == 1) _tile_dpbf16ps(3, 6, 7);
      if (i == 2) _tile_dpbf16ps(5, 6, 7);
      unpack(turn + kTurnsAhead);
    }
  }

  _tile_stored(0, task.sums_of(0), kSumsStride);
  _tile_stored(1, task.sums_of(0) + kLanes, kSumsStride);
  if (task.panels > 1) {
    _tile_stored(2, task.sums_of(1), kSumsStride);
    _tile_stored(3, task.sums_of(1) + kLanes, kSumsStride);
  }
  if (task.panels > 2) {
    _tile_stored(4, task.sums_of(2), kSumsStride);
    _tile_stored(5, task.sums_of(2) + kLanes, kSumsStride);
  }
}

// Multiplies one pass by up to two tiles of rows. The sums are in tiles 0 to 3, the rows in 4 and 5, and the weights in 6 and 7.
template <bool kHasLower>
void multiply_tiles(const Product<Bf16Run>& product, Index first_row, const char* prefetch, Index prefetch_bytes) {
  const Index stride = product.left_stride * sizeof(float);
  const float *upper = product.left + first_row * product.left_stride, *lower = upper + kHeight * product.left_stride;
  float *upper_sums = product.sums + first_row * kPanelWidth, *lower_sums = upper_sums + kHeight * kPanelWidth;
  flush_stores();
  _tile_loadd(0, upper_sums, kSumsStride);
  _tile_loadd(1, upper_sums + kLanes, kSumsStride);
  if constexpr (kHasLower) {
    _tile_loadd(2, lower_sums, kSumsStride);
    _tile_loadd(3, lower_sums + kLanes, kSumsStride);
  }
  for (Index step = 0; step < product.depth; step += kHeight, prefetch += prefetch_bytes) {
    for (Index line = 0; line < prefetch_bytes; line += kCacheLine) _mm_prefetch(prefetch + line, _MM_HINT_T1);
    const Bf16Run* weights = product.panel + step * kPanelWidth;
    _tile_stream_loadd(4, upper + step, stride);  // so that the rows do not push the weights out of the L1 cache
    _tile_loadd(6, weights, kPanelStride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, weights + kLanes, kPanelStride);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (kHasLower) {
      _tile_stream_loadd(5, lower + step, stride);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, upper_sums, kSumsStride);
  _tile_stored(1, upper_sums + kLanes, kSumsStride);
  if constexpr (kHasLower) {
    _tile_stored(2, lower_sums, kSumsStride);
    _tile_stored(3, lower_sums + kLanes, kSumsStride);
  }
}

// Multiplies more rows than fit one tile, two tiles of them at a time.
inline void multiply_many_rows(const Matrix& matrix, const Task& task) {
  constexpr Index kPass = 512;
  const Index groups = ceil_div(task.rows, 2 * kHeight);
  Index configured_rows = 0;
  std::fill_n(task.sums, task.panels * task.rows * kPanelWidth, 0.f);
  bf16::multiply_in_passes<kPass>(matrix, task, kPass, [&](const Product<Bf16Run>& product) {
    const Index prefetch_bytes = ceil_div(kHeight * product.upcoming_bytes, groups);
    for (Index group = 0; group < groups; ++group) {
      const Index first_row = group * 2 * kHeight, rows = std::min(2 * kHeight, task.rows - first_row);
      const Index upper = std::min(rows, kHeight), lower = rows - upper;
      if (rows != std::exchange(configured_rows, rows)) configure({upper, upper, lower, lower, upper, lower, kHeight, kHeight});
      const char* prefetch = static_cast<const char*>(product.upcoming) + group * prefetch_bytes * (product.depth / kHeight);
      (lower ? multiply_tiles<true> : multiply_tiles<false>)(product, first_row, prefetch, prefetch_bytes);
    }
  });
}

struct TileKernel : bf16::VectorKernel {
  void run(const Matrix& matrix, const Task& task) const override {
    (task.rows <= kHeight ? multiply_few_rows : multiply_many_rows)(matrix, task);
    _tile_release();  // or each switch of threads would have to save the tiles
    flush_stores();
  }
};

}  // namespace amx
