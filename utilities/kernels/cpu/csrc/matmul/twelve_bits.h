// Holds bf16 weights in 12 bits each, without loss. One stream waits for memory, so fewer bytes make it faster.
//
// A weight's high byte is its sign and most of its exponent, and sixteen values of it cover nearly all of a panel. So a
// weight is its low byte and a 4-bit index into the panel's table of high bytes. The few that the table lacks are listed
// apart as exceptions, and are patched in as the panel is read.
#pragma once

#include <array>
#include <numeric>
#include <vector>

#include "../simd.h"

namespace twelve_bits {

constexpr Index kTableSize = 16;

// A panel is this, and then its blocks.
struct alignas(kCacheLine) Header {
  uint8_t high_bytes[kTableSize];
  Index first_exception, end_exception;  // in `Matrix::exceptions`, where they are in order of position
};

// As many weights as fill four vectors.
struct Block {
  ByteVec low_bytes[2];
  ByteVec indices;  // of the first vector of low bytes in each low nibble, and of the second in each high one
};
constexpr Index kVectorWeights = sizeof(ByteVec) / sizeof(Bf16), kBlockWeights = 4 * kVectorWeights;

// An exception is a weight's position in its panel, above its high byte. That leaves room for a depth of 2^19.
inline uint32_t exception(Index position, Bf16 weight) { return position << 8 | weight.bits >> 8; }

constexpr Index panel_bytes(Index weights) { return sizeof(Header) + weights / kBlockWeights * sizeof(Block); }

// Fills the table with the commonest high bytes. Any table is lossless, so a sample will do.
inline void choose_high_bytes(const Bf16* weights, Index count, uint8_t* table) {
  constexpr Index kSampleStride = 13;  // odd, so that it meets every column
  std::array<int32_t, 256> counts{};
  for (Index i = 0; i < count; i += kSampleStride) ++counts[weights[i].bits >> 8];
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::partial_sort_copy(bytes.begin(), bytes.end(), table, table + kTableSize, [&](int a, int b) { return counts[a] > counts[b]; });
}

// Writes one block, and returns whether the table had all of its high bytes.
inline bool encode_block(const Bf16* weights, const uint8_t* table, Block& block) {
  ByteVec indices[2] = {}, missing{};
  for (Index half = 0; half < 2; ++half) {
    ByteVec high_bytes;
    unzip(weights + 2 * half * kVectorWeights, block.low_bytes[half], high_bytes);
    for (uint8_t index = 1; index < kTableSize; ++index) indices[half] = high_bytes == table[index] ? ByteVec{} + index : indices[half];
    missing |= look_up(table, indices[half]) ^ high_bytes;
  }
  block.indices = indices[0] | indices[1] << 4;
  const ByteVec none{};
  return std::memcmp(&missing, &none, sizeof none) == 0;
}

// Writes a panel of whole blocks, and adds its exceptions to the matrix's if they have room. Threads may call it together.
inline void encode(const Bf16* weights, Index count, Exceptions& all, char* panel) {
  Header& header = *reinterpret_cast<Header*>(panel);
  Block* block = reinterpret_cast<Block*>(panel + sizeof(Header));
  uint8_t* table = header.high_bytes;
  choose_high_bytes(weights, count, table);
  std::array<bool, 256> is_in_table{};
  for (Index index = 0; index < kTableSize; ++index) is_in_table[table[index]] = true;

  std::vector<uint32_t> exceptions;
  for (Index first = 0; first < count; first += kBlockWeights) {
    if (encode_block(&weights[first], table, *block++)) continue;
    for (Index i = first; i < first + kBlockWeights; ++i) {
      if (!is_in_table[weights[i].bits >> 8]) exceptions.push_back(exception(i, weights[i]));
    }
  }
  header.end_exception = __atomic_add_fetch(&all.count, exceptions.size(), __ATOMIC_RELAXED);
  header.first_exception = header.end_exception - exceptions.size();
  if (header.end_exception <= all.room) std::copy(exceptions.begin(), exceptions.end(), all.data + header.first_exception);
}

// Gives back a panel's weights, from its start to its end.
class Reader {
 public:
  Reader() = default;
  Reader(const char* panel, const Exceptions& all) : header_(reinterpret_cast<const Header*>(panel)) {
    next_ = reinterpret_cast<const Block*>(header_ + 1);
    exception_ = all.data + header_->first_exception, end_ = all.data + header_->end_exception;
  }

  const char* next_byte() const { return reinterpret_cast<const char*>(next_); }

  // Reads the next `count` weights, which must be whole blocks, and prefetches as many bytes as they take.
  void read(Index count, Bf16* __restrict out, const char* prefetch) {
    const Block* block = next_;
    const uint8_t* table = header_->high_bytes;
    for (Index i = 0; i < count; i += kBlockWeights, ++block, prefetch += sizeof(Block)) {
      for (Index line = 0; line < Index(sizeof(Block)); line += kCacheLine) __builtin_prefetch(prefetch + line);
      zip(block->low_bytes[0], look_up(table, block->indices & 15), out + i);
      zip(block->low_bytes[1], look_up(table, block->indices >> 4), out + i + 2 * kVectorWeights);
    }
    for (; exception_ < end_ && *exception_ >> 8 < position_ + count; ++exception_) {
      Bf16& weight = out[(*exception_ >> 8) - position_];
      weight.bits = *exception_ << 8 | (weight.bits & 0xff);
    }
    next_ = block, position_ += count;
  }

 private:
  const Header* header_;
  const Block* next_;
  const uint32_t *exception_, *end_;
  Index position_ = 0;
};

}  // namespace twelve_bits
