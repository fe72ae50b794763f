// Noise for stochastic rounding: formats/noise.py.
#pragma once

#include <algorithm>

#include "work.h"

INLINE uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

// A uniform 16-bit integer an element. Until it is drawn it is one half, which rounds to nearest.
class Noise {
 public:
  alignas(64) uint32_t first[kTile], second[kTile], master[kTile];

  INLINE Noise(const Row& row, const StepInputs& inputs)
      : row_(row),
        stream_(mix(uint32_t(inputs.steps[row.parameter]) +
                    mix(inputs.noise_key + mix(uint32_t(row.parameter))))) {
    FOR_TILE(i) first[i] = second[i] = master[i] = 0x8000;
  }

  // A stretch ends at a gap in the numbering, or where its upper half changes.
  INLINE void draw(int64_t at) {
    for (int done = 0; done < kTile;) {
      const int64_t local = row_.start + at + done;
      const int64_t element =
          row_.origin + (row_.run ? local / row_.run * row_.pitch + local % row_.run : local);
      const int64_t to_gap = row_.run ? row_.run - local % row_.run : kTile;
      const int64_t to_carry = (int64_t(1) << 32) - uint32_t(element);
      const int end = done + int(std::min({int64_t(kTile - done), to_gap, to_carry}));
      const uint32_t key = stream_ + uint32_t(element >> 32) * kGolden;
      const uint32_t base = uint32_t(element) - uint32_t(done);
#pragma omp simd
      for (int i = done; i < end; ++i) {
        const uint32_t bits = mix((base + uint32_t(i)) ^ key);
        first[i] = bits & 0xFFFF;
        second[i] = bits >> 16;
        master[i] = (bits * kGolden) >> 16;
      }
      done = end;
    }
  }

 private:
  static constexpr uint32_t kGolden = 0x9E3779B9u;
  const Row& row_;
  const uint32_t stream_;
};
