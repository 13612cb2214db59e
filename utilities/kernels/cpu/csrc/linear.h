// A linear layer with its bias, clamp, activation, gate and residual.
#pragma once

#include "functions.h"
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

template <class Weight>
void run_block(const Linear& op, Index first_row, Index rows, Index panel) {
  alignas(64) float sums[kBlockRows][kPanelWidth];
  const Index depth = op.matrix.depth, pass = depth_per_pass(rows);
  for (Index k = 0; k < depth; k += pass) {
    const Weight* weights = static_cast<const Weight*>(op.matrix.data) + (panel * depth + k) * kPanelWidth;
    const Index length = std::min(pass, depth - k);
    multiply<Weight>(
        {op.in[first_row] + k, op.in.stride, weights, length, sums[0], kPanelWidth, k > 0, weights + length * kPanelWidth},
        rows);
  }
  for (Index row = 0; row < rows; ++row) finish_row(op, sums[row], first_row + row, panel);
}

inline void run(const Linear& op, const Batch& batch, Team& team) {
  const Index rows = op.in.count(batch), blocks = ceil_div(rows, kBlockRows), panels = op.matrix.panels;
  with_element(op.matrix.element, [&](auto weight) {
    team.share(blocks * panels, [&](Index task) {
      const Index block = task / panels;
      const Index begin = rows * block / blocks, end = rows * (block + 1) / blocks;
      run_block<decltype(weight)>(op, begin, end - begin, task % panels);
    });
  });
}

}  // namespace linear
