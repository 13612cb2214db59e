// The codec for a cache of fp32 or fp16, with products in fp32.
//
// A page has keys [dim, tokens] and values [padded_dim / 32, tokens, 32]. All are panels, so both products are `multiply`.
#pragma once

#include <vector>

#include "../matmul/multiply.h"
#include "block.h"

namespace attention {

template <class Float>
class FloatCodec {
 public:
  using Stored = Float;
  static constexpr bool kExact = true;

  static void store(const PageLayout& layout, const float* key, const float* value, Stored* page, Index slot) {
    Stored* values = page + layout.values + slot * kPanelWidth;
    for (Index d = 0; d < layout.padded_dim; ++d) narrow(value[d], values[d / kPanelWidth * kPanelSize + d % kPanelWidth]);
    for (Index d = 0; d < layout.dim; ++d) narrow(key[d], page[d * kPageTokens + slot]);
  }

  void start(const PageLayout& layout, Index rows) {
    layout_ = layout;
    queries_.resize(rows * layout.dim);
  }

  void set_query(Index row, const float* query, float scale) {
    for (Index d = 0; d < layout_.dim; ++d) queries_[row * layout_.dim + d] = query[d] * scale;
  }

  void open(const Block<Stored>&) {}

  void score(const Block<Stored>& block, const QueryTile& tile) const {
    const float* queries = &queries_[tile.first_row * layout_.dim];
    for (Index page = tile.keys.first_page(); page < tile.keys.end_page(); ++page) {
      const Stored *keys = block.pages[page], *upcoming = block.after_keys(page, tile.keys, layout_);
      float* scores = tile.scores + page * kPageTokens;
      multiply<Stored>({queries, layout_.dim, keys, layout_.dim, scores, kScoreStride, false, upcoming}, tile.rows);
    }
  }

  void weigh_values(const Block<Stored>& block, const QueryTile& tile, float* sums, Index stride) const {
    for (Index key = tile.keys.begin, next; key < tile.keys.end; key = next) {
      const Index page = key / kPageTokens;
      next = std::min((page + 1) * kPageTokens, tile.keys.end);
      const Stored* values = block.pages[page] + layout_.values + key % kPageTokens * kPanelWidth;
      const Stored* upcoming = block.after_values(page, tile.keys, layout_);
      for (Index d = 0; d < layout_.padded_dim; d += kPanelWidth) {
        multiply<Stored>({tile.scores + key, kScoreStride, values + d * kPageTokens, next - key, sums + d, stride,
                          key != tile.keys.begin, upcoming + d * kPageTokens},
                         tile.rows);
      }
    }
  }

 private:
  static constexpr Index kPanelSize = kPageTokens * kPanelWidth;

  PageLayout layout_;
  std::vector<float> queries_;
};

}  // namespace attention
