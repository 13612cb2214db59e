// The codec for a cache of int16, with exact sums in int32. One x86 instruction adds two such products to each lane.
//
// Each query, key and value has its own scale, and so have a row's weights in each block. On SmolLM2 that is more
// exact than fp16, and far more so than bf16, whose vector instructions are no faster and which fewer processors have.
// A scale follows its vector's largest elements, so any that are 100 times smaller keep only as many bits as in bf16.
// A page has keys [dim / 2, tokens, 2] and values [padded_dim / 32, 16, 32, 2], where tokens n and n + 16 are a pair.
#pragma once

#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "../matmul/multiply.h"
#include "block.h"

namespace attention {

class Int16Codec {
 public:
  using Stored = int16_t;
  static constexpr bool kExact = false;
  static constexpr Index kMaxRows = kRowsPerTile;

  static void store(const PageLayout& layout, const float* key, const float* value, Stored* page, Index slot) {
    const Bf16 key_scale = scale_of(key, layout, kLargestStored), value_scale = scale_of(value, layout, kLargestStored);
    page[layout.scales + slot] = key_scale.bits;
    page[layout.scales + kPageTokens + slot] = value_scale.bits;
    round_pairs(key, layout, key_scale, page + 2 * slot, 2 * kPageTokens);
    Stored* values = page + layout.values + slot % kPairs * kStep + slot / kPairs;
    for (Index d = 0; d < layout.padded_dim; d += kPanelWidth) {
      const auto levels = round_panel(value + d, value_scale);
      for (Index i = 0; i < kPanelWidth; ++i) values[d * kPageTokens + 2 * i] = levels[i];
    }
  }

  void start(const PageLayout& layout, Index rows) {
    layout_ = layout;
    queries_.resize(round_up(rows, kRowsPerTile) * layout.padded_dim);
    query_scales_.resize(rows);
  }

  // A tile's queries are [dim / 2, kRowsPerTile, 2], so that one register addresses them all.
  void set_query(Index row, const float* query, float scale) {
    const Bf16 own_scale = scale_of(query, layout_, std::numeric_limits<float>::max());
    const Index place = row % kRowsPerTile;
    round_pairs(query, layout_, own_scale, &queries_[(row - place) * layout_.padded_dim + 2 * place], 2 * kRowsPerTile);
    query_scales_[row] = widen(own_scale) * scale;
  }

  void open(const Block<Stored>& block) {
    for (Index page = block.keys.first_page(); page < block.keys.end_page(); ++page) {
      const auto* scales = reinterpret_cast<const Bf16*>(block.pages[page] + layout_.scales);
      for (Index slot = 0; slot < kPageTokens; slot += kLanes) {
        const Index key = page * kPageTokens + slot;
        // A scale that the sequence did not write may be NaN, which a weight of zero would not cancel.
        const IntVec is_written = lane_numbers() + int32_t(key) < int32_t(block.keys.end);
        ::store(key_scales_ + key, load(scales + slot));
        ::store(value_scales_ + key, is_written ? load(scales + kPageTokens + slot) : Vec{});
      }
    }
  }

  void score(const Block<Stored>& block, const QueryTile& tile) const {
    with_height(tile.rows, [&](auto rows) { score_tile<rows>(block, tile); });
  }

  void weigh_values(const Block<Stored>& block, const QueryTile& tile, float* sums, Index stride) const {
    float scales[kRowsPerTile];
    const Keys keys = tile.keys.whole_pages();
    for (Index row = 0; row < tile.rows; ++row) scales[row] = scale_weights(tile.scores + row * kScoreStride, keys);
    for (Index row = 0; row < tile.rows; ++row) round_weights(tile.scores + row * kScoreStride, keys, scales[row]);
    with_height(tile.rows, [&](auto rows) { weigh_tile<rows>(block, tile, scales, sums, stride); });
  }

