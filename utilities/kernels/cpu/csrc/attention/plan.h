// Cuts one layer's attention into tasks, enough for every thread. No cut changes a row's result.
#pragma once

#include <algorithm>
#include <vector>

#include "softmax.h"

namespace attention {

constexpr Index kMaxSpanRows = 16 * kRowsPerTile;  // they share each block while it is in the processor's cache
constexpr Index kTasksPerThread = 4;
constexpr Index kRoomForPartials = 16 << 20;  // in floats

inline Index oldest_key(const Attention& op, Index position) { return std::max<Index>(0, position + 1 - op.window); }
inline Index newest_key(const Attention& op, const Batch& batch, Index token) {
  const Index position = batch.positions[token];
  return op.lookahead ? std::min<Index>(batch.last_seen[token], position + op.lookahead) : position;
}

// The queries are those of every token, or of only the sampled ones. These two convert between their numbers.
inline Index token_of(const Attention& op, const Batch& batch, Index query) {
  return op.queries.only_sampled ? batch.sampled_rows[query] : query;
}
inline Index queries_before(const Attention& op, const Batch& batch, Index token) {
  const int32_t* sampled = batch.sampled_rows;
  return op.queries.only_sampled ? std::lower_bound(sampled, sampled + batch.sampled, token) - sampled : token;
}

// Consecutive rows of one sequence. A row is one of the query heads that share a KV head, at one token, so row `r` of
// the batch belongs to query `r / group`.
struct Span {
  const int32_t* pages;
  Index first_row, rows;
  Index first_block, blocks;  // those that any of its rows sees
  float* partials;            // [kv_heads, blocks, rows] if each block is a task of its own, or else null
};

// Every list is of the tasks for one KV head. Each thread makes the same plan for itself, so none waits for it.
struct Plan {
  struct Write {  // tokens that go to the same page
    const int32_t* pages;
    Index first_token, end_token;
  };
  struct Part {
    Index span, index;  // of a block or a row, within the span
  };

  std::vector<Write> writes;
  std::vector<Span> spans;
  std::vector<Part> reads;   // each is a whole span, or one block of a span that has partials
  std::vector<Part> merges;  // each is a row of a span that has partials

  void make(const Attention& op, const Batch& batch, Index threads, float* room) {
    writes.clear(), spans.clear(), reads.clear(), merges.clear();
    const Index rows_per_task = op.queries.count(batch) * op.heads / (kTasksPerThread * threads);
    const Index rows_per_token = op.heads / op.kv_heads;  // they stay together, so that decoding reads each key once
    const Index tiles = std::max(rows_per_task / kRowsPerTile, ceil_div(rows_per_token, kRowsPerTile));
    const Index height = std::min(tiles * kRowsPerTile, kMaxSpanRows);
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) add_sequence(op, batch, sequence, height);
    if (threads > 1) split_long_spans(op, threads, room);
    for (Index i = 0; i < Index(spans.size()); ++i) {
      const Span& span = spans[i];
      for (Index block = 0; block < (span.partials ? span.blocks : 1); ++block) reads.push_back({i, block});
      for (Index row = 0; span.partials && row < span.rows; ++row) merges.push_back({i, row});
    }
  }

 private:
  void add_sequence(const Attention& op, const Batch& batch, Index sequence, Index height) {
    const int32_t* pages = batch.page_table + sequence * batch.page_table_width;
    const Index begin = batch.first_rows[sequence], end = batch.first_rows[sequence + 1], group = op.heads / op.kv_heads;
    for (Index token = begin; token < end; token = writes.back().end_token) {
      writes.push_back({pages, token, std::min(end, token + kPageTokens - batch.positions[token] % kPageTokens)});
    }
    const Index end_row = queries_before(op, batch, end) * group;
    for (Index row = queries_before(op, batch, begin) * group; row < end_row; row += height) {
      const Index rows = std::min(height, end_row - row);
      const Index first_block = oldest_key(op, batch.positions[token_of(op, batch, row / group)]) / kBlockKeys;
      const Index last_block = newest_key(op, batch, token_of(op, batch, (row + rows - 1) / group)) / kBlockKeys;
      spans.push_back({pages, row, rows, first_block, last_block + 1 - first_block, nullptr});
    }
  }

  // Splits each span that would keep one thread busy while others have nothing to do, for as long as there is room.
  void split_long_spans(const Attention& op, Index threads, float* room) {
    const auto work_of = [](const Span& span) { return span.blocks * ceil_div(span.rows, kRowsPerTile); };
    Index work = 0, used = 0;
    for (const Span& span : spans) work += op.kv_heads * work_of(span);
    for (Span& span : spans) {
      const Index size = op.kv_heads * span.blocks * span.rows * Partial::size(PageLayout(op.head_dim));
      if (span.blocks == 1 || work_of(span) * kTasksPerThread * threads <= work || used + size > kRoomForPartials) continue;
      span.partials = room + used;
      used += size;
    }
  }
};

}  // namespace attention
