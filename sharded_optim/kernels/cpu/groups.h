// Codes and scales of a weight whose groups each have a scale: formats/weights.py.
#pragma once

#include "requantize.h"

// So many bytes fill the widest register.
constexpr int kCoded = 2 * kStrip;

// Codes one tile at a time. A group lies within a tile.
template <Isa kIsa>
class GroupCoder {
 public:
  INLINE explicit GroupCoder(const Chunk& chunk)
      : coded_(chunk.row.coded),
        kind_(chunk.variant.code),
        shift_(__builtin_ctz(chunk.variant.group_size)),
        unrotated_(1.0f / chunk.variant.rotation) {}

  // Finds and stores the scales of the tile at `at`, which has `length` elements.
  INLINE void scale(const float* x, int64_t at, int length) {
    alignas(64) uint32_t keys[kTile];
    // With the sign as the lowest bit, one maximum finds the largest magnitude and its sign.
    FOR_TILE(i) keys[i] = bits_of(x[i]) << 1 | bits_of(x[i]) >> 31;
    fold<kTile>(keys);
    const int count = length >> shift_;
    for (int i = 0; i < count; ++i) coded_.scales[(at >> shift_) + i] = scales_[i] * unrotated_;
  }

  // Of the `kCoded` elements from `first` in that tile, whose codes are `codes`.
  INLINE void code(const float* x, int first, uint8_t* codes) const {
    alignas(64) float levels[kCoded];
    for (int at = first; at < first + kCoded; at += kStrip) {
      float* out = levels + at - first;
      if (shift_ >= __builtin_ctz(kStrip)) {
        const float scale = scales_[at >> shift_], inverse = inverses_[at >> shift_];
        FOR_STRIP(i) out[i] = quotient(x[at + i], scale, inverse);
      } else {
        for (int i = 0; i < kStrip; ++i) out[i] = x[at + i] / scales_[(at + i) >> shift_];
      }
    }
    Requantize::encode<kCoded>(kind_, levels, codes + bytes_of(first));
  }

  INLINE int64_t bytes_of(int64_t elements) const { return elements >> (kind_ == Code::kInt4); }
  INLINE uint8_t* codes_at(int64_t at) const {
    return reinterpret_cast<uint8_t*>(coded_.codes) + bytes_of(at);
  }

 private:
  // Takes the larger of each pair, until a key stands for a group.
  template <int kCount>
  INLINE void fold(const uint32_t* keys) {
    if (kCount == kTile >> shift_) return set_scales<kCount>(keys);
    if constexpr (kCount > 1) {
      alignas(64) uint32_t half[kCount / 2];
#pragma omp simd
      for (int i = 0; i < kCount / 2; ++i) {
        const uint32_t even = keys[2 * i], odd = keys[2 * i + 1];
        half[i] = even > odd ? even : odd;
      }
      fold<kCount / 2>(half);
    }
  }

  template <int kCount>
  INLINE void set_scales(const uint32_t* keys) {
    const float divisor = kind_ == Code::kInt4 ? -8 : kind_ == Code::kInt8 ? 127 : 448;
    const uint32_t sign = kind_ == Code::kInt4;
#pragma omp simd
    for (int i = 0; i < kCount; ++i) {
      const float scale = float_of(keys[i] >> 1 | (keys[i] & sign) << 31) / divisor;
      scales_[i] = std::fabs(scale) < 0x1p-100f ? 0x1p-100f : scale;
      inverses_[i] = 1 / scales_[i];
    }
  }

  // One fused correction gives the bits of a division, in a fraction of its time.
  static INLINE float quotient(float x, float scale, float inverse) {
    if (kIsa == Isa::kBaseline) return x / scale;
    const float rough = x * inverse;
    return __builtin_fmaf(__builtin_fmaf(rough, scale, -x), -inverse, rough);
  }

  const Stored coded_;
  const Code kind_;
  const int shift_;
  const float unrotated_;
  alignas(64) float scales_[kTile], inverses_[kTile];
};

// From the masters as they were stored, beginning at `begin`.
template <Isa kIsa>
INLINE void code_groups(const Chunk& chunk, int64_t begin) {
  Row row = chunk.row;
  row.operands = {nullptr, row.operands.weight, row.operands.master};
  Tiles tiles(row, chunk.variant);
  GroupCoder<kIsa> coder(chunk);
  alignas(64) float buffer[kTile];
  alignas(64) uint8_t last[kTile];
  for (int64_t at = begin; at < chunk.end; at += kTile) {
    const float* x = decode_master<kIsa>(chunk.variant, tiles.open(at), buffer);
    if (chunk.variant.rotation > 1) {
      Rotation<kLanesOf<kIsa>>::apply(x, chunk.variant.rotation, buffer);
      x = buffer;
    }
    const int length = tiles.length(at);
    coder.scale(x, at, length);
    uint8_t* codes = length == kTile ? coder.codes_at(at) : last;
    prefetch_ahead(coder.codes_at(at), coder.bytes_of(kTile));
    for (int first = 0; first < kTile; first += kCoded) coder.code(x, first, codes);
    if (length < kTile) std::memcpy(coder.codes_at(at), last, coder.bytes_of(length));
  }
}
