// Attention over the paged KV cache, causal or looking ahead, with RoPE, biases by distance, grouped queries, a sliding
// window, a soft cap and sinks.
//
// New keys and values are stored first and always read back from the cache. Keys come in blocks that start at fixed
// positions. Each block has a softmax of its own, in which a masked key weighs exactly zero, and a row's blocks are
// merged in order. So a query gives the same bits whether it is decoded alone or sits anywhere in a prefill chunk, and
// whether one thread reads all its blocks or many share them.
#pragma once

#include <cmath>
#include <memory>
#include <vector>

#include "attention/floating.h"
#include "attention/integer.h"
#include "attention/plan.h"
#include "team.h"

namespace attention {

// Copies one head of one token, turned by RoPE if the model has it.
inline void rotate(const Attention& op, Index token, const float* __restrict head, float* __restrict out) {
  const Index pairs = op.rotation.width / 2;
  const float *cosines = op.rotation[token], *sines = cosines + pairs;
  for (Index i = 0; i < pairs; ++i) {
    out[i] = head[i] * cosines[i] - head[pairs + i] * sines[i];
    out[pairs + i] = head[pairs + i] * cosines[i] + head[i] * sines[i];
  }
  std::copy(head + 2 * pairs, head + op.head_dim, out + 2 * pairs);
}

// Floats that start on a cache line. They cost nothing until they are written.
class Floats {
 public:
  float* with_room_for(Index count) {
    if (count > count_) lines_.reset(new Line[ceil_div(count_ = count, kCacheLine / sizeof(float))]);
    return lines_[0].floats;
  }

 private:
  struct alignas(kCacheLine) Line {
    float floats[kCacheLine / sizeof(float)];
  };
  std::unique_ptr<Line[]> lines_;
  Index count_ = 0;
};

// Returns the memory in which a step's threads leave partial results for each other.
inline float* room_for_partials() {
  thread_local Floats room;
  return room.with_room_for(kRoomForPartials);
}

// Working memory that a thread keeps from task to task.
template <class Codec>
struct Scratch {
  Plan plan;
  Codec codec;
  Floats vectors, scores, of_block, merged;
};

// Does one thread's tasks for one layer.
template <class Codec>
class Worker {
  using Stored = typename Codec::Stored;

 public:
  Worker(const Attention& op, const Batch& batch, Scratch<Codec>& scratch)
      : op_(op), batch_(batch), layout_(op.head_dim), group_(op.heads / op.kv_heads), partial_size_(Partial::size(layout_)),
        codec_(scratch.codec), vectors_(scratch.vectors.with_room_for(2 * layout_.padded_dim)),
        scores_(scratch.scores.with_room_for(Codec::kMaxRows * kScoreStride)),
        of_block_(scratch.of_block.with_room_for(Codec::kMaxRows * partial_size_)),
        merged_(scratch.merged.with_room_for(kMaxSpanRows * partial_size_)) {
    std::fill_n(vectors_, 2 * layout_.padded_dim, 0);
  }

  void write(Index kv_head, const Plan::Write& write) {
    float *key = vectors_, *value = vectors_ + layout_.padded_dim;
    Stored* page = page_of(write.pages, kv_head, batch_.positions[write.first_token] / kPageTokens);
    prefetch(page, layout_.values);
    for (Index token = write.first_token; token < write.end_token; ++token) {
      prefetch(op_.keys[token] + (kv_head + 1) * op_.head_dim, op_.head_dim);  // for the next task
      prefetch(op_.values[token] + (kv_head + 1) * op_.head_dim, op_.head_dim);
      rotate(op_, token, op_.keys[token] + kv_head * op_.head_dim, key);
      std::copy_n(op_.values[token] + kv_head * op_.head_dim, op_.head_dim, value);
      Codec::store(layout_, key, value, page, batch_.positions[token] % kPageTokens);
    }
  }

  void read_span(Index kv_head, const Span& span) {
    load_queries(kv_head, span);
    for (Index row = 0; row < span.rows; ++row) start(rows_[row], partial(merged_, row));
    for (Index block = 0; block < span.blocks; ++block) {
      for_each_tile(kv_head, span, block, [&](const Block<Stored>& keys, const QueryTile& tile) {
        attend(keys, tile, span.first_block + block, of_block_);
        for (Index i = 0; i < tile.rows; ++i) partial(merged_, tile.first_row + i).merge(partial(of_block_, i), op_.head_dim);
      });
    }
    for (Index row = 0; row < span.rows; ++row) finish(rows_[row], partial(merged_, row));
  }

