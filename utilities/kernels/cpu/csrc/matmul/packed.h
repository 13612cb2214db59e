// The matrix kernel for weights of 4, 5 or 6 bits: rows rounded to int8, group by group, times a panel of blocks. With
// a dot-product instruction it can take weights of 8 bits too, whose products would otherwise overflow.
//
// A weight is level * scale - offset. A group's products with the levels add up exactly, in integers, and the groups are
// then added in order of depth. Every path here does that in `add_group`, so a row's result does not depend on the rows
// beside it. With a dot-product instruction the products are so quick that scaling them matters, so the offset is taken
// off only once for each span of groups that share it.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "kernel.h"

namespace packed {

// One group of a panel's levels. `pack_levels`, in quantization/formats.py, describes the words.
template <Index kBits, Index kGroup>
struct Levels {
  using Level = ::Level;               // the type of `quad`'s bytes
  static constexpr int32_t kBias = 0;  // what `quad` adds to each level
  static constexpr Index kDepth = kGroup, kQuads = kDepth / 4, kHighBits = kBits - 4;
  // Without a dot-product instruction, products add up in 16 bits, which more quads than this could overflow.
  static constexpr Index kQuadsPerSum = kHasDotProduct ? kQuads : std::min<Index>(kQuads, 8 >> kHighBits);

  int32_t words[kBits * kDepth / 32][kPanelWidth];

  // Returns the levels of four neighbouring inputs in each lane, for the outputs from `column` on.
  IntVec quad(Index index, Index column) const {
    constexpr Index kNibbleWords = kQuads / 2;
    const IntVec low = (word(index % kNibbleWords, column) >> (index / kNibbleWords * 4)) & 0x0f0f0f0f;
    if constexpr (kHighBits == 0) return low;
    constexpr int32_t kMask = 0x10101010 * ((1 << kHighBits) - 1);
    const Index shift = index * kHighBits % 8;
    const IntVec high = word(kNibbleWords + index * kHighBits / 8, column);
    return low | ((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & kMask);
  }

  IntVec word(Index index, Index column) const { return read_as<IntVec>(&words[index][column]); }
};

// Levels of 8 bits are stored signed, and the processor's dot product may read them as unsigned.
template <>
struct Levels<8, 32> {
  using Level = ::Level;
  static constexpr int32_t kBias = std::is_signed_v<Level> ? 0 : 128;
  static constexpr Index kDepth = 32, kQuads = kDepth / 4, kQuadsPerSum = kQuads;

  int32_t words[kQuads][kPanelWidth];

  IntVec quad(Index index, Index column) const { return read_as<IntVec>(&words[index][column]) ^ int32_t(0x01010101u * kBias); }
};

// A panel is a run of blocks. A block starts with its Fp16 scales, and its other fields are at these offsets in bytes,
// or absent where that is 0. Each field's last dimension is kPanelWidth. quantization/formats.py has their meaning.
struct BlockLayout {
  Index groups, span;              // how many groups it has, and how many of them share an offset
  Index zeros, mins;               // int8 and Fp16
  Index group_scales, group_mins;  // int8, for each group
  Index levels;                    // for each group, its words
  Index bytes;
  float zero;  // where there are neither zeros nor mins

