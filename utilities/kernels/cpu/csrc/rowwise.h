// The operations that treat each row by itself.
#pragma once

#include <cmath>

#include "functions.h"
#include "matmul/kernel.h"
#include "team.h"

namespace rowwise {

template <class Body>
void for_each_row(const Rows& rows, const Batch& batch, Team& team, Body body) {
  constexpr Index kRowsPerTask = 4;
  const Index count = rows.count(batch);
  team.share(ceil_div(count, kRowsPerTask), [&](Index task) {
    for (Index row = task * kRowsPerTask; row < std::min(count, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

// Tables are packed like any matrix, so a tied output head shares the embedding's memory.
inline void run(const Embed& op, const Batch& batch, Team& team) {
  for_each_row(op.out, batch, team, [&](Index row) {
    std::fill_n(op.out[row], op.out.width, 0.f);
    op.tokens.kernel->add_weights(op.tokens, batch.token_ids[row], op.out.width, op.out[row]);
    for (Index k = 0; k < op.out.width; ++k) op.out[row][k] *= op.scale;
    if (op.positions.data) op.positions.kernel->add_weights(op.positions, batch.position_ids[row], op.out.width, op.out[row]);
    if (op.types.data) op.types.kernel->add_weights(op.types, batch.token_types[row], op.out.width, op.out[row]);
  });
}

inline void run(const Given& op, const Batch& batch, Team& team) {
  for_each_row(op.out, batch, team, [&](Index row) {
    if (batch.given_rows && batch.given_rows[row]) std::copy_n(batch.given_rows[row] + op.first_column, op.out.width, op.out[row]);
    else if (op.otherwise) std::copy_n(op.otherwise[row], op.out.width, op.out[row]);
    else std::fill_n(op.out[row], op.out.width, 0.f);
  });
}

// The mean of `term(x)`, which takes a vector or a float.
template <class Term>
float mean_of(const float* values, Index size, Term term) {
  Vec lanes{};
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) lanes += term(load(values + i));
  float sum = sum_of(lanes);
  for (; i < size; ++i) sum += term(values[i]);
  return sum / size;
}

inline void normalise(const Norm& op, Index first_weight, const float* __restrict in, float* __restrict out) {
  const float mean = op.subtract_mean ? mean_of(in, op.size, [](auto x) { return x; }) : 0;
  const float variance = mean_of(in, op.size, [mean](auto x) { return (x - mean) * (x - mean); });
  const float scale = 1 / std::sqrt(variance + op.eps);
  for (Index i = 0; i < op.size; ++i) out[i] = (in[i] - mean) * scale * op.weight[first_weight + i];
  if (op.bias) {
    for (Index i = 0; i < op.size; ++i) out[i] += op.bias[first_weight + i];
  }
}

inline void run(const Norm& op, const Batch& batch, Team& team) {
  for_each_row(op.input, batch, team, [&](Index row) {
    for (Index column = 0; column < op.input.width; column += op.size) {
      normalise(op, column % (op.groups * op.size), op.input[row] + column, op.out[row] + column);
    }
    if (op.residual) {
      for (Index column = 0; column < op.input.width; ++column) op.out[row][column] += op.residual[row][column];
    }
  });
}

inline void run(const Multiply& op, const Batch& batch, Team& team) {
  for_each_row(op.input, batch, team, [&](Index row) {
    const Vec of_row = op.gate.width == 1 ? activate(splat(*op.gate[row]), op.activation) : splat(1);
    for (Index column = 0; column < op.input.width; column += kLanes) {
      const Vec factor = op.gate.width > 1 ? activate(load(op.gate[row] + column), op.activation) : of_row;
      Vec value = load(op.input[row] + column) * factor * op.scale;
      if (op.residual) value += load(op.residual[row] + column);
      store(op.out[row] + column, value);
    }
  });
}

inline void run(const Rotation& op, const Batch& batch, Team& team) {
  const Index pairs = op.out.width / 2;
  for_each_row(op.out, batch, team, [&](Index row) {
    const float* frequencies = op.long_frequencies && batch.long_context[row] ? op.long_frequencies : op.frequencies;
    for (Index pair = 0; pair < pairs; ++pair) {
      const int32_t offset = op.axes ? batch.rope_offsets[row * kRopeAxes + op.axes[pair]] : 0;
      const float angle = (batch.positions[row] + offset) * frequencies[pair];
      op.out[row][pair] = std::cos(angle) * op.scale;
      op.out[row][pairs + pair] = std::sin(angle) * op.scale;
    }
  });
}

inline void run(const KeepSampled& op, const Batch& batch, Team& team) {
  for_each_row(op.out, batch, team, [&](Index row) { std::copy_n(op.input[batch.sampled_rows[row]], op.input.width, op.out[row]); });
}

}  // namespace rowwise
