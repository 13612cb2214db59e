// The codec for a cache of floating-point numbers, with sums in fp32.
//
// A page has keys [dim, tokens] and values [padded_dim / 32, tokens, 32]. All are panels, so both products are `multiply`.
// Where a panel holds runs of bf16, a key's run is along `dim` and a value's along `tokens`.
#pragma once

#include <type_traits>
#include <vector>

#include "../matmul/bf16_tiles.h"
#include "block.h"

namespace attention {

template <class Float>
class FloatCodec {
  static constexpr bool kIsBf16 = std::is_same_v<Float, Bf16>;
  static constexpr Index kRun = kIsBf16 ? Bf16Run::kLength : 1;
  using Weight = std::conditional_t<kIsBf16, Bf16Run, Float>;
  using Input = std::conditional_t<kIsBf16, Bf16, float>;  // of queries and weights

 public:
  using Stored = Float;
  static constexpr bool kExact = !kIsBf16;
  static constexpr Index kMaxRows = 4 * kRowsPerTile;  // they share each page while it is in the L1 cache

  static void store(const PageLayout& layout, const float* key, const float* value, Stored* page, Index slot) {
    for (Index d = 0; d < round_up(layout.dim, kRun); ++d) convert(key[d], page[place(d, slot)]);
    for (Index d = 0; d < layout.padded_dim; ++d) {
      Stored* stored = page + layout.values + d / kPanelWidth * kPanelWidth * kPageTokens + place(slot, d % kPanelWidth);
      convert(value[d], *stored);
      // A run is read whole, and a weight of zero would not cancel a NaN that the page's last owner left.
      if (slot % kRun == 0) std::fill(stored + 1, stored + kRun, Stored{});
    }
  }

  void start(const PageLayout& layout, Index rows) {
    layout_ = layout;
    queries_.resize(rows * layout.padded_dim);
  }

  void set_query(Index row, const float* query, float scale) {
    for (Index d = 0; d < layout_.padded_dim; ++d) convert(query[d] * scale, queries_[row * layout_.padded_dim + d]);
  }

  void open(const Block<Stored>&) {}

  void score(const Block<Stored>& block, const QueryTile& tile) const {
    const Input* queries = &queries_[tile.first_row * layout_.padded_dim];
    for (Index page = tile.keys.first_page(); page < tile.keys.end_page(); ++page) {
      multiply(product(queries, layout_.padded_dim, block.pages[page], layout_.dim, tile.scores + page * kPageTokens,
                       kScoreStride, false, block.after_keys(page, tile.keys, layout_)),
               tile.rows);
    }
  }

  void weigh_values(const Block<Stored>& block, const QueryTile& tile, float* sums, Index stride) {
    const Input* weights = weights_of(tile);
    const Index begin = tile.keys.begin / kRun * kRun;
    for (Index key = begin, next; key < tile.keys.end; key = next) {
      const Index page = key / kPageTokens;
      next = std::min((page + 1) * kPageTokens, tile.keys.end);
      const Stored* values = block.pages[page] + layout_.values + key % kPageTokens * kPanelWidth;
      const Stored* upcoming = block.after_values(page, tile.keys, layout_);
      for (Index d = 0; d < layout_.padded_dim; d += kPanelWidth) {
        multiply(product(weights + key, kScoreStride, values + d * kPageTokens, next - key, sums + d, stride, key != begin,
                         upcoming + d * kPageTokens),
                 tile.rows);
      }
    }
  }

 private:
  static Index place(Index depth, Index column) { return (depth / kRun * kPanelWidth + column) * kRun + depth % kRun; }

  template <class To>
  static void convert(float value, To& to) {
    if constexpr (kIsBf16) round_to_bf16(&value, 1, &to);
    else narrow(value, to);
  }

  // As `Product`, but `left_stride` and `depth` count elements.
  static Product<Weight> product(const Input* left, Index left_stride, const Stored* panel, Index depth, float* sums,
                                 Index sums_stride, bool resume, const Stored* upcoming) {
    return {reinterpret_cast<const float*>(left), left_stride / Index(sizeof(float) / sizeof(Input)),
            reinterpret_cast<const Weight*>(panel), ceil_div(depth, kRun), sums, sums_stride, resume, upcoming};
  }

  const Input* weights_of(const QueryTile& tile) {
    if constexpr (kIsBf16) {
      const Keys keys = tile.keys.whole_pages();
      weights_.resize(kMaxRows * kScoreStride);
      for (Index first = keys.begin; first < tile.rows * kScoreStride; first += kScoreStride) {
        round_to_bf16(tile.scores + first, keys.end - keys.begin, &weights_[first]);
      }
      return weights_.data();
    } else {
      return tile.scores;
    }
  }

  PageLayout layout_;
  std::vector<Input> queries_, weights_;
};

}  // namespace attention