  bool ends_span(Index group) const { return ((group + 1) & (span - 1)) == 0; }  // a span is a power of two
};

template <class L>
BlockLayout layout_of(const Format& format) {
  BlockLayout layout;
  layout.groups = format.block_depth / L::kDepth;
  layout.span = format.has_group_scales ? 1 : layout.groups;
  layout.zero = format.zero + L::kBias;
  layout.bytes = kPanelWidth * sizeof(Fp16);
  const auto append = [&](bool is_present, Index bytes) { return is_present ? std::exchange(layout.bytes, layout.bytes + bytes) : 0; };
  layout.zeros = append(format.has_zeros, kPanelWidth);
  layout.mins = append(format.has_mins, kPanelWidth * sizeof(Fp16));
  layout.group_scales = append(format.has_group_scales, layout.groups * kPanelWidth);
  layout.group_mins = append(format.has_group_mins, layout.groups * kPanelWidth);
  layout.levels = append(true, layout.groups * sizeof(L));
  return layout;
}

// What turns one group's levels into weights.
struct Scales {
  Vec scale[kPanelVecs], offset[kPanelVecs];
  Vec origin[kPanelVecs];  // -kRounder * scale, which is exact
};

// With a dot-product instruction, a lane of integer sums starts as kRounder's bits. A sum is below 2^22, so the lane is
// then also the float kRounder + sum, and one multiply-add both converts and scales it.
constexpr int32_t kRounderBits = 0x4b400000;

template <class Field>
const Field* field_at(const char* block, Index offset) {
  return reinterpret_cast<const Field*>(block + offset);
}

[[gnu::always_inline]] inline Scales decode_scales(const BlockLayout& layout, const char* block, Index group) {
  Scales result;
#pragma GCC unroll 8
  for (Index v = 0; v < kPanelVecs; ++v) {
    const Index column = v * kLanes, in_group = group * kPanelWidth + column;
    Vec scale = load(field_at<Fp16>(block, 0) + column), offset;
    if (layout.group_scales) scale *= load(field_at<int8_t>(block, layout.group_scales) + in_group);
    if (layout.mins) {
      offset = load(field_at<Fp16>(block, layout.mins) + column);
      if (layout.group_mins) offset *= load(field_at<int8_t>(block, layout.group_mins) + in_group);
    } else {
      offset = scale * (layout.zeros ? load(field_at<int8_t>(block, layout.zeros) + column) : splat(layout.zero));
    }
    result.scale[v] = scale, result.offset[v] = offset;
    if constexpr (kHasDotProduct) result.origin[v] = scale * -kRounder;
  }
  return result;
}

// One group of a row's inputs. Each group has its own scale, so that an outlier coarsens only its neighbours.
template <Index kDepth>
struct __attribute__((may_alias)) Inputs {
  int8_t values[kDepth];
  float scale;
  // What the weights' offset multiplies. With a dot-product instruction it is of values * scale, from the span's start to
  // this group's end. Without one it is of these values alone.
  float negated_sum;
};

// Returns the largest magnitude, or a tiny number in place of zero.
[[gnu::always_inline]] inline float peak_of(const float* values, Index count) {
  // Magnitudes order as their bits do, and this way a NaN wins, so it reaches the output.
  const auto larger = [](Vec a, Vec b) { return Vec(IntVec(a) > IntVec(b) ? IntVec(a) : IntVec(b)); };
  Vec peaks = splat(1e-30f);
  for (Index k = 0; k < count; k += kLanes) peaks = larger(peaks, Vec(IntVec(load(values + k)) & INT32_MAX));
  return reduce(peaks, larger);
}

template <Index kDepth>
void round_group(const float* inputs, float negated_sum_before, Inputs<kDepth>& rounded) {
  const float peak = peak_of(inputs, kDepth), factor = INT8_MAX / peak;
  Vec sums{};
  for (Index k = 0; k < kDepth; k += kLanes) {
    const Vec shifted = load(inputs + k) * factor + kRounder;  // the low bits of which are the integer
    store_low_bytes(rounded.values + k, IntVec(shifted));
    sums += kRounder - shifted;
  }
  rounded.scale = peak * (1.f / INT8_MAX);
  rounded.negated_sum = kHasDotProduct ? negated_sum_before + sum_of(sums) * rounded.scale : sum_of(sums);
}

// Where the processor reads levels as unsigned and these are not, it moves their signs to the inputs.
template <class L>
[[gnu::always_inline]] inline void add_products(IntVec inputs, IntVec levels, IntVec& sums) {
  if constexpr (std::is_same_v<typename L::Level, Level>) add_quad_products(inputs, levels, sums);
  else add_quad_products(times_signs(inputs, levels), magnitudes(levels), sums);
}

constexpr Index kTileRows = 6;
constexpr Index kTileVecs = std::min(kPanelVecs, kRegisters / 8);

// sums[kRows, kPanelWidth] += one group of each row @ that group of a panel. `stride` is that of the rows, in floats.
template <class L, Index kRows, class Group>
[[gnu::always_inline]] inline void add_group(const float* rounded, Index stride, const Group& group, const Scales& scales,
                                             bool ends_span, float* sums) {
  const auto inputs = [&](Index row) { return reinterpret_cast<const Inputs<L::kDepth>*>(rounded + row * stride); };
#pragma GCC unroll 2
  for (Index first_vec = 0; first_vec < kPanelVecs; first_vec += kTileVecs) {
    IntVec dots[kRows * kTileVecs] = {};
#pragma GCC unroll 4
    for (Index first_quad = 0; first_quad < L::kQuads; first_quad += L::kQuadsPerSum) {
      IntVec partial[kRows * kTileVecs] = {};
#pragma GCC unroll 32
      for (Index i = 0; kHasDotProduct && i < kRows * kTileVecs; ++i) partial[i] += kRounderBits;
#pragma GCC unroll 8
      for (Index quad = first_quad; quad < first_quad + L::kQuadsPerSum; ++quad) {
        IntVec levels[kTileVecs];
#pragma GCC unroll 4
        for (Index v = 0; v < kTileVecs; ++v) levels[v] = group.quad(quad, (first_vec + v) * kLanes);
#pragma GCC unroll 8
        for (Index row = 0; row < kRows; ++row) {
          const IntVec values = IntVec{} + read_as<int32_t>(inputs(row)->values + 4 * quad);
#pragma GCC unroll 4
          for (Index v = 0; v < kTileVecs; ++v) add_products<L>(values, levels[v], partial[row * kTileVecs + v]);
        }
      }
#pragma GCC unroll 32
      for (Index i = 0; i < kRows * kTileVecs; ++i) dots[i] += finish_quad_sums(partial[i]);
    }
#pragma GCC unroll 8
    for (Index row = 0; row < kRows; ++row) {
      const Vec input_scale = splat(inputs(row)->scale), negated_sum = splat(inputs(row)->negated_sum);
#pragma GCC unroll 4
      for (Index v = first_vec; v < first_vec + kTileVecs; ++v) {
        const IntVec dot = dots[row * kTileVecs + v - first_vec];
        const Vec scaled = kHasDotProduct ? fma(Vec(dot), scales.scale[v], scales.origin[v])
                                          : fma(__builtin_convertvector(dot, Vec), scales.scale[v], scales.offset[v] * negated_sum);
        float* sum = sums + row * kPanelWidth + v * kLanes;
        store(sum, fma(scaled, input_scale, load(sum)));
      }
    }
  }
  if (!kHasDotProduct || !ends_span) return;
  asm volatile("" ::: "memory");  // or, where the sums do not fit the registers, the compiler would keep copies on the stack
#pragma GCC unroll 8
  for (Index row = 0; row < kRows; ++row) {
    const Vec negated_sum = splat(inputs(row)->negated_sum);
#pragma GCC unroll 8
    for (Index v = 0; v < kPanelVecs; ++v) {
      float* sum = sums + row * kPanelWidth + v * kLanes;
      store(sum, fma(scales.offset[v], negated_sum, load(sum)));
    }
  }
}

template <class L>
constexpr Index kInputFloats = sizeof(Inputs<L::kDepth>) / sizeof(float);

// A group with a byte for each level. Several rows share the cost of unpacking it.
template <class L>
struct Unpacked {
  IntVec quads[L::kQuads][kPanelVecs];
  Scales scales;

