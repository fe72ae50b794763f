// Codes from fp32 masters: formats/weights.py. The table has the codes in the weight's column.
#pragma once

#include "tiles.h"

typedef float Eight __attribute__((vector_size(32), may_alias));

template <int kDistance>
INLINE void butterflies(float* x) {
  for (int at = 0; at < kTile; at += 2 * kDistance) {
#pragma omp simd
    for (int i = 0; i < kDistance; ++i) {
      const float low = x[at + i], high = x[at + i + kDistance];
      x[at + i] = low + high;
      x[at + i + kDistance] = low - high;
    }
  }
}

// A compiler would not find the shuffles of the first three stages.
INLINE void rotate(const float* x, int size, float* out) {
  for (int at = 0; at < kTile; at += 8) {
    Eight v;
    std::memcpy(&v, x + at, sizeof(v));
    v = Eight{v[1], v[0], v[3], v[2], v[5], v[4], v[7], v[6]} +
        v * Eight{1, -1, 1, -1, 1, -1, 1, -1};
    if (size > 2) {
      v = Eight{v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]} +
          v * Eight{1, 1, -1, -1, 1, 1, -1, -1};
    }
    if (size > 4) {
      v = Eight{v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]} +
          v * Eight{1, 1, 1, 1, -1, -1, -1, -1};
    }
    *reinterpret_cast<Eight*>(out + at) = v;
  }
  if (size > 8) butterflies<8>(out);
  if (size > 16) butterflies<16>(out);
  if (size > 32) butterflies<32>(out);
  if (size > 64) butterflies<64>(out);
  if (size > 128) butterflies<128>(out);
}

// Walks a chunk's rotated tiles, and the stretches of each that share a scale.
class Stretches {
 public:
  INLINE explicit Stretches(const Chunk& chunk)
      : chunk_(chunk),
        width_(chunk.variant.axis == Axis::kRows ? chunk.row.width : INT64_MAX),
        line_(chunk.row.lines_at + (chunk.row.start + chunk.begin) / width_),
        left_(width_ - (chunk.row.start + chunk.begin) % width_) {}

  INLINE int length(int64_t at) const { return int(std::min<int64_t>(kTile, chunk_.end - at)); }

  INLINE const float* open(int64_t at) {
    const float* x = reinterpret_cast<const float*>(chunk_.row.operands.master.codes) + at;
    prefetch_ahead(x, sizeof(buffer_));
    if (length(at) < kTile) {
      std::fill(std::copy_n(x, length(at), buffer_), buffer_ + kTile, 0.0f);
      x = buffer_;
    }
    if (chunk_.variant.rotation == 1) return x;
    rotate(x, chunk_.variant.rotation, buffer_);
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
  const int64_t width_;
  int64_t line_, left_;
  alignas(64) float buffer_[kTile];
};

// Magnitudes are compared as integers, so that NaN is the largest. No order changes a maximum.
struct WeightMaxima {
  static INLINE void raise(int32_t* maximum, int32_t bits) {
    int32_t known = __atomic_load_n(maximum, __ATOMIC_RELAXED);
    while (known < bits && !__atomic_compare_exchange_n(maximum, &known, bits, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs&, Sums sums) {
    auto* maxima = reinterpret_cast<int32_t*>(sums.first);
    Stretches stretches(chunk);
    int64_t line, open_line;
    stretches.take(0, open_line);
    int32_t bits = 0;
    for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
      const float* x = stretches.open(at);
      for (int done = 0, count; done < stretches.length(at); done += count) {
        count = stretches.take(stretches.length(at) - done, line);
        if (line != open_line) raise(maxima + open_line, bits), open_line = line, bits = 0;
        for (int i = 0; i < count; ++i) bits = larger(bits, bits_of(x[done + i]) & 0x7FFFFFFF);
      }
    }
    raise(maxima + open_line, bits);
  }
};

struct Requantize {
  static INLINE uint32_t integer_code(float level, float largest) {
    const float above = level > -largest - 1 ? level : -largest - 1;
    // Adding 1.5 * 2^23 leaves the nearest even integer in the low bits.
    return bits_of((above < largest ? above : largest) + 0x1.8p23f);
  }

  static INLINE void encode(Code kind, const float* levels, uint8_t* codes) {
    if (kind == Code::kInt8) {
      FOR_TILE(i) codes[i] = integer_code(levels[i], 127);
    } else if (kind == Code::kFp8) {
      FOR_TILE(i) {
        const int32_t code = Fp8::encode<false>(scaled_magnitude(levels[i], 1, 448), 0);
        codes[i] = code | ((bits_of(levels[i]) >> 24) & 0x80);
      }
    } else {
#pragma omp simd
      for (int i = 0; i < kTile / 2; ++i) {
        codes[i] = (integer_code(levels[2 * i], 7) & 15) | integer_code(levels[2 * i + 1], 7) << 4;
      }
    }
  }

  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs&, Sums sums) {
    const auto* scales = reinterpret_cast<const float*>(sums.first);
    const int packing = chunk.variant.code == Code::kInt4 ? 2 : 1;
    Stretches stretches(chunk);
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
      encode(chunk.variant.code, levels, length == kTile ? codes : last);
      if (length < kTile) std::memcpy(codes, last, length / packing);
    }
  }
};
