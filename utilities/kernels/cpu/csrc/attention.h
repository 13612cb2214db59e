// Causal attention over the paged KV cache, with RoPE, ALiBi, grouped queries, a sliding window and a soft cap.
//
// New keys and values are stored first and always read back from the cache. The running softmax moves in blocks that
// start at fixed positions, and a masked key weighs exactly zero. So a query gives the same bits whether it is
// decoded alone or sits anywhere in a prefill chunk.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "functions.h"
#include "matmul/multiply.h"
#include "team.h"

namespace attention {

constexpr Index kSpanTokens = 16;
constexpr Index kBlockKeys = 8 * kPageTokens;
constexpr Index kScoreStride = kBlockKeys + 16;  // a power of two would map every row to the same cache sets

// A few consecutive tokens of one sequence. A task is one span and one KV head.
struct Span {
  Index first_row, tokens, first_position;
  const int32_t* pages;
};

inline std::vector<Span> cut_into_spans(const Batch& batch) {
  std::vector<Span> spans;
  for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
    const Index end = batch.first_rows[sequence + 1];
    const int32_t* pages = batch.page_table + sequence * batch.page_table_width;
    for (Index row = batch.first_rows[sequence]; row < end; row += kSpanTokens) {
      spans.push_back({row, std::min(kSpanTokens, end - row), batch.positions[row], pages});
    }
  }
  return spans;
}

// Copies one head of one token, turned by RoPE if the model has it.
inline void rotate(const Attention& op, Index row, const float* __restrict head, float* __restrict out) {
  const Index pairs = op.rotation.width / 2;
  const float *cosines = op.rotation[row], *sines = cosines + pairs;
  for (Index i = 0; i < pairs; ++i) {
    out[i] = head[i] * cosines[i] - head[pairs + i] * sines[i];
    out[pairs + i] = head[pairs + i] * cosines[i] + head[i] * sines[i];
  }
  std::copy(head + 2 * pairs, head + op.head_dim, out + 2 * pairs);
}

// Working memory that a thread keeps from task to task.
struct Scratch {
  std::vector<float> queries, scores, outputs, peaks;
  std::vector<Vec> totals;
};

template <class Stored>
class Task {
 public:
  Task(const Attention& op, const Span& span, Index kv_head, Scratch& scratch)
      : op_(op), span_(span), kv_head_(kv_head), group_(op.heads / op.kv_heads), rows_(span.tokens * group_),
        padded_dim_(round_up(op.head_dim, kPanelWidth)), scratch_(scratch) {}

  void store_keys_and_values() {
    scratch_.queries.resize(op_.head_dim);
    float* key = scratch_.queries.data();
    for (Index token = 0; token < span_.tokens; ++token) {
      const Index row = span_.first_row + token, position = span_.first_position + token;
      const float* value = op_.values[row] + kv_head_ * op_.head_dim;
      rotate(op_, row, op_.keys[row] + kv_head_ * op_.head_dim, key);
      Stored* stored_key = keys_at(position) + position % kPageTokens;
      Stored* stored_value = values_at(position) + position % kPageTokens * kPanelWidth;
      for (Index d = 0; d < op_.head_dim; ++d) {
        narrow(key[d], stored_key[d * kPageTokens]);
        narrow(value[d], stored_value[d / kPanelWidth * kPageTokens * kPanelWidth + d % kPanelWidth]);
      }
    }
  }

  void attend() {
    gather_queries();
    const Index first_key = oldest_key(span_.first_position), end_key = span_.first_position + span_.tokens;
    for (Index block = first_key / kBlockKeys * kBlockKeys; block < end_key; block += kBlockKeys) {
      const Index begin = std::max(block, first_key), end = std::min(block + kBlockKeys, end_key);
      score(begin, end);
      for (Index row = 0; row < rows_; ++row) update_softmax(row, begin, end);
      add_values(begin, end);
    }
    for (Index row = 0; row < rows_; ++row) {
      const float scale = 1 / sum_of(scratch_.totals[row]);
      float* out = op_.out[batch_row(row)] + head(row) * op_.head_dim;
      for (Index d = 0; d < op_.head_dim; ++d) out[d] = outputs(row)[d] * scale;
    }
  }

 private:
  // One head's share of a page: keys [head_dim, tokens], then values [padded_dim / 32, tokens, 32]. All are panels.
  Stored* keys_at(Index position) const {
    const Index page = span_.pages[position / kPageTokens * op_.groups + op_.group];
    return static_cast<Stored*>(op_.cache) + page * op_.page_stride + kv_head_ * (op_.head_dim + padded_dim_) * kPageTokens;
  }
  Stored* values_at(Index position) const { return keys_at(position) + op_.head_dim * kPageTokens; }

