// Noise for stochastic rounding: formats/noise.py.
#pragma once

#include <algorithm>

#include "work.h"

constexpr uint32_t kMixFirst = 0x7FEB352Du, kMixSecond = 0x846CA68Bu, kGolden = 0x9E3779B9u;

INLINE uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15)) * kMixSecond;
  return x ^ (x >> 16);
}

// A uniform 16-bit integer for each value that an element stores.
struct Draw {
  uint32_t bits;

  INLINE uint32_t first() const { return bits & 0xFFFF; }
  INLINE uint32_t second() const { return bits >> 16; }
  INLINE uint32_t master() const { return (bits * kGolden) >> 16; }
};

// Consecutive elements, up to a gap in the numbering or a change in its upper half.
struct Stretch {
  uint32_t key, number;
  int64_t length;

  INLINE Draw operator[](int i) const { return {mix((number + uint32_t(i)) ^ key)}; }
};

// Whether the chunk rounds at random, with all of its noise in the stretch that it starts with.
INLINE bool covers(const Stretch& first, const Chunk& chunk) {
  return chunk.variant.stochastic && first.length >= chunk.end - chunk.begin;
}

// A tile's noise.
class Noise {
 public:
  alignas(64) uint32_t first[kTile], second[kTile], master[kTile];

  INLINE Noise(const Row& row, const StepInputs& inputs)
      : row_(row),
        stream_(mix(uint32_t(inputs.steps[row.parameter]) +
                    mix(inputs.noise_key + mix(uint32_t(row.parameter))))) {}

  INLINE void round_to_nearest() { FOR_TILE(i) first[i] = second[i] = master[i] = 0x8000; }

  INLINE Stretch stretch(int64_t at) const {
    const int64_t local = row_.start + at;
    const int64_t element =
        row_.origin + (row_.run ? local / row_.run * row_.pitch + local % row_.run : local);
    const int64_t to_carry = (int64_t(1) << 32) - uint32_t(element);
    return {stream_ + uint32_t(element >> 32) * kGolden, uint32_t(element),
            row_.run ? std::min(row_.run - local % row_.run, to_carry) : to_carry};
  }

  INLINE void draw(int64_t at) {
    for (int done = 0; done < kTile;) {
      const Stretch next = stretch(at + done);
      const int end = done + int(std::min<int64_t>(kTile - done, next.length));
#pragma omp simd
      for (int i = done; i < end; ++i) {
        const Draw own = next[i - done];
        first[i] = own.first();
        second[i] = own.second();
        master[i] = own.master();
      }
      done = end;
    }
  }

 private:
  const Row& row_;
  const uint32_t stream_;
};