  IntVec quad(Index index, Index column) const { return quads[index][column / kLanes]; }
};

template <class L>
void unpack_block(const BlockLayout& layout, const char* block, Unpacked<L>* __restrict out) {
  for (Index group = 0; group < layout.groups; ++group) {
    const L& levels = field_at<L>(block, layout.levels)[group];
    out[group].scales = decode_scales(layout, block, group);
#pragma GCC unroll 8
    for (Index v = 0; v < kPanelVecs; ++v) {
#pragma GCC unroll 8
      for (Index quad = 0; quad < L::kQuads; ++quad) out[group].quads[quad][v] = levels.quad(quad, v * kLanes);
    }
  }
}

// Adds `count` groups to a tile's sums, and meanwhile prefetches `prefetch_step` bytes for each.
template <class L, Index kRows>
void multiply_tile(const BlockLayout& layout, const float* rounded, Index stride, const Unpacked<L>* groups, Index count,
                   float* stored_sums, const char* prefetch, Index prefetch_step) {
  constexpr Index kSums = kRows * kPanelVecs;
  constexpr bool kFitsRegisters = kHasDotProduct && kTileVecs == kPanelVecs;
  Vec held_sums[kSums];
  float* const sums = kFitsRegisters ? reinterpret_cast<float*>(held_sums) : stored_sums;
#pragma GCC unroll 32
  for (Index i = 0; kFitsRegisters && i < kSums; ++i) held_sums[i] = load(stored_sums + i * kLanes);
  for (Index i = 0; i < count; ++i, rounded += kInputFloats<L>, prefetch += prefetch_step) {
    for (Index line = 0; line < prefetch_step; line += kCacheLine) __builtin_prefetch(prefetch + line);
    add_group<L, kRows>(rounded, stride, groups[i], groups[i].scales, layout.ends_span(i), sums);
  }
#pragma GCC unroll 32
  for (Index i = 0; kFitsRegisters && i < kSums; ++i) store(stored_sums + i * kLanes, held_sums[i]);
}

template <class L, Index... kRowsLessOne>
constexpr auto tiles_by_height(std::integer_sequence<Index, kRowsLessOne...>) {
  return std::array{multiply_tile<L, kRowsLessOne + 1>...};
}

// A few rows, such as a token and its draft tokens, still wait for memory. So they read a task's panels together, and
// unpack them in registers.
#ifdef __x86_64__
constexpr Index kFewRows = kHasDotProduct ? kTileRows : 3;
#else
constexpr Index kFewRows = 1;
#endif

// sums[kTaskPanels, kRows, kPanelWidth] = kRows rows @ that many neighbouring panels
template <class L, Index kRows>
void multiply_few_rows(const Matrix& matrix, Index first_panel, const float* rounded, Index stride, float* __restrict sums) {
  const BlockLayout layout = layout_of<L>(matrix.format);
  const Index size = matrix.panel_bytes, prefetch_step = ceil_div(layout.bytes, layout.groups);
  const char* const start = panel_of(matrix, first_panel);
  std::fill_n(sums, kTaskPanels * kRows * kPanelWidth, 0.f);
  for (const char* first_block = start; first_block < start + size; first_block += layout.bytes) {
    for (Index group = 0; group < layout.groups; ++group, rounded += kInputFloats<L>) {
      const char* ahead = ahead_of(first_block + group * prefetch_step + layout.levels, start, size);
#pragma GCC unroll 1
      for (Index panel = 0; panel < kTaskPanels; ++panel) {
        for (Index line = 0; line < prefetch_step; line += kCacheLine) __builtin_prefetch(ahead + panel * size + line);
        const char* block = first_block + panel * size;
        add_group<L, kRows>(rounded, stride, field_at<L>(block, layout.levels)[group], decode_scales(layout, block, group),
                            layout.ends_span(group), sums + panel * kRows * kPanelWidth);
      }
    }
  }
}

template <class L, Index... kRowsLessOne>
constexpr auto few_rows_by_count(std::integer_sequence<Index, kRowsLessOne...>) {
  return std::array{multiply_few_rows<L, kRowsLessOne + 1>...};
}

template <Index kBits, Index kGroup, class L = Levels<kBits, kGroup>>
struct PackedKernel : PanelKernel {
  Index panel_bytes(const Matrix& matrix) const override {
    return matrix.depth / matrix.format.block_depth * layout_of<L>(matrix.format).bytes;
  }

