// The operations that carry a state from token to token: the short convolution and the scan.
//
// A task copies a piece of one sequence's state out of its pages, takes it through that sequence's rows in order, and
// copies it back after the rows that ask for that. So a row's result does not depend on where the steps begin and end.
#pragma once

#include "functions.h"
#include "team.h"

namespace recurrent {

// Calls `copy(stored, done, count)` for each run of `size` elements, from `first` on, that lies within one page.
template <class Copy>
void for_each_run(const State& state, const int32_t* pages, Index first, Index size, Copy copy) {
  for (Index done = 0; done < size;) {
    const Index element = state.offset + first + done, within = element % state.page_size;
    const Index count = std::min(size - done, state.page_size - within);
    copy(state.memory + pages[element / state.page_size] * state.page_size + within, done, count);
    done += count;
  }
}

// A piece of a state, which is stored as [rows, width] from `first` on. A narrow one is padded with zeros.
template <Index kMaxRows, Index kVecs>
struct Piece {
  static constexpr Index kWidth = kVecs * kLanes;

  Piece(const State& state, Index first, Index rows, Index width, const Batch& batch, Index sequence)
      : state_(state), batch_(batch), first_(first), rows_(rows), width_(width) {
    const Index loaded = batch.loaded_states[sequence];
    if (loaded == kNoState || width < kWidth) std::memset(data, 0, rows * sizeof data[0]);
    if (loaded != kNoState) transfer(loaded, [](float* stored, float* held, Index bytes) { std::memcpy(held, stored, bytes); });
  }

  void save_after(Index row) {
    const Index saved = batch_.saved_states[row];
    if (saved != kNoState) transfer(saved, [](float* stored, float* held, Index bytes) { std::memcpy(stored, held, bytes); });
  }

  Vec data[kMaxRows][kVecs];

 private:
  template <class Copy>
  void transfer(Index state, Copy copy) {
    const Index rows_at_once = width_ == kWidth ? rows_ : 1;
    for (Index row = 0; row < rows_; row += rows_at_once) {
      for_each_run(state_, batch_.state_pages + state, first_ + row * width_, rows_at_once * width_, [&](float* stored, Index done, Index count) {
        copy(stored, reinterpret_cast<float*>(data) + row * kWidth + done, count * sizeof(float));
      });
    }
  }

  const State& state_;
  const Batch& batch_;
  Index first_, rows_, width_;
};

// Calls `body(sequence, piece)` for each piece of each sequence. A thread's tasks span the sequences, short and long.
template <class Body>
void for_each_piece(const Batch& batch, Index pieces, Team& team, Body body) {
  team.share(pieces * batch.sequences, [&](Index task) { body(task % batch.sequences, task / batch.sequences); });
}

// A piece is the last inputs of some channels, as a ring: that of position p is in row p % taps.
inline void run(const Convolve& op, const Batch& batch, Team& team) {
  using Inputs = Piece<kMaxTaps, 256 / kLanes>;
  for_each_piece(batch, ceil_div(op.input.width, Inputs::kWidth), team, [&](Index sequence, Index piece) {
    const Index first = piece * Inputs::kWidth, width = std::min(Inputs::kWidth, op.input.width - first);
    Inputs inputs(op.state, first * op.taps, op.taps, width, batch, sequence);
    for (Index row = batch.first_rows[sequence]; row < batch.first_rows[sequence + 1]; ++row) {
      const Index position = batch.positions[row];
      std::memcpy(inputs.data[position % op.taps], op.input[row] + first, width * sizeof(float));
      const Vec* by_tap[kMaxTaps];
      for (Index tap = 0; tap < op.taps; ++tap) by_tap[tap] = inputs.data[(position + 1 + tap) % op.taps];
      for (Index vec = 0, channel = first; channel < first + width; ++vec, channel += kLanes) {
        Vec sum = load(op.weights[op.taps] + channel);
        for (Index tap = 0; tap < op.taps; ++tap) sum = fma(by_tap[tap][vec], load(op.weights[tap] + channel), sum);
        store(op.out[row] + channel, activate(sum, op.activation));
      }
      inputs.save_after(row);
    }
  });
}

constexpr Index kScanVecs = 4;  // enough independent sums to hide a multiply-add's latency
using Columns = Piece<kMaxKeyDim, kScanVecs>;

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// What a query or a key is multiplied by to have unit length.
inline float unit_scale(const float* values, Index size, float eps) {
  Vec lanes{};
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) lanes = fma(load(values + i), load(values + i), lanes);
  float sum = sum_of(lanes);
  for (; i < size; ++i) sum += values[i] * values[i];
  return 1 / std::sqrt(sum + eps);
}

