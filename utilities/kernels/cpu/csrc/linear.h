// A linear layer with its adapters, bias, clamp, activation, gate and residual.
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
const Weight* panel_of(const Matrix& matrix, Index panel) {
  return static_cast<const Weight*>(matrix.data) + panel * matrix.depth * kPanelWidth;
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

template <class Weight>
void reduce(const Linear& op, const Batch& batch, Team& team) {
  team.share(ceil_div(op.in.count(batch), kTileRows), [&](Index task) {
    for_each_adapted(op, batch, task * kTileRows, (task + 1) * kTileRows, [&](const LowRank& low, Index row, Index rows) {
      for (Index panel = 0; panel < low.down.panels; ++panel) {
        multiply<Weight>({op.in[row], op.in.stride, panel_of<Weight>(low.down, panel), low.down.depth,
                          op.reduced[row] + panel * kPanelWidth, op.reduced.stride, false, panel_of<Weight>(low.down, panel + 1)},
                         rows);
      }
    });
  });
}

template <class Weight>
void run_block(const Linear& op, const Batch& batch, Index first_row, Index rows, Index panel) {
  alignas(64) float sums[kBlockRows][kPanelWidth];
  const Index depth = op.matrix.depth, pass = depth_per_pass(rows);
  for (Index k = 0; k < depth; k += pass) {
    const Weight* weights = panel_of<Weight>(op.matrix, panel) + k * kPanelWidth;
    const Index length = std::min(pass, depth - k);
    multiply<Weight>(
        {op.in[first_row] + k, op.in.stride, weights, length, sums[0], kPanelWidth, k > 0, weights + length * kPanelWidth},
        rows);
  }
  // An adapter only lengthens each sum's chain, so its rows still do not depend on their neighbours.
  for_each_adapted(op, batch, first_row, first_row + rows, [&](const LowRank& low, Index row, Index count) {
    multiply<Weight>({op.reduced[row], op.reduced.stride, panel_of<Weight>(low.up, panel), low.up.depth,
                      sums[row - first_row], kPanelWidth, true, panel_of<Weight>(low.up, panel + 1)},
                     count);
  });
  for (Index row = 0; row < rows; ++row) finish_row(op, sums[row], first_row + row, panel);
}

inline void run(const Linear& op, const Batch& batch, Team& team) {
  const Index rows = op.in.count(batch), blocks = ceil_div(rows, kBlockRows), panels = op.matrix.panels;
  with_element(op.matrix.element, [&](auto weight) {
    if (op.reduced && batch.adapter_runs) reduce<decltype(weight)>(op, batch, team);
    team.share(blocks * panels, [&](Index task) {
      const Index block = task / panels;
      const Index begin = rows * block / blocks, end = rows * (block + 1) / blocks;
      run_block<decltype(weight)>(op, batch, begin, end - begin, task % panels);
    });
  });
}

}  // namespace linear