 private:
  static constexpr Index kPairs = kPageTokens / 2, kStep = 2 * kPanelWidth;  // a step is one pair for each column
  static constexpr float kLargestLevel = 32767;
  static constexpr float kLargestNorm = 46000;  // below sqrt(2^31), so that a dot product of two vectors fits int32
  // fp16's limit. Beside an element that is larger still, the others would be rounded away in silence.
  static constexpr float kLargestStored = 65504;
  static constexpr float kSmallestScale = 0x1p-60f;

  // Returns the finest scale, as bf16, at which nothing overflows. It is NaN if an element is beyond `limit`, or NaN.
  static Bf16 scale_of(const float* vector, const PageLayout& layout, float limit) {
    Vec squares{}, peaks{};
    for (Index d = 0; d < layout.padded_dim; d += kLanes) {
      const Vec x = load(vector + d);
      squares = fma(x, x, squares);
      peaks = max(peaks, max(x, -x));
    }
    const float norm = std::sqrt(sum_of(squares)), peak = max_of(peaks);
    if (!std::isfinite(norm) || peak > limit) return {0x7fc0};
    const float scale = std::max({norm / kLargestNorm, peak / kLargestLevel, kSmallestScale});
    return {uint16_t((read_as<uint32_t>(&scale) >> 16) + 1)};
  }

  static std::array<int16_t, kPanelWidth> round_panel(const float* from, Bf16 scale) {
    const float inverse = 1 / widen(scale);
    std::array<int16_t, kPanelWidth> levels;
    for (Index i = 0; i < kPanelWidth; ++i) {
      const float rounded = from[i] * inverse + kRounder;
      levels[i] = int16_t(read_as<int32_t>(&rounded));
    }
    return levels;
  }

  static void round_pairs(const float* vector, const PageLayout& layout, Bf16 scale, Stored* to, Index stride) {
    for (Index d = 0; d < layout.dim; d += kPanelWidth) {
      const auto levels = round_panel(vector + d, scale);
      for (Index i = 0; i < std::min(kPanelWidth, layout.dim - d); i += 2, to += stride) std::memcpy(to, &levels[i], 4);
    }
  }

  // Multiplies each weight by its value's scale. Returns the scale at which they sum to one level's range, so that their
  // products with a column of values fit int32.
  float scale_weights(float* weights, Keys keys) const {
    Vec even{}, odd{};
    for (Index key = keys.begin; key < keys.end; key += 2 * kLanes) {
      const Vec first = load(weights + key) * load(value_scales_ + key);
      const Vec second = load(weights + key + kLanes) * load(value_scales_ + key + kLanes);
      ::store(weights + key, first);
      ::store(weights + key + kLanes, second);
      even += first, odd += second;
    }
    return std::max(sum_of(even + odd), kSmallestScale) * (1 / kLargestLevel);
  }