  void read_block(Index kv_head, const Span& span, Index block) {
    load_queries(kv_head, span);
    for_each_tile(kv_head, span, block, [&](const Block<Stored>& keys, const QueryTile& tile) {
      attend(keys, tile, span.first_block + block, shared_partial(kv_head, span, block, tile.first_row).data);
    });
  }

  void merge(Index kv_head, const Span& span, Index index) {
    const Row row = row_of(kv_head, span.first_row + index);
    const Partial merged{merged_};
    start(row, merged);
    for (Index block = oldest_key(op_, row.position) / kBlockKeys; block <= row.newest_key / kBlockKeys; ++block) {
      merged.merge(shared_partial(kv_head, span, block - span.first_block, index), op_.head_dim);
    }
    finish(row, merged);
  }

 private:
  struct Row {
    Index query, token, head, position, newest_key;
  };

  Row row_of(Index kv_head, Index row) const {
    const Index query = row / group_, token = token_of(op_, batch_, query);
    return {query, token, kv_head * group_ + row % group_, batch_.positions[token], newest_key(op_, batch_, token)};
  }
  Stored* page_of(const int32_t* pages, Index kv_head, Index number) const {
    return static_cast<Stored*>(op_.cache) + pages[number * op_.groups + op_.group] * op_.page_stride + kv_head * layout_.size;
  }
  Partial partial(float* first, Index row) const { return {first + row * partial_size_}; }
  Partial shared_partial(Index kv_head, const Span& span, Index block, Index row) const {
    return partial(span.partials, (kv_head * span.blocks + block) * span.rows + row);
  }

  // Returns the keys of a block that any of these rows sees.
  Keys seen_by(Index first_row, Index rows, Index block) const {
    const Index begin = oldest_key(op_, rows_[first_row].position), end = rows_[first_row + rows - 1].newest_key + 1;
    return {std::max<Index>(begin - block * kBlockKeys, 0), std::min(end - block * kBlockKeys, kBlockKeys)};
  }

  float score_scale(Index position) const {
    if (!op_.tuning_strength) return op_.scale;
    return op_.scale * (1 + op_.tuning_strength * std::log1p(std::floor((position + op_.tuning_offset) / op_.tuning_period)));
  }

  void load_queries(Index kv_head, const Span& span) {
    codec_.start(layout_, span.rows);
    for (Index i = 0; i < span.rows; ++i) {
      const Row& row = rows_[i] = row_of(kv_head, span.first_row + i);
      prefetch(op_.queries[row.query] + (row.head + group_) * op_.head_dim, op_.head_dim);
      prefetch(op_.out[row.query] + row.head * op_.head_dim, op_.head_dim);
      rotate(op_, row.token, op_.queries[row.query] + row.head * op_.head_dim, vectors_);
      codec_.set_query(i, vectors_, score_scale(row.position) * kLog2E);
    }
  }

  // Returns the page that this thread probably reads after a span's nth block. After a task comes the next head's.
  const Stored* page_after(Index kv_head, const Span& span, Index nth) const {
    const bool ends_task = span.partials || nth + 1 == span.blocks;
    const bool changes_head = ends_task && kv_head + 1 < op_.kv_heads;
    const Index next = !changes_head ? std::min(nth + 1, span.blocks - 1) : span.partials ? nth : 0;
    const Index number = span.first_block + next;
    return page_of(span.pages, kv_head + changes_head, number * kBlockPages + seen_by(0, span.rows, number).first_page());
  }

  // Calls `body` for each of the span's tiles that sees some of its nth block.
  template <class Body>
  void for_each_tile(Index kv_head, const Span& span, Index nth, Body body) {
    const Index number = span.first_block + nth;
    Block<Stored> block{seen_by(0, span.rows, number), page_after(kv_head, span, nth)};
    for (Index page = block.keys.first_page(); page < block.keys.end_page(); ++page) {
      block.pages[page] = page_of(span.pages, kv_head, number * kBlockPages + page);
    }
    codec_.open(block);
    for (Index row = 0; row < span.rows; row += Codec::kMaxRows) {
      const Index rows = std::min(Codec::kMaxRows, span.rows - row);
      const QueryTile tile{row, rows, seen_by(row, rows, number), scores_};
      if (!tile.keys.empty()) body(block, tile);
    }
  }

