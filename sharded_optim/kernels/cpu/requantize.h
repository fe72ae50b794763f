// Maxima and codes of quantized weights' fp32 masters: formats/weights.py.
#pragma once

#include <utility>

#include "tiles.h"

// Hadamard's butterflies on whole registers. A compiler would not find the shuffles by itself.
template <int kLanes>
struct Rotation {
  typedef float Vector __attribute__((vector_size(4 * kLanes)));
  static constexpr int kHeld = 64 / kLanes;

  template <int kDistance, typename V, int... kLane>
  static INLINE void within(V (&held)[kHeld], std::integer_sequence<int, kLane...>) {
#pragma GCC unroll 16
    for (V& v : held) {
      v = V{v[kLane ^ kDistance]...} + v * V{(kLane & kDistance ? -1.0f : 1.0f)...};
    }
  }

  template <int kDistance>
  static INLINE void stages(Vector (&held)[kHeld], int size) {
    if (size <= kDistance) return;
    if constexpr (kDistance < kLanes) {
      within<kDistance>(held, std::make_integer_sequence<int, kLanes>());
    } else {
      constexpr int kApart = kDistance / kLanes;
#pragma GCC unroll 16
      for (int i = 0; i < kHeld; ++i) {
        if (i & kApart) continue;
        const Vector low = held[i], high = held[i + kApart];
        held[i] = low + high, held[i + kApart] = low - high;
      }
    }
    if constexpr (kDistance < 32) stages<2 * kDistance>(held, size);
  }

  static INLINE void apply(const float* x, int size, float* out) {
    for (int at = 0; at < kTile; at += 64) {
      Vector held[kHeld];
#pragma GCC unroll 16
      for (int i = 0; i < kHeld; ++i) std::memcpy(held + i, x + at + i * kLanes, sizeof(Vector));
      stages<1>(held, size);
#pragma GCC unroll 16
      for (int i = 0; i < kHeld; ++i) std::memcpy(out + at + i * kLanes, held + i, sizeof(Vector));
    }
    for (int distance = 64; distance < size; distance *= 2) {
      for (float* low = out; low < out + kTile; low += 2 * distance) {
#pragma omp simd
        for (int i = 0; i < distance; ++i) {
          const float sum = low[i] + low[i + distance];
          low[i + distance] = low[i] - low[i + distance], low[i] = sum;
        }
      }
    }
  }
};

// Walks a chunk's rotated tiles, and the stretches of each that share a scale.
template <Isa kIsa>
class Stretches {
 public:
  INLINE Stretches(const Chunk& chunk, const char* masters)
      : chunk_(chunk),
        masters_(reinterpret_cast<const float*>(masters)),
        width_(chunk.variant.scales_rows ? chunk.row.scales_width : INT64_MAX),
        line_(chunk.row.scales_at + (chunk.row.start + chunk.begin) / width_),
        left_(width_ - (chunk.row.start + chunk.begin) % width_) {}

  INLINE int length(int64_t at) const { return int(std::min<int64_t>(kTile, chunk_.end - at)); }

  INLINE const float* open(int64_t at) {
    const float* x = masters_ + at;
    prefetch_ahead(x, sizeof(buffer_));
    if (length(at) < kTile) {
      std::fill(std::copy_n(x, length(at), buffer_), buffer_ + kTile, 0.0f);
      x = buffer_;
    }
    if (chunk_.variant.rotation == 1) return x;
    Rotation<kLanesOf<kIsa>>::apply(x, chunk_.variant.rotation, buffer_);
    return buffer_;
  }

  // Takes at most so many elements. Returns how many, and sets the place of their scale.
  INLINE int take(int most, int64_t& line) {
    if (left_ == 0) ++line_, left_ = width_;
    const int count = int(std::min<int64_t>(most, left_));
    left_ -= count;
    line = line_;
    return count;
  }

 private:
  const Chunk& chunk_;
  const float* masters_;
  const int64_t width_;
  int64_t line_, left_;
  alignas(64) float buffer_[kTile];
};

INLINE void raise_to(int32_t* maximum, int32_t bits) {
  int32_t known = __atomic_load_n(maximum, __ATOMIC_RELAXED);
  while (known < bits && !__atomic_compare_exchange_n(maximum, &known, bits, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

// Magnitudes are compared as integers, so that NaN is the largest. No order changes a maximum.
template <Isa kIsa>
INLINE void raise_maxima(const Chunk& chunk, int32_t* maxima) {
  Stretches<kIsa> stretches(chunk, chunk.row.operands.weight);
  int64_t line, open_line;
  stretches.take(0, open_line);
  const int64_t first_line = open_line;
  int32_t bits = 0;
  for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
    const float* x = stretches.open(at);
    for (int done = 0, count; done < stretches.length(at); done += count) {
      count = stretches.take(stretches.length(at) - done, line);
      if (line != open_line) {
        // Only the first and the last line can be shared with another thread.
        if (open_line == first_line) raise_to(maxima + open_line, bits);
        if (open_line != first_line) maxima[open_line] = bits;
        open_line = line, bits = 0;
      }
      for (int i = 0; i < count; ++i) bits = larger(bits, magnitude_bits(x[done + i]));
    }
  }
  raise_to(maxima + open_line, bits);
}

// The table has the codes in the weight's column.
struct Requantize {
  static INLINE uint32_t integer_code(float level, float largest) {
    const float above = level > -largest - 1 ? level : -largest - 1;
    // Adding 1.5 * 2^23 leaves the nearest even integer in the low bits.
    return bits_of((above < largest ? above : largest) + 0x1.8p23f);
  }

  template <int kCount>
  static INLINE void encode(Code kind, const float* levels, uint8_t* codes) {
    if (kind == Code::kInt8) {
#pragma omp simd
      for (int i = 0; i < kCount; ++i) codes[i] = integer_code(levels[i], 127);
    } else if (kind == Code::kFp8) {
#pragma omp simd
      for (int i = 0; i < kCount; ++i) {
        const int32_t code = Fp8::encode<false>(scaled_magnitude(levels[i], 1, 448), 0);
        codes[i] = code | ((bits_of(levels[i]) >> 24) & 0x80);
      }
    } else {
      alignas(64) uint32_t halves[kCount];  // In one loop, the floats would get narrow registers.
#pragma omp simd
      for (int i = 0; i < kCount; ++i) halves[i] = integer_code(levels[i], 7) & 15;
#pragma omp simd
      for (int i = 0; i < kCount / 2; ++i) codes[i] = halves[2 * i] | halves[2 * i + 1] << 4;
    }
  }

  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs&, Sums sums) {
    const auto* scales = reinterpret_cast<const float*>(sums.first);
    const int packing = chunk.variant.code == Code::kInt4 ? 2 : 1;
    Stretches<kIsa> stretches(chunk, chunk.row.operands.master.codes);
    alignas(64) float levels[kTile] = {};
    alignas(64) uint8_t last[kTile];
    for (int64_t at = chunk.begin, line; at < chunk.end; at += kTile) {
      const float* x = stretches.open(at);
      const int length = stretches.length(at);
      for (int done = 0, count; done < length; done += count) {
        count = stretches.take(length - done, line);
        const float scale = scales[line] * chunk.variant.rotation;
#pragma omp simd
        for (int i = 0; i < count; ++i) levels[done + i] = x[done + i] / scale;
      }
      auto* codes = reinterpret_cast<uint8_t*>(chunk.row.operands.weight) + at / packing;
      encode<kTile>(chunk.variant.code, levels, length == kTile ? codes : last);
      if (length < kTile) std::memcpy(codes, last, length / packing);
    }
  }
};
