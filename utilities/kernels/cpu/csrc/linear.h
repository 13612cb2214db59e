// A linear layer with its adapters, bias, clamp, soft cap, activation, gate and residual.
#pragma once

#include <vector>

#include "functions.h"
#include "matmul/integer.h"
#include "matmul/lone_row.h"
#include "matmul/multiply.h"
#include "matmul/packed.h"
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
    value = min(splat(op.clip), max(splat(-op.clip), value * op.scale));
    return op.soft_cap ? soft_cap(value, op.soft_cap) : value;
  };
  const Index width = op.matrix.gated ? kPanelWidth / 2 : kPanelWidth;
  for (Index column = 0; column < width; column += kLanes) {
    Vec value = activate(output(column), op.activation);
    if (op.matrix.gated) value *= output(width + column);
    if (op.residual) value += load(op.residual[row] + panel * width + column);
    store(op.out[row] + panel * width + column, value);
  }
}

// Calls `body(lora, first_row, rows)` for each run of the rows in [begin, end) that an adapter changes here.
template <class Body>
void for_each_adapted(const Linear& op, const Batch& batch, Index begin, Index end, Body body) {
  for (Index i = 0; op.reduced && i < batch.adapter_runs; ++i) {
    const AdapterRun& run = batch.runs[i];
    const Index first = std::max(begin, op.input.only_sampled ? run.sampled_begin : run.begin);
    const Index rows = std::min(end, op.input.only_sampled ? run.sampled_end : run.end) - first;
    if (rows > 0 && run.lora_slots[op.lora_slot].down.data) body(run.lora_slots[op.lora_slot], first, rows);
  }
}

// sums (+)= left @ one of an adapter's panels
inline void multiply_lora(const Matrix& matrix, Index panel, const float* left, Index left_stride, Index rows,
                          float* sums, Index sums_stride, bool resume) {
  with_element(matrix.element, [&](auto weight) {
    const Index size = matrix.depth * kPanelWidth;
    const auto* weights = static_cast<const decltype(weight)*>(matrix.data) + panel * size;
    multiply<decltype(weight)>({left, left_stride, weights, matrix.depth, sums, sums_stride, resume, weights + size}, rows);
  });
}

inline bool is_quantized(const Matrix& matrix) { return matrix.element == Element::int8 || matrix.element == Element::packed; }

// Rounds a row to the integers that a quantized matrix multiplies, in the matrix's order and with zeros for its padding.
inline void round_row(const Matrix& matrix, const float* row, Index width, float* rounded) {
  thread_local std::vector<float> arranged;
  if (matrix.input_order || matrix.input_scales || width < matrix.depth) {
    arranged.resize(matrix.depth);
    for (Index k = 0; k < matrix.depth; ++k) {
      const Index input = matrix.input_order ? matrix.input_order[k] : k;
      const bool is_padding = input < 0 || input >= width;
      arranged[k] = is_padding ? 0 : row[input] * (matrix.input_scales ? matrix.input_scales[input] : 1);
    }
    row = arranged.data();
  }
  if (matrix.element == Element::int8) integer::round_row(row, matrix.depth, rounded);
  else packed::round_row(matrix.layout, row, matrix.depth, rounded);
}

// Computes what every panel needs from each row: its inputs rounded to integers, and its adapter's `down` product.
inline void prepare(const Linear& op, const Batch& batch, Team& team) {
  const Index count = op.input.count(batch);
  team.share(ceil_div(count, kTileRows), [&](Index task) {
    const Index begin = task * kTileRows, end = std::min(begin + kTileRows, count);
    for (Index row = begin; op.rounded && row < end; ++row) round_row(op.matrix, op.input[row], op.input.width, op.rounded[row]);
    for_each_adapted(op, batch, begin, end, [&](const LoraWeights& lora, Index row, Index rows) {
      for (Index panel = 0; panel < lora.down.panels; ++panel) {
        multiply_lora(lora.down, panel, op.input[row], op.input.stride, rows, op.reduced[row] + panel * kPanelWidth,
                      op.reduced.stride, false);
      }
    });
  });
}

// Calls `body(weights, depth, inputs)`. `depth` counts steps, or in int8 groups, which is what `weights` points at.
template <class Body>
void with_operands(const Linear& op, Index panel, Body body) {
  if (op.matrix.element == Element::int8) {
    const Index groups = op.matrix.depth / kGroupDepth;
    return body(static_cast<const Int8Group*>(op.matrix.data) + panel * groups, groups, op.rounded);
  }
  with_element(op.matrix.element, [&](auto weight) {
    body(static_cast<const decltype(weight)*>(op.matrix.data) + panel * op.matrix.depth * kPanelWidth, op.matrix.depth, op.input);
  });
}

