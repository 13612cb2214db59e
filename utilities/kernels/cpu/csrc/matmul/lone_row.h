// One row times a few neighbouring panels at once.
//
// A lone row only waits for memory, and a core reads several runs of memory together faster than it reads one. Each
// sum is the same chain as in a tile, so it has the same bits.
#pragma once

#include "integer.h"

namespace lone_row {

constexpr Index kPanels = 3, kVecs = kPanels * kPanelVecs;
constexpr Index kBytesAhead = 768;

// Returns what to prefetch when reading `read`, which is in the first panel. Near its end, that is in the next kPanels.
inline const char* ahead_of(const void* read, const void* first_panel, Index panel_bytes) {
  const char* ahead = static_cast<const char*>(read) + kBytesAhead;
  return ahead < static_cast<const char*>(first_panel) + panel_bytes ? ahead : ahead + (kPanels - 1) * panel_bytes;
}

inline void prefetch(const void* read, const void* first_panel, Index panel_bytes) {
  const char* ahead = ahead_of(read, first_panel, panel_bytes);
#pragma GCC unroll 4
  for (Index panel = 0; panel < kPanels; ++panel) __builtin_prefetch(ahead + panel * panel_bytes);
}

// out[kPanels, kPanelWidth] = row[depth] @ panels[kPanels, depth, kPanelWidth]
template <class Weight>
void multiply(const float* row, const Weight* panels, Index depth, float* out) {
  const Index size = depth * kPanelWidth;
  Vec sums[kVecs] = {};
  for (Index k = 0; k < depth; ++k) {
    const Weight* step = panels + k * kPanelWidth;
    prefetch(step, panels, size * sizeof(Weight));
    const Vec value = splat(row[k]);
#pragma GCC unroll 24
    for (Index v = 0; v < kVecs; ++v) sums[v] = fma(value, load(step + v / kPanelVecs * size + v % kPanelVecs * kLanes), sums[v]);
  }
#pragma GCC unroll 24
  for (Index v = 0; v < kVecs; ++v) store(out + v * kLanes, sums[v]);
}

// As in integer.h, `row` holds two int16 in the place of each float, and `depth` counts groups.
inline void multiply(const float* row, const Int8Group* panels, Index depth, float* out) {
  std::fill_n(out, kPanels * kPanelWidth, 0.f);
  for (const Int8Group* group = panels; group < panels + depth; ++group) {
    IntVec dots[kVecs] = {};
#pragma GCC unroll 1
    for (Index pair = 0; pair < kGroupDepth / 2; ++pair) {
      prefetch(group->values[pair], panels, depth * sizeof(Int8Group));
      const IntVec values = IntVec{} + read_as<int32_t>(row++);
#pragma GCC unroll 24
      for (Index v = 0; v < kVecs; ++v) {
        add_pair_products(values, load_pairs(group[v / kPanelVecs * depth].values[pair][v % kPanelVecs * kLanes]), dots[v]);
      }
    }
    prefetch(group->scales, panels, depth * sizeof(Int8Group));
#pragma GCC unroll 24
    for (Index v = 0; v < kVecs; ++v) {
      const Vec scales = load(group[v / kPanelVecs * depth].scales + v % kPanelVecs * kLanes);
      store(out + v * kLanes, fma(__builtin_convertvector(dots[v], Vec), scales, load(out + v * kLanes)));
    }
  }
}

}  // namespace lone_row
