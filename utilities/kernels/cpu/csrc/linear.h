// A linear layer with its adapters, bias, clamp, activation, gate and residual.
#pragma once

#include "functions.h"
#include "integer.h"
#include "multiply.h"
#include "team.h"

namespace linear {

// Rows per task: few enough to stay in the L2 cache while the panels stream past.
constexpr Index kBlockRows = 192;

// With few rows memory is the limit, and short passes keep the prefetch just ahead of the reads.
// With many, long passes spare the sums their trips through the cache.
constexpr Index depth_per_pass(Index rows) { return rows <= 4 * kTileRows ? 64 : 1024; }

inline void finish_row(const Linear& op, const float* sums, Index row, Index panel) {
  const auto output = [&](Index column) {
    Vec value = load(sums + column);
    if (op.matrix.bias) value += load(op.matrix.bias + panel * kPanelWidth + column);
    return min(splat(op.clip), max(splat(-op.clip), value * op.scale));
  };
  const Index width = op.matrix.gated ? kPanelWidth / 2 : kPanelWidth;
  for (Index column = 0; column < width; column += kLanes) {
    Vec value = activate(output(column), op.activation);
    if (op.matrix.gated) value *= output(width + column);
    if (op.residual) value += load(op.residual[row] + panel * width + column);
    store(op.out[row] + panel * width + column, value);
  }
}

// Calls `body(low_rank, first_row, rows)` for each run of the rows in [begin, end) that an adapter changes here.
template <class Body>
void for_each_adapted(const Linear& op, const Batch& batch, Index begin, Index end, Body body) {
  for (Index i = 0; op.reduced && i < batch.adapter_runs; ++i) {
    const AdapterRun& run = batch.runs[i];
    const Index first = std::max(begin, op.in.only_sampled ? run.sampled_begin : run.begin);
    const Index rows = std::min(end, op.in.only_sampled ? run.sampled_end : run.end) - first;
    if (rows > 0 && run.sites[op.site].down.data) body(run.sites[op.site], first, rows);
  }
}

// sums (+)= left @ one of an adapter's panels
inline void multiply_low_rank(const Matrix& matrix, Index panel, const float* left, Index left_stride, Index rows,
                              float* sums, Index sums_stride, bool resume) {
  with_element(matrix.element, [&](auto weight) {
    const Index size = matrix.depth * kPanelWidth;
    const auto* weights = static_cast<const decltype(weight)*>(matrix.data) + panel * size;
    multiply<decltype(weight)>({left, left_stride, weights, matrix.depth, sums, sums_stride, resume, weights + size}, rows);
  });
}

// What must be ready, row by row, before any panel: the rounded inputs, and the adapters' reduced ones.
inline void prepare(const Linear& op, const Batch& batch, Team& team) {
  const Index count = op.in.count(batch);
  team.share(ceil_div(count, kTileRows), [&](Index task) {
    const Index begin = task * kTileRows, end = std::min(begin + kTileRows, count);
    for (Index row = begin; op.rounded && row < end; ++row) integer::round_row(op.in[row], op.in.width, op.rounded[row]);
    for_each_adapted(op, batch, begin, end, [&](const LowRank& low, Index row, Index rows) {
      for (Index panel = 0; panel < low.down.panels; ++panel) {
        multiply_low_rank(low.down, panel, op.in[row], op.in.stride, rows, op.reduced[row] + panel * kPanelWidth,
                          op.reduced.stride, false);
      }
    });
  });
}

template <class Weight>
void multiply_floats(const Linear& op, Index first_row, Index rows, Index panel, float* sums) {
  const Index depth = op.matrix.depth, pass = depth_per_pass(rows);
  for (Index k = 0; k < depth; k += pass) {
    const Weight* weights = static_cast<const Weight*>(op.matrix.data) + (panel * depth + k) * kPanelWidth;
    const Index length = std::min(pass, depth - k);
    multiply<Weight>(
        {op.in[first_row] + k, op.in.stride, weights, length, sums, kPanelWidth, k > 0, weights + length * kPanelWidth}, rows);
  }
}

inline void multiply_integers(const Linear& op, Index first_row, Index rows, Index panel, float* sums) {
  const Index groups = ceil_div(op.matrix.depth, kGroupDepth), pass = depth_per_pass(rows) / kGroupDepth;
  for (Index group = 0; group < groups; group += pass) {
    const Int8Group* weights = static_cast<const Int8Group*>(op.matrix.data) + panel * groups + group;
    const Index length = std::min(pass, groups - group);
    multiply<Int8Group>({op.rounded[first_row] + group * kGroupDepth / 2, op.rounded.stride, weights, length, sums,
                         kPanelWidth, group > 0, weights + length},
                        rows);
  }
  for (Index row = 0; row < rows; ++row) {
    const float scale = integer::scale_of(op.rounded[first_row + row], op.matrix.depth);
    for (Index column = 0; column < kPanelWidth; ++column) sums[row * kPanelWidth + column] *= scale;
  }
}

inline void run_block(const Linear& op, const Batch& batch, Index first_row, Index rows, Index panel) {
  alignas(64) float sums[kBlockRows][kPanelWidth];
  if (op.rounded) multiply_integers(op, first_row, rows, panel, sums[0]);
  else with_element(op.matrix.element, [&](auto weight) { multiply_floats<decltype(weight)>(op, first_row, rows, panel, sums[0]); });
  // An adapter only lengthens each sum's chain, so its rows still do not depend on their neighbours.
  for_each_adapted(op, batch, first_row, first_row + rows, [&](const LowRank& low, Index row, Index count) {
    multiply_low_rank(low.up, panel, op.reduced[row], op.reduced.stride, count, sums[row - first_row], kPanelWidth, true);
  });
  for (Index row = 0; row < rows; ++row) finish_row(op, sums[row], first_row + row, panel);
}

inline void run(const Linear& op, const Batch& batch, Team& team) {
  const Index rows = op.in.count(batch), blocks = ceil_div(rows, kBlockRows), panels = op.matrix.panels;
  if (op.rounded || (op.reduced && batch.adapter_runs)) prepare(op, batch, team);
  team.share(blocks * panels, [&](Index task) {
    const Index block = task / panels;
    const Index begin = rows * block / blocks, end = rows * (block + 1) / blocks;
    run_block(op, batch, begin, end - begin, task % panels);
  });
}

}  // namespace linear