template <class Weight>
void multiply_in_passes(const float* left, Index left_stride, Index rows, const Weight* weights, Index depth, float* sums) {
  const Index pass = depth_per_pass(rows);
  for (Index k = 0; k < depth; k += pass) {
    const Index length = std::min(pass, depth - k);
    const Weight* steps = weights + k * kPanelWidth;
    multiply<Weight>({left + k, left_stride, steps, length, sums, kPanelWidth, k > 0, steps + length * kPanelWidth}, rows);
  }
}

inline void multiply_in_passes(const float* left, Index left_stride, Index rows, const Int8Group* groups, Index depth,
                               float* sums) {
  const Index pass = depth_per_pass(rows) / kGroupDepth;
  for (Index k = 0; k < depth; k += pass) {
    const Index length = std::min(pass, depth - k);
    multiply<Int8Group>(
        {left + k * kGroupDepth / 2, left_stride, groups + k, length, sums, kPanelWidth, k > 0, groups + k + length}, rows);
  }
}

// Turns the sums[rows, kPanelWidth] of one panel into its outputs.
inline void finish_panel(const Linear& op, const Batch& batch, Index first_row, Index rows, Index panel, float* sums) {
  for (Index row = 0; op.matrix.element == Element::int8 && row < rows; ++row) {
    const float scale = integer::scale_of(op.rounded[first_row + row], op.matrix.depth);
    for (Index column = 0; column < kPanelWidth; ++column) sums[row * kPanelWidth + column] *= scale;
  }
  // An adapter only lengthens each sum's chain, so its rows still do not depend on their neighbours.
  for_each_adapted(op, batch, first_row, first_row + rows, [&](const LoraWeights& lora, Index row, Index count) {
    multiply_lora(lora.up, panel, op.reduced[row], op.reduced.stride, count, sums + (row - first_row) * kPanelWidth,
                  kPanelWidth, true);
  });
  for (Index row = 0; row < rows; ++row) finish_row(op, sums + row * kPanelWidth, first_row + row, panel);
}

inline void run_block(const Linear& op, const Batch& batch, Index first_row, Index rows, Index panel) {
  alignas(64) float sums[kBlockRows * kPanelWidth];
  if (op.matrix.element == Element::packed) {
    packed::multiply(op.matrix, panel, op.rounded[first_row], op.rounded.stride, rows, sums);
  } else {
    with_operands(op, panel, [&](const auto* weights, Index depth, const Rows& in) {
      multiply_in_passes(in[first_row], in.stride, rows, weights, depth, sums);
    });
  }
  finish_panel(op, batch, first_row, rows, panel, sums);
}

inline void run_lone_row(const Linear& op, const Batch& batch, Index row, Index first_panel) {
  const Index count = std::min(lone_row::kPanels, op.matrix.panels - first_panel);
  if (count < lone_row::kPanels) {
    for (Index i = 0; i < count; ++i) run_block(op, batch, row, 1, first_panel + i);
    return;
  }
  alignas(64) float sums[lone_row::kPanels * kPanelWidth];
  if (op.matrix.element == Element::packed) {
    packed::multiply_lone_row(op.matrix, first_panel, op.rounded[row], sums);
  } else {
    with_operands(op, first_panel, [&](const auto* weights, Index depth, const Rows& in) {
      lone_row::multiply(in[row], weights, depth, sums);
    });
  }
  for (Index i = 0; i < count; ++i) finish_panel(op, batch, row, 1, first_panel + i, sums + i * kPanelWidth);
}

inline void run(const Linear& op, const Batch& batch, Team& team) {
  const Index rows = op.input.count(batch), blocks = ceil_div(rows, kBlockRows), panels = op.matrix.panels;
  if (op.rounded || (op.reduced && batch.adapter_runs)) prepare(op, batch, team);
  if (rows == 1 && panels >= lone_row::kPanels * team.size()) {  // with fewer, some threads would have no task
    return team.share(ceil_div(panels, lone_row::kPanels), [&](Index task) { run_lone_row(op, batch, 0, task * lone_row::kPanels); });
  }
  team.share(blocks * panels, [&](Index task) {
    const Index block = task / panels;
    const Index begin = rows * block / blocks, end = rows * (block + 1) / blocks;
    run_block(op, batch, begin, end - begin, task % panels);
  });
}

}  // namespace linear