  void pack(const Matrix& matrix, const Weights& weights, Index panel, char* out) const override {
    const BlockLayout layout = layout_of<L>(matrix.format);
    const Index groups = layout.groups, words = groups * std::extent_v<decltype(L::words)>;
    for (Index block = 0; block < matrix.depth / matrix.format.block_depth; ++block, out += layout.bytes) {
      transpose<Fp16>(weights.scales, panel, block, 1, out);
      transpose<int8_t>(weights.zeros, panel, block, 1, out + layout.zeros);
      transpose<Fp16>(weights.mins, panel, block, 1, out + layout.mins);
      transpose<int8_t>(weights.group_scales, panel, block * groups, groups, out + layout.group_scales);
      transpose<int8_t>(weights.group_mins, panel, block * groups, groups, out + layout.group_mins);
      transpose<int32_t>(weights.values, panel, block * words, words, out + layout.levels);
    }
  }

  Index rounded_width(const Matrix& matrix) const override { return matrix.depth / kGroup * kInputFloats<L>; }

  void round_row(const Matrix& matrix, const float* row, float* rounded) const override {
    auto* groups = reinterpret_cast<Inputs<kGroup>*>(rounded);
    const BlockLayout layout = layout_of<L>(matrix.format);
    float negated_sum = 0;
    for (Index i = 0, count = matrix.depth / kGroup; i < count; ++i) {
      round_group(row + i * kGroup, negated_sum, groups[i]);
      negated_sum = layout.ends_span(i) ? 0 : groups[i].negated_sum;
    }
  }