  // Leaves each page's weights as pairs of int16, in the first half of their place.
  static void round_weights(float* weights, Keys keys, float scale) {
    using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));
    const Vec inverse = splat(1 / scale);
    const auto rounded = [&](Index key) { return Words(fma(load(weights + key), inverse, splat(kRounder))); };
    for (Index page = keys.begin; page < keys.end; page += kPageTokens) {
      for (Index i = 0; i < kPairs; i += kLanes) {
        ::store(weights + page + i, Vec((rounded(page + i) & 0xffff) | rounded(page + i + kPairs) << 16));
      }
    }
  }

  // Calls `body` with the number of rows as a constant.
  template <Index kRows = kRowsPerTile, class Body>
  static void with_height(Index rows, Body body) {
    if (rows == kRows) body(std::integral_constant<Index, kRows>{});
    else if constexpr (kRows > 1) with_height<kRows - 1>(rows, body);
  }

  // sums[row, vector] += left[row, steps] @ panel[steps, vector], where each element is a pair. It prefetches as much
  // from `upcoming` as it reads of the panel.
  template <Index kRows, Index kRowStride, Index kStepStride>
  [[gnu::always_inline]] static void accumulate(const void* left, const Stored* panel, Index steps, const Stored* upcoming,
                                                IntVec* sums) {
    constexpr Index kVecs = tile_vecs(kRows);
    const char* pairs = static_cast<const char*>(left);
#pragma GCC unroll 2
    for (Index step = 0; step < steps; ++step, pairs += 4 * kStepStride, panel += kStep, upcoming += 2 * kVecs * kLanes) {
      IntVec columns[kVecs];
#pragma GCC unroll 4
      for (Index v = 0; v < kVecs; ++v) {
        if (v * sizeof(Vec) % kCacheLine == 0) __builtin_prefetch(upcoming + 2 * v * kLanes);
        columns[v] = read_as<IntVec>(panel + 2 * v * kLanes);
      }
#pragma GCC unroll 16
      for (Index row = 0; row < kRows; ++row) {
        const IntVec pair = IntVec{} + read_as<int32_t>(pairs + 4 * row * kRowStride);
#pragma GCC unroll 4
        for (Index v = 0; v < kVecs; ++v) add_pair_products(pair, columns[v], sums[row * kVecs + v]);
      }
    }
  }

  template <Index kRows>
  [[gnu::noinline]] void score_tile(const Block<Stored>& block, const QueryTile& tile) const {
    constexpr Index kVecs = tile_vecs(kRows);
    const int16_t* queries = &queries_[tile.first_row * layout_.padded_dim];
    const float* query_scales = &query_scales_[tile.first_row];
    const Keys keys = tile.keys.whole_pages();
    for (Index key = keys.begin; key < keys.end; key += kVecs * kLanes) {
      const Index page = key / kPageTokens, slot = key % kPageTokens, steps = ceil_div(layout_.dim, 2);
      const Stored* upcoming = block.after_keys(page, keys, layout_) + 2 * slot * steps;
      IntVec sums[kRows * kVecs] = {};
      accumulate<kRows, 1, kRowsPerTile>(queries, block.pages[page] + 2 * slot, steps, upcoming, sums);
      float* scores = tile.scores + key;
#pragma GCC unroll 32
      for (Index i = 0; i < kRows * kVecs; ++i) {
        const Index row = i / kVecs, column = i % kVecs * kLanes;
        const Vec score = __builtin_convertvector(sums[i], Vec) * load(key_scales_ + key + column) * query_scales[row];
        ::store(scores + row * kScoreStride + column, score);
      }
    }
  }

  template <Index kRows>
  [[gnu::noinline]] void weigh_tile(const Block<Stored>& block, const QueryTile& tile, const float* scales, float* out,
                                    Index stride) const {
    constexpr Index kVecs = tile_vecs(kRows);
    for (Index d = 0; d < layout_.padded_dim; d += kVecs * kLanes) {
      // Half a panel from each page is too little to keep memory busy, so the first tile also fetches the next panel.
      const bool looks_ahead = kVecs < kPanelVecs && tile.first_row == 0 && d + kPanelWidth < layout_.padded_dim;
      const Index offset = d / kPanelWidth * kPairs * kStep + d % kPanelWidth * 2;
      IntVec sums[kRows * kVecs] = {};
      for (Index page = tile.keys.first_page(); page < tile.keys.end_page(); ++page) {
        const Stored* values = block.pages[page] + layout_.values;
        const Stored* upcoming = block.after_values(page, tile.keys, layout_) + d * kPageTokens;
        if (looks_ahead) prefetch(values + (d + kPanelWidth) * kPageTokens, kVecs * kLanes * kPageTokens);
        accumulate<kRows, kScoreStride, 1>(tile.scores + page * kPageTokens, values + offset, kPairs, upcoming, sums);
      }
#pragma GCC unroll 32
      for (Index i = 0; i < kRows * kVecs; ++i) {
        ::store(out + i / kVecs * stride + d + i % kVecs * kLanes, __builtin_convertvector(sums[i], Vec) * scales[i / kVecs]);
      }
    }
  }

  PageLayout layout_;
  std::vector<int16_t> queries_;
  std::vector<float> query_scales_;
  alignas(kCacheLine) float key_scales_[kBlockKeys], value_scales_[kBlockKeys];
};

}  // namespace attention