// Takes some columns of one head's state through one row.
inline void scan_row(const Scan& op, Index row, Index head, Index column, Index width, Columns& state) {
  const Index key_dim = op.key_dim, first_key = head / (op.heads / op.key_heads) * key_dim;
  const float *query = op.queries[row] + first_key, *key = op.keys[row] + first_key;
  const float step = softplus(op.steps[row][head] + op.step_bias[head]);
  const Vec decay = exp(splat(-std::exp(op.log_rates[head]) * step));
  float columns[Columns::kWidth] = {};
  std::copy_n(op.values[row] + column, width, columns);

  Vec update[kScanVecs], sums[kScanVecs] = {};
  float query_scale = 1;
  if (op.strengths) {
    Vec recalled[kScanVecs] = {};
    for (Index k = 0; k < key_dim; ++k) {
      for (Index v = 0; v < kScanVecs; ++v) recalled[v] = fma(state.data[k][v], splat(key[k]), recalled[v]);
    }
    const float key_scale = unit_scale(key, key_dim, op.eps);
    const Vec strength = sigmoid(splat(op.strengths[row][head])) * key_scale;
    for (Index v = 0; v < kScanVecs; ++v) update[v] = strength * (load(columns + v * kLanes) - decay * key_scale * recalled[v]);
    query_scale = unit_scale(query, key_dim, op.eps) / std::sqrt(float(key_dim));
  } else {
    for (Index v = 0; v < kScanVecs; ++v) update[v] = step * load(columns + v * kLanes);
  }
  for (Index k = 0; k < key_dim; ++k) {
    const Vec key_part = splat(key[k]), query_part = splat(query[k]);
    for (Index v = 0; v < kScanVecs; ++v) {
      const Vec updated = fma(state.data[k][v], decay, key_part * update[v]);
      state.data[k][v] = updated;
      sums[v] = fma(updated, query_part, sums[v]);
    }
  }
  const Vec skip = splat(op.skip ? op.skip[head] : 0);
  for (Index v = 0; v < kScanVecs; ++v) store(columns + v * kLanes, fma(skip, load(columns + v * kLanes), sums[v] * query_scale));
  std::copy_n(columns, width, op.out[row] + column);
}

// A head's state is [key_dim, value_dim]. Its columns do not depend on one another, and a piece of them fits in L1.
inline void run(const Scan& op, const Batch& batch, Team& team) {
  const Index pieces_per_head = ceil_div(op.value_dim, Columns::kWidth);
  for_each_piece(batch, op.heads * pieces_per_head, team, [&](Index sequence, Index piece) {
    const Index head = piece / pieces_per_head, within_head = piece % pieces_per_head * Columns::kWidth;
    const Index column = head * op.value_dim + within_head, width = std::min(Columns::kWidth, op.value_dim - within_head);
    Columns state(op.state, column * op.key_dim, op.key_dim, width, batch, sequence);
    for (Index row = batch.first_rows[sequence]; row < batch.first_rows[sequence + 1]; ++row) {
      scan_row(op, row, head, column, width, state);
      state.save_after(row);
    }
  });
}

}  // namespace recurrent