  // The task's rows are the query heads that share its KV head, token by token.
  Index batch_row(Index row) const { return span_.first_row + row / group_; }
  Index head(Index row) const { return kv_head_ * group_ + row % group_; }
  Index oldest_key(Index position) const { return std::max<Index>(0, position + 1 - op_.window); }
  float* scores(Index row, Index key) const { return &scratch_.scores[row * kScoreStride + key % kBlockKeys]; }
  float* outputs(Index row) const { return &scratch_.outputs[row * padded_dim_]; }
  static Index page_start(Index key) { return key / kPageTokens * kPageTokens; }

  float score_scale(Index position) const {
    if (!op_.tuning_strength) return op_.scale;
    return op_.scale * (1 + op_.tuning_strength * std::log1p(std::floor((position + 1) / op_.tuning_period)));
  }

  void gather_queries() {
    scratch_.queries.resize(rows_ * op_.head_dim);
    scratch_.scores.resize(std::max<size_t>(scratch_.scores.size(), rows_ * kScoreStride));
    scratch_.outputs.assign(rows_ * padded_dim_, 0);
    scratch_.peaks.assign(rows_, std::numeric_limits<float>::lowest());
    scratch_.totals.assign(rows_, Vec{});
    for (Index row = 0; row < rows_; ++row) {
      const float* query = op_.queries[batch_row(row)] + head(row) * op_.head_dim;
      rotate(op_, batch_row(row), query, &scratch_.queries[row * op_.head_dim]);
    }
  }

  void score(Index begin, Index end) {
    for (Index key = page_start(begin); key < end; key += kPageTokens) {
      const Stored* upcoming = key + kPageTokens < end ? keys_at(key + kPageTokens) : values_at(begin);
      multiply<Stored>(
          {scratch_.queries.data(), op_.head_dim, keys_at(key), op_.head_dim, scores(0, key), kScoreStride, false, upcoming},
          rows_);
    }
  }

  // Turns a row's scores into weights, and rescales what it has summed so far to the new peak.
  void update_softmax(Index row, Index begin, Index end) {
    const Index position = span_.first_position + row / group_, first = page_start(begin);
    const Index length = end - first;
    const int32_t reach = position - oldest_key(position);
    const Vec slope = splat(op_.slopes ? -op_.slopes[head(row)] : 0), scale = splat(score_scale(position));
    const Vec masked = splat(-std::numeric_limits<float>::infinity());
    float* values = scores(row, first);

    Vec peaks = splat(scratch_.peaks[row]);
    IntVec distance = int32_t(position - first) - lane_numbers();
    for (Index i = 0; i < length; i += kLanes, distance -= int32_t{kLanes}) {
      Vec value = load(values + i) * scale;
      if (op_.soft_cap) value = soft_cap(value, op_.soft_cap);
      value = fma(slope, __builtin_convertvector(distance, Vec), value);
      value = distance < 0 ? masked : value;
      value = distance > reach ? masked : value;
      store(values + i, value);
      peaks = max(peaks, value);
    }
    const float peak = max_of(peaks);
    const Vec rescale = exp(splat(scratch_.peaks[row] - peak));
    Vec total = scratch_.totals[row] * rescale;
    for (Index i = 0; i < length; i += kLanes) {
      const Vec weight = exp(load(values + i) - peak);
      store(values + i, weight);
      total += weight;
    }
    scratch_.peaks[row] = peak;
    scratch_.totals[row] = total;
    for (Index d = 0; d < padded_dim_; d += kLanes) store(outputs(row) + d, load(outputs(row) + d) * rescale);
  }

  // Reads only slots that this sequence wrote: the rest of a page holds whatever its last owner left.
  void add_values(Index begin, Index end) {
    for (Index key = begin, next; key < end; key = next) {
      next = std::min(page_start(key) + kPageTokens, end);
      const Stored* values = values_at(key) + key % kPageTokens * kPanelWidth;
      const Stored* upcoming = next < end ? values_at(next) : values;
      for (Index d = 0; d < padded_dim_; d += kPanelWidth) {
        multiply<Stored>({scores(0, key), kScoreStride, values + d * kPageTokens, next - key, outputs(0) + d, padded_dim_,
                          true, upcoming + d * kPageTokens},
                         rows_);
      }
    }
  }

  const Attention& op_;
  const Span& span_;
  const Index kv_head_, group_, rows_, padded_dim_;
  Scratch& scratch_;
};

template <class Stored>
void run_as(const Attention& op, const std::vector<Span>& spans, Team& team) {
  thread_local Scratch scratch;
  const Index count = spans.size();
  // Head by head, so that a thread's tasks read the same keys one after another.
  const auto task = [&](Index index) { return Task<Stored>(op, spans[index % count], index / count, scratch); };
  if (op.keys) team.share(count * op.kv_heads, [&](Index index) { task(index).store_keys_and_values(); });
  team.share(count * op.kv_heads, [&](Index index) { task(index).attend(); });
}

inline void run(const Attention& op, const std::vector<Span>& spans, Team& team) {
  if (op.element == Element::fp32) run_as<float>(op, spans, team);
  else run_as<Fp16>(op, spans, team);
}

}  // namespace attention
