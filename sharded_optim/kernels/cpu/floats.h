// Conversions and block scales: formats/floats.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "work.h"

#ifdef __x86_64__
// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

constexpr float kSmallestScale = 0x1p-126f;
constexpr float kLargestScale = 0x1p126f;

INLINE uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
INLINE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }
// A rounding increment must not carry a NaN over into zero.
INLINE uint32_t safe_bits(float x) { return x != x ? 0x7FC00000u : bits_of(x); }

INLINE float widen_bf16(uint16_t code) { return float_of(uint32_t(code) << 16); }

INLINE uint16_t nearest_bf16(float x) {
  const uint32_t bits = safe_bits(x);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

INLINE void round_to_bf16(const float* x, bool stochastic, const uint32_t* noise, uint16_t* out) {
  if (stochastic) {
    FOR_TILE(i) out[i] = (safe_bits(x[i]) + noise[i]) >> 16;
  } else {
    FOR_TILE(i) out[i] = nearest_bf16(x[i]);
  }
}

INLINE int32_t round_to_integer(float magnitude, uint32_t noise) {
  return (int32_t(magnitude * 65536.0f) + int32_t(noise)) >> 16;
}

// A float with subnormals, without its sign.
template <int kMantissa, int kMinExponent>
struct Minifloat {
  static constexpr int32_t kLowest = kMinExponent + 127;

  template <bool kStochastic>
  static INLINE int32_t encode(float magnitude, uint32_t noise) {
    const int32_t exponent = larger(bits_of(magnitude) >> 23, kLowest);
    const float in_ulps = magnitude * float_of((254 + kMantissa - exponent) << 23);
    // Adding 2^23 leaves the nearest even integer in the mantissa.
    const int32_t rounded =
        kStochastic ? round_to_integer(in_ulps, noise) : bits_of(in_ulps + 0x1p23f) & 0x7FFFFF;
    return ((exponent - kLowest) << kMantissa) + rounded;
  }

  static INLINE float decode(int32_t code) {
    const float subnormal = float(code) * float_of((kLowest - kMantissa) << 23);
    const float normal = float_of((code << (23 - kMantissa)) + ((kLowest - 1) << 23));
    return code < (1 << kMantissa) ? subnormal : normal;
  }
};
using Fp16 = Minifloat<10, -14>;
using Fp8 = Minifloat<3, -6>;

#ifdef __x86_64__
__attribute__((target("avx,f16c"))) inline void widen_f16c(const uint16_t* codes, float* out) {
  for (int i = 0; i < kTile; i += 8) {
    const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + i));
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(packed));
  }
}

__attribute__((target("avx,f16c"))) inline void narrow_f16c(const float* x, uint16_t* out) {
  for (int i = 0; i < kTile; i += 8) {
    const __m128i packed = _mm256_cvtps_ph(_mm256_loadu_ps(x + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), packed);
  }
}
#endif

INLINE float widen_fp16(uint16_t half) {
  const int32_t code = half & 0x7FFF;
  const uint32_t bits = code < 0x7C00 ? bits_of(Fp16::decode(code)) : (code << 13) | 0x7F800000;
  return float_of(bits | (uint32_t(half & 0x8000) << 16));
}

template <Isa kIsa>
INLINE void widen_fp16(const uint16_t* codes, float* out) {
#ifdef __x86_64__
  if (kIsa != Isa::kBaseline) return widen_f16c(codes, out);
#endif
  FOR_TILE(i) out[i] = widen_fp16(codes[i]);
}

template <bool kStochastic>
INLINE uint16_t fp16_code(float x, uint32_t noise) {
  const float magnitude = std::fabs(x);
  const int32_t beyond = magnitude < 65520.0f ? 0x7BFF : x != x ? 0x7E00 : 0x7C00;
  const bool in_range = magnitude < 65504.0f;
  const int32_t code = Fp16::encode<kStochastic>(in_range ? magnitude : 0.0f, noise);
  return (in_range ? code : beyond) | ((bits_of(x) >> 16) & 0x8000);
}

template <Isa kIsa>
INLINE void nearest_fp16(const float* x, uint16_t* out) {
#ifdef __x86_64__
  if (kIsa != Isa::kBaseline) return narrow_f16c(x, out);
#endif
  FOR_TILE(i) out[i] = fp16_code<false>(x[i], 0);
}

// A tile of `dtype` as T: in place if it is one already, and otherwise in `buffer`.
template <Isa kIsa, typename T>
INLINE T* widen(Dtype dtype, char* data, T* buffer) {
  if (width_of(dtype) == sizeof(T)) return reinterpret_cast<T*>(data);
  const auto* codes = reinterpret_cast<const uint16_t*>(data);
  if (dtype == Dtype::kBf16) {
    FOR_TILE(i) buffer[i] = widen_bf16(codes[i]);
  } else if (dtype == Dtype::kFp32) {
    FOR_TILE(i) buffer[i] = reinterpret_cast<const float*>(data)[i];
  } else if (dtype == Dtype::kFp64) {
    FOR_TILE(i) buffer[i] = T(reinterpret_cast<const double*>(data)[i]);
  } else if constexpr (sizeof(T) == sizeof(float)) {
    widen_fp16<kIsa>(codes, buffer);
  } else {
    alignas(64) float narrow[kTile];
    widen_fp16<kIsa>(codes, narrow);
    FOR_TILE(i) buffer[i] = narrow[i];
  }
  return buffer;
}

// Magnitudes are compared as integers, so that NaN is the largest and reaches the scale.
INLINE int32_t magnitude_bits(float x) { return bits_of(x) & 0x7FFFFFFF; }

INLINE float limited(int32_t bits, float limit = kLargestScale) {
  return float_of(bits) > limit ? limit : float_of(bits);
}

INLINE float block_maximum(const float* x, float limit = kLargestScale) {
  int32_t bits = 0;
  for (int i = 0; i < kTile; ++i) bits = larger(bits, magnitude_bits(x[i]));
  return limited(bits, limit);
}

// Stores the block's scale and returns what to multiply by.
INLINE float set_scale(float scale, float maximum, float* stored) {
  const float usable = scale < kSmallestScale ? kSmallestScale : scale;
  *stored = maximum > 0 ? usable : maximum;
  return 1.0f / usable;
}

// NaN of either sign gives the limit.
INLINE float scaled_within(float magnitude, float inverse, float limit) {
  return float_of(std::min(bits_of(magnitude * inverse), bits_of(limit)));
}

INLINE float scaled_magnitude(float x, float inverse, float limit) {
  return scaled_within(std::fabs(x), inverse, limit);
}
