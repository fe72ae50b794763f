// Walks a fragment a tile at a time.
#pragma once

#include <algorithm>

#include "masters.h"
#include "prefetch.h"
#include "rules.h"

constexpr int kStrip = 32;
#define FOR_STRIP(i) _Pragma("omp simd") for (int i = 0; i < kStrip; ++i)

struct Half {
  uint16_t code;
};
INLINE double as_float(double x) { return x; }
INLINE float as_float(float x) { return x; }
INLINE float as_float(uint16_t bf16) { return widen_bf16(bf16); }
INLINE float as_float(Half half) { return widen_fp16(half.code); }

// A fixed number of partial sums, so that the total is the same on every instruction set.
template <Isa kIsa>
class SquareSum {
 public:
  template <typename T>
  INLINE void add_strip(const T* x) {
    FOR_STRIP(lane) add(lane, as_float(x[lane]));
  }

  // Indexing the lanes by a variable would keep them out of registers.
  template <typename T>
  INLINE void add_strip(const T* x, int count) {
    if (count == kStrip) return add_strip(x);
    T padded[kStrip] = {};
    std::copy_n(x, count, padded);
    add_strip(padded);
  }

  template <typename T>
  INLINE void add_tile(const T* x) {
    for (int i = 0; i < kTile; i += kStrip) add_strip(x + i);
  }

  INLINE double total() const {
    double sums[4];
    for (int i = 0; i < 4; ++i) sums[i] = lanes_[i];
    for (int at = 4; at < kStrip; at += 4) {
      for (int i = 0; i < 4; ++i) sums[i] += lanes_[at + i];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

 private:
  INLINE void add(int lane, double x) { lanes_[lane] += x * x; }

  // A float's square is exact in a double, so here fusing changes no bit.
  INLINE void add(int lane, float x) {
    if (kIsa == Isa::kBaseline) return add(lane, double(x));
    lanes_[lane] = __builtin_fma(x, x, lanes_[lane]);
  }

  alignas(64) double lanes_[kStrip] = {};
};

// Hands out the operands of whole tiles. A short last tile is copied into zeroed scratch and
// back, so that no codec needs a loop for tails.
class Tiles {
 public:
  INLINE Tiles(const Row& row, const Variant& variant)
      : row_(row),
        widths_{width_of(variant.grad),
                width_of(variant.weight),
                width_of(variant.master),
                width_of(variant.first, variant.weight),
                width_of(variant.second, variant.weight),
                width_of(variant.second, variant.weight)} {}

  INLINE int length(int64_t at) const { return int(std::min<int64_t>(kTile, row_.length - at)); }

  INLINE Operands open(int64_t at) {
    const Operands& whole = row_.operands;
    return {open(0, whole.grad, at),
            open(1, whole.weight, at),
            open(2, whole.master, at),
            open(3, whole.first, at),
            open(4, whole.second, at),
            open(5, whole.second_max, at)};
  }

  INLINE void close(int64_t at) {
    if (length(at) == kTile) return;
    const Operands& whole = row_.operands;
    char* const written[kStreams] = {nullptr,           whole.weight,       whole.master.codes,
                                     whole.first.codes, whole.second.codes, whole.second_max.codes};
    for (int stream = 0; stream < kStreams; ++stream) {
      if (!written[stream]) continue;
      const int width = widths_[stream];
      std::memcpy(written[stream] + at * width, scratch_[stream], length(at) * width);
    }
  }

 private:
  static constexpr int kStreams = 6;

  INLINE char* open(int stream, char* whole, int64_t at) {
    if (!whole) return nullptr;
    const int width = widths_[stream];
    if (length(at) == kTile) {
      prefetch_ahead(whole + at * width, kTile * width);
      return whole + at * width;
    }
    std::memset(scratch_[stream], 0, kTile * width);
    std::memcpy(scratch_[stream], whole + at * width, length(at) * width);
    return scratch_[stream];
  }

  INLINE Stored open(int stream, Stored whole, int64_t at) {
    return {open(stream, whole.codes, at), whole.scales ? whole.scales + at / kTile : nullptr};
  }

  const Row row_;
  const int widths_[kStreams];
  alignas(64) char scratch_[kStreams][kTile * sizeof(double)];
};

template <Isa kIsa, typename T>
INLINE T* open_moment(Moment kind, Stored stored, T* buffer) {
  if constexpr (sizeof(T) == sizeof(double)) {
    return reinterpret_cast<double*>(stored.codes);
  } else {
    return decode_moment<kIsa>(kind, stored, buffer);
  }
}

// Arrays of the moments that a rule keeps.
template <typename Rule, typename T>
struct Moments {
  T *m, *v, *v_max;

  INLINE Element<T> read(int64_t i, T g, T p) const {
    constexpr int kCount = Rule::kMoments;
    return {g, p, kCount > 0 ? m[i] : 0, kCount > 1 ? v[i] : 0, kCount > 2 ? v_max[i] : 0, 0};
  }

  INLINE void write(int64_t i, const Element<T>& x) const {
    if (Rule::kMoments > 0) m[i] = x.m;
    if (Rule::kMoments > 1) v[i] = x.v;
    if (Rule::kMoments > 2) v_max[i] = x.v_max;
  }

  INLINE void prefetch(int64_t at, int count) const {
    if (Rule::kMoments > 0) prefetch_ahead(m + at, count * sizeof(T));
    if (Rule::kMoments > 1) prefetch_ahead(v + at, count * sizeof(T));
    if (Rule::kMoments > 2) prefetch_ahead(v_max + at, count * sizeof(T));
  }
};

// A tile's values as T: in place where they are stored so, and otherwise in these buffers.
template <typename T>
struct Decoded {
  T *g, *p, *m = nullptr, *v = nullptr, *v_max = nullptr;
  alignas(64) T buffers[5][kTile];

  template <Isa kIsa>
  INLINE void read(const Variant& variant, const Operands& tile) {
    g = widen<kIsa>(variant.grad, tile.grad, buffers[0]);
    if constexpr (sizeof(T) == sizeof(double)) {
      p = reinterpret_cast<double*>(tile.weight);
    } else {
      p = decode_master<kIsa>(variant, tile, buffers[1]);
    }
    const int moments = moment_count(variant);
    if (moments > 0) m = open_moment<kIsa>(variant.first, tile.first, buffers[2]);
    if (moments > 1) v = open_moment<kIsa>(variant.second, tile.second, buffers[3]);
    if (moments > 2) v_max = open_moment<kIsa>(variant.second, tile.second_max, buffers[4]);
  }
};
