// A linear layer with its adapters, bias, clamp, soft cap, activation, gate and residual.
#pragma once

#include <vector>

#include "functions.h"
#include "matmul/kernel.h"
#include "matmul/multiply.h"
#include "team.h"

namespace linear {

// Rows per task: few enough to stay in the L2 cache while the panels stream past.
constexpr Index kBlockRows = 192;

// A panel's outputs are a short run of each row, so the processor cannot guess which memory comes next.
constexpr Index kRowsAhead = 8;

inline void finish_row(const Linear& op, const float* sums, Index row, Index panel) {
  const auto output = [&](Index column) {
    Vec value = load(sums + column);
    if (op.matrix.bias) value += load(op.matrix.bias + panel * kPanelWidth + column);
    value = min(splat(op.clip), max(splat(-op.clip), value * op.scale));
    return op.soft_cap ? soft_cap(value, op.soft_cap) : value;
  };
  const Index width = op.matrix.gated ? kPanelWidth / 2 : kPanelWidth;
  for (Index column = 0; column < width; column += kLanes) {
    __builtin_prefetch(op.out[row + kRowsAhead] + panel * width + column);
    if (op.residual) __builtin_prefetch(op.residual[row + kRowsAhead] + panel * width + column);
    Vec value = activate(output(column), op.activation);
    if (op.matrix.gated) value *= gated_value(output(width + column), op.activation);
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

// The table gives an adapter's matrices no other kind of kernel.
inline const AdapterKernel& adapter_kernel(const Matrix& matrix) { return *static_cast<const AdapterKernel*>(matrix.kernel); }

// Multiplies rows by an adapter's `down`.
inline void reduce_rows(const LoraWeights& lora, const float* input, Index stride, Index rows, float* out, Index out_stride) {
  for (Index panel = 0; panel < lora.down.panels; ++panel) {
    adapter_kernel(lora.down).multiply_adapter(lora.down, panel, input, stride, rows, out + panel * kPanelWidth, out_stride, false);
  }
}

// Rounds a row as the matrix's kernel wants it, in the matrix's order and with zeros for its padding.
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
  matrix.kernel->round_row(matrix, row, rounded);
}

// Computes what every panel needs from each row: its rounded inputs, and its adapter's `down` product.
inline void prepare(const Linear& op, const Batch& batch, Team& team) {
  const Index count = op.input.count(batch);
  team.share(ceil_div(count, kTileRows), [&](Index task) {
    const Index begin = task * kTileRows, end = std::min(begin + kTileRows, count);
    for (Index row = begin; op.rounded && row < end; ++row) round_row(op.matrix, op.input[row], op.input.width, op.rounded[row]);
    for_each_adapted(op, batch, begin, end, [&](const LoraWeights& lora, Index row, Index rows) {
      reduce_rows(lora, op.input[row], op.input.stride, rows, op.reduced[row], op.reduced.stride);
    });
  });
}

inline const Rows& multiplied_rows(const Linear& op) { return op.matrix.rounded_width ? op.rounded : op.input; }

// Turns the sums[rows, kPanelWidth] of one panel into its outputs.
inline void finish_panel(const Linear& op, const Batch& batch, Index first_row, Index rows, Index panel, float* sums) {
  // An adapter only lengthens each sum's chain, so its rows still do not depend on their neighbours.
  for_each_adapted(op, batch, first_row, first_row + rows, [&](const LoraWeights& lora, Index row, Index count) {
    adapter_kernel(lora.up).multiply_adapter(lora.up, panel, op.reduced[row], op.reduced.stride, count,
                                             sums + (row - first_row) * kPanelWidth, kPanelWidth, true);
  });
  for (Index row = 0; row < rows; ++row) finish_row(op, sums + row * kPanelWidth, first_row + row, panel);
}

// Computes some rows of some neighbouring panels, or of those of them that the matrix has.
inline void run_task(const Linear& op, const Batch& batch, Index first_row, Index rows, Index first_panel, Index panels) {
  alignas(kCacheLine) float sums[kTaskPanels * kBlockRows * kPanelWidth];
  const Rows& left = multiplied_rows(op);
  const Task task{left[first_row], left.stride, rows, first_panel, std::min(panels, op.matrix.panels - first_panel), sums};
  op.matrix.kernel->run(op.matrix, task);
  for (Index i = 0; i < task.panels; ++i) finish_panel(op, batch, first_row, rows, first_panel + i, task.sums_of(i));
}

// Returns as many panels as a task can have without keeping threads idle for long.
inline Index panels_per_task(const Matrix& matrix, Index rows, Index blocks, Index threads) {
  const Index panels = matrix.panels;
  if (rows <= matrix.kernel->few_rows()) return panels >= kTaskPanels * threads ? kTaskPanels : 1;  // it waits for memory, not for threads
  const auto time_with = [&](Index width) { return width * ceil_div(blocks * ceil_div(panels, width), threads); };
  Index width = kTaskPanels;
  while (time_with(width) > 1.05 * time_with(1)) --width;
  return width;
}

inline void run(const Linear& op, const Batch& batch, Team& team) {
  const Index rows = op.input.count(batch), blocks = ceil_div(rows, kBlockRows);
  if (op.rounded || (op.reduced && batch.adapter_runs)) prepare(op, batch, team);
  const Index panels = panels_per_task(op.matrix, rows, blocks, team.size());
  const Index tasks_per_block = ceil_div(op.matrix.panels, panels);
  team.share(blocks * tasks_per_block, [&](Index task) {
    const Index block = task / tasks_per_block;
    const Index begin = rows * block / blocks, end = rows * (block + 1) / blocks;
    run_task(op, batch, begin, end - begin, task % tasks_per_block * panels, panels);
  });
}

}  // namespace linear
