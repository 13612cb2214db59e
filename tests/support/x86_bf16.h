// The instructions of AVX512-BF16 and AMX in software, as Intel's manual gives them, for processors that have only AVX-512.
// It is included before the kernels' source, and replaces those intrinsics. It traps where the processor would fault.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emulated {

inline __m512 first_of(__m512i pairs) { return __m512(_mm512_slli_epi32(pairs, 16)); }
inline __m512 second_of(__m512i pairs) { return __m512(pairs & _mm512_set1_epi32(0xffff0000)); }

inline __m512 dpbf16(__m512 sums, __m512i a, __m512i b) {
  return _mm512_fmadd_ps(first_of(a), first_of(b), _mm512_fmadd_ps(second_of(a), second_of(b), sums));
}

struct Tile {
  int rows;
  __m512i data[16];
};
inline thread_local Tile tiles[8];

inline void require(bool condition) {
  if (!condition) __builtin_trap();
}

inline Tile& configured(int number) {
  require(tiles[number].rows > 0);
  return tiles[number];
}

inline void configure(const void* configuration) {
  const auto* bytes = static_cast<const uint8_t*>(configuration);
  require(bytes[0] == 1);
  for (int tile = 0; tile < 8; ++tile) {
    tiles[tile] = {bytes[48 + tile], {}};
    require(tiles[tile].rows <= 16 && bytes[16 + 2 * tile] == (tiles[tile].rows ? 64 : 0));
  }
}

inline void release() {
  for (Tile& tile : tiles) tile.rows = 0;
}

inline void load(Tile& tile, const void* from, long stride) {
  for (int row = 0; row < tile.rows; ++row) std::memcpy(&tile.data[row], static_cast<const char*>(from) + row * stride, 64);
}

inline void store(const Tile& tile, void* to, long stride) {
  for (int row = 0; row < tile.rows; ++row) std::memcpy(static_cast<char*>(to) + row * stride, &tile.data[row], 64);
}

inline void multiply(Tile& sums, const Tile& left, const Tile& right) {
  require(sums.rows == left.rows && right.rows == 16);
  for (int row = 0; row < sums.rows; ++row) {
    __m512 firsts{}, seconds{};
    for (int k = 0; k < 16; ++k) {
      const __m512i inputs = _mm512_set1_epi32(__v16si(left.data[row])[k]);
      firsts = _mm512_fmadd_ps(first_of(inputs), first_of(right.data[k]), firsts);
      seconds = _mm512_fmadd_ps(second_of(inputs), second_of(right.data[k]), seconds);
    }
    sums.data[row] = __m512i(__m512(sums.data[row]) + (firsts + seconds));
  }
}

}  // namespace emulated

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _mm512_dpbf16_ps(sums, a, b) emulated::dpbf16(sums, __m512i(a), __m512i(b))
#define _tile_loadconfig emulated::configure
#define _tile_release emulated::release
#define _tile_loadd(tile, from, stride) emulated::load(emulated::configured(tile), from, stride)
#define _tile_stream_loadd _tile_loadd
#define _tile_stored(tile, to, stride) emulated::store(emulated::configured(tile), to, stride)
#define _tile_dpbf16ps(sums, left, right) emulated::multiply(emulated::configured(sums), emulated::configured(left), emulated::configured(right))