  // Writes a partial for each of the tile's rows. Each pass goes over all of them, so that their latencies overlap.
  void attend(const Block<Stored>& block, const QueryTile& tile, Index number, float* partials) {
    const Keys keys = tile.keys.whole_pages();
    codec_.score(block, tile);
    for (Index i = 0; i < tile.rows; ++i) {
      float* scores = tile.scores + i * kScoreStride;
      const Keys seen = seen_by(tile.first_row + i, 1, number);
      if (op_.soft_cap || op_.slopes) cap_and_bias(rows_[tile.first_row + i], scores, keys, number);
      if (op_.relative_bias) add_relative_bias(rows_[tile.first_row + i], scores, seen, number);
      mask(scores, keys, seen);
      partial(partials, i).peak() = peak_of(scores, keys);
    }
    for (Index i = 0; i < tile.rows; ++i) {
      const Partial result = partial(partials, i);
      result.total() = exponentiate<Codec::kExact>(tile.scores + i * kScoreStride, keys, result.peak());
    }
    codec_.weigh_values(block, tile, partial(partials, 0).sums(), partial_size_);
  }

  void cap_and_bias(const Row& row, float* scores, Keys keys, Index block) const {
    const Vec slope = splat(op_.slopes ? -op_.slopes[row.head] * kLog2E : 0);
    for (Index key = keys.begin; key < keys.end; key += kLanes) {
      const IntVec distance = int32_t(row.position - block * kBlockKeys - key) - lane_numbers();
      const Vec score = op_.soft_cap ? soft_cap(load(scores + key), op_.soft_cap * kLog2E) : load(scores + key);
      store(scores + key, fma(slope, __builtin_convertvector(distance, Vec), score));
    }
  }

  void add_relative_bias(const Row& row, float* __restrict scores, Keys seen, Index block) const {
    const float* bias = op_.relative_bias[row.head] + op_.relative_bias.width / 2 + block * kBlockKeys - row.position;
    for (Index key = seen.begin; key < seen.end; ++key) scores[key] = std::fma(bias[key], kLog2E, scores[key]);
  }

  // A sink is a key that has no value.
  void start(const Row& row, Partial merged) const {
    std::fill_n(merged.data, partial_size_, 0);
    merged.peak() = op_.sinks ? op_.sinks[row.head] * kLog2E : kNoPeak;
    merged.total() = op_.sinks ? 1 : 0;
  }

  void finish(const Row& row, Partial merged) const {
    const float scale = 1 / merged.total();
    float* out = op_.out[row.query] + row.head * op_.head_dim;
    for (Index d = 0; d < op_.head_dim; ++d) out[d] = merged.sums()[d] * scale;
  }

  const Attention& op_;
  const Batch& batch_;
  const PageLayout layout_;
  const Index group_, partial_size_;
  Codec& codec_;
  float* const vectors_;  // two heads, padded with zeros
  float *const scores_, *const of_block_, *const merged_;
  Row rows_[kMaxSpanRows];
};

template <class Codec>
void run_with(const Attention& op, const Batch& batch, float* partials, Team& team) {
  thread_local Scratch<Codec> scratch;
  Plan& plan = scratch.plan;
  plan.make(op, batch, team.size(), partials);
  Worker<Codec> worker(op, batch, scratch);
  // Neighbouring tasks have neighbouring heads, which lie side by side in the pages and in the activations.
  const auto share = [&](const auto& tasks, auto body) {
    if (tasks.empty()) return;
    team.share(tasks.size() * op.kv_heads, [&](Index index) { body(index % op.kv_heads, tasks[index / op.kv_heads]); });
  };
  if (op.keys) share(plan.writes, [&](Index kv_head, const Plan::Write& write) { worker.write(kv_head, write); });
  share(plan.reads, [&](Index kv_head, Plan::Part part) {
    const Span& span = plan.spans[part.span];
    if (span.partials) worker.read_block(kv_head, span, part.index);
    else worker.read_span(kv_head, span);
  });
  share(plan.merges, [&](Index kv_head, Plan::Part part) { worker.merge(kv_head, plan.spans[part.span], part.index); });
}

inline void run(const Attention& op, const Batch& batch, float* partials, Team& team) {
  if (op.element == Element::fp32) return run_with<FloatCodec<float>>(op, batch, partials, team);
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
  if (op.element == Element::bf16) return run_with<FloatCodec<Bf16>>(op, batch, partials, team);
#endif
#ifdef __aarch64__
  run_with<FloatCodec<Fp16>>(op, batch, partials, team);  // NEON multiplies int16 no faster than fp32
#else
  run_with<Int16Codec>(op, batch, partials, team);
#endif
}

}  // namespace attention