  // It unpacks a few blocks into the L1 cache, and runs every tile on them.
  void multiply(const Matrix& matrix, Index panel, const float* rounded, Index stride, Index rows, float* sums) const override {
    static constexpr auto kTiles = tiles_by_height<L>(std::make_integer_sequence<Index, kTileRows>{});
    const BlockLayout layout = layout_of<L>(matrix.format);
    const Index tiles = ceil_div(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
    const Index prefetch_step = ceil_div(layout.bytes, layout.groups * tiles);
    const char* block = panel_of(matrix, panel);
    Unpacked<L> groups[kMaxBlockDepth / kGroup];
    std::fill_n(sums, rows * kPanelWidth, 0.f);
    for (Index k = 0; k < matrix.depth; k += kMaxBlockDepth) {
      const Index count = std::min(kMaxBlockDepth, matrix.depth - k) / kGroup;
      for (Index i = 0; i < count; i += layout.groups, block += layout.bytes) unpack_block(layout, block, groups + i);
      for (Index tile = 0, row = 0; tile < tiles; ++tile) {
        const Index tile_rows = height + (tile < taller);
        kTiles[tile_rows - 1](layout, rounded + row * stride + k / kGroup * kInputFloats<L>, stride, groups, count,
                              sums + row * kPanelWidth, block + tile * count * prefetch_step, prefetch_step);
        row += tile_rows;
      }
    }
  }

  void multiply_lone_row(const Matrix& matrix, Index first_panel, const float* rounded, float* sums) const override {
    multiply_few_rows<L, 1>(matrix, first_panel, rounded, 0, sums);
  }

  Index few_rows() const override { return kFewRows; }

  void run(const Matrix& matrix, const Task& task) const override {
    static constexpr auto kByRows = few_rows_by_count<L>(std::make_integer_sequence<Index, kFewRows>{});
    if (task.rows > kFewRows || task.panels < kTaskPanels) return PanelKernel::run(matrix, task);
    kByRows[task.rows - 1](matrix, task.first_panel, task.left, task.stride, task.sums);
  }

  void add_weights(const Matrix& matrix, Index output, Index width, float* out) const override {
    const BlockLayout layout = layout_of<L>(matrix.format);
    const Index v = output % kPanelWidth / kLanes, lane = output % kLanes;
    for (Index first = 0; first < width; first += kGroup) {
      const char* block = panel_of(matrix, output / kPanelWidth) + first / kGroup / layout.groups * layout.bytes;
      const Index group = first / kGroup % layout.groups;
      const Scales scales = decode_scales(layout, block, group);
      for (Index k = 0; k < std::min(kGroup, width - first); ++k) {
        const int32_t quad = field_at<L>(block, layout.levels)[group].quad(k / 4, v * kLanes)[lane];
        out[first + k] += typename L::Level(quad >> k % 4 * 8) * scales.scale[v][lane] - scales.offset[v][lane];
      }
    }
  }
};

}  // namespace packed
