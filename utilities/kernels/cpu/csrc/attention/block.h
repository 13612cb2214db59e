// What a codec is given to multiply: a tile of query rows, and a block of one KV head's keys and values.
//
// A codec decides how the cache holds keys and values, and computes both of attention's products. It has:
//   Stored            the type of the cache's elements
//   kExact            whether the softmax must be as exact as fp32
//   kMaxRows          how many rows it takes in one `QueryTile`
//   store             writes one token's key and value to a slot of a page
//   start, set_query  take the shape of a task, and then each of its rows' queries
//   open              is called once for each block, before its tiles
//   score             scores[row, key] = query[row] . key, for whole pages
//   weigh_values      sums[row] = weights[row] @ values. It may overwrite the weights
#pragma once

#include "../simd.h"

namespace attention {

constexpr Index kBlockPages = 8, kBlockKeys = kBlockPages * kPageTokens;
constexpr Index kScoreStride = kBlockKeys + 16;  // a power of two would map every row to the same cache sets
constexpr Index kRowsPerTile = kRegisters * 3 / 8;

// One KV head's share of a page holds keys, then values, then a scale for each key and each value. Both are padded as
// any codec needs. backend.py sizes the pages to match.
struct PageLayout {
  Index dim, padded_dim, values, scales, size;  // the last three count elements

  explicit PageLayout(Index head_dim = 0)
      : dim(head_dim), padded_dim(round_up(dim, kPanelWidth)), values(round_up(dim, 4) * kPageTokens),
        scales(values + padded_dim * kPageTokens), size(scales + 2 * kPageTokens) {}
};

// Asks for some memory to be brought to the L2 cache.
template <class Number>
void prefetch(const Number* first, Index count) {
  for (Index i = 0; i < count; i += kCacheLine / sizeof(Number)) __builtin_prefetch(first + i, 0, 2);
}

// Some consecutive keys, counted from the start of their block.
struct Keys {
  Index begin, end;

  bool empty() const { return begin >= end; }
  Index first_page() const { return begin / kPageTokens; }
  Index end_page() const { return ceil_div(end, kPageTokens); }
  Keys whole_pages() const { return {first_page() * kPageTokens, end_page() * kPageTokens}; }
};

template <class Stored>
struct Block {
  Keys keys;                         // those that the sequence wrote. The rest hold whatever a page's last owner left
  const Stored* upcoming;            // the page that is read after this block
  const Stored* pages[kBlockPages];  // only those of `keys` are set

  // A tile reads its pages' keys and then their values. These return what to prefetch during each.
  const Stored* after_keys(Index page, Keys read, const PageLayout& layout) const {
    return page + 1 < read.end_page() ? pages[page + 1] : pages[read.first_page()] + layout.values;
  }
  const Stored* after_values(Index page, Keys read, const PageLayout& layout) const {
    return page + 1 < read.end_page() ? pages[page + 1] + layout.values : upcoming;
  }
};

struct QueryTile {
  Index first_row, rows;  // of its task's rows
  Keys keys;              // those that any of its rows sees
  float* scores;          // [rows, kScoreStride]
};

}  // namespace attention
