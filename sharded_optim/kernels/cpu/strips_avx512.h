// Loads and stores of a strip in AVX-512's registers.
#pragma once

#include <type_traits>

#include "noise.h"
#include "tiles.h"

#ifdef __x86_64__
namespace avx512 {

#define FOR_HALF(h) UNROLLED for (int h = 0; h < 2; ++h)

typedef float Floats __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint32_t Bits __attribute__((vector_size(64)));
typedef int16_t Shorts __attribute__((vector_size(64)));

// A strip's 32-bit values. Of every eight elements, the first half has four and the second the
// next four, because in this order one instruction widens or narrows 16-bit values.
template <typename Vector>
struct Strip {
  Vector half[2];
};
static_assert(sizeof(Strip<Floats>) == kStrip * sizeof(float));

// Where in the strip each lane of a half belongs.
AVX512 INLINE Bits places(int half) {
  return Bits{0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27} + 4 * half;
}

template <typename Vector>
AVX512 INLINE Strip<Vector> join(Shorts high, Shorts low) {
  return {Vector(_mm512_unpacklo_epi16(__m512i(low), __m512i(high))),
          Vector(_mm512_unpackhi_epi16(__m512i(low), __m512i(high)))};
}

AVX512 INLINE void split(const Strip<Bits>& x, Shorts& high, Shorts& low) {
  const __m512i lows_first = _mm512_set4_epi32(0x0F0E0B0A, 0x07060302, 0x0D0C0908, 0x05040100);
  const __m512i a = _mm512_shuffle_epi8(__m512i(x.half[0]), lows_first);
  const __m512i b = _mm512_shuffle_epi8(__m512i(x.half[1]), lows_first);
  low = Shorts(_mm512_unpacklo_epi64(a, b)), high = Shorts(_mm512_unpackhi_epi64(a, b));
}

template <typename Code>
AVX512 INLINE Shorts load(const Code* codes) {
  if (sizeof(Code) == 2) return Shorts(_mm512_loadu_si512(codes));
  const __m256i bytes = _mm256_loadu_epi8(codes);
  return Shorts(std::is_signed_v<Code> ? _mm512_cvtepi8_epi16(bytes) : _mm512_cvtepu8_epi16(bytes));
}

template <typename Code>
AVX512 INLINE void store(Code* codes, Shorts x) {
  if (sizeof(Code) == 2) return _mm512_storeu_si512(codes, __m512i(x));
  _mm256_storeu_epi8(codes, _mm512_cvtepi16_epi8(__m512i(x)));
}

AVX512 INLINE Strip<Floats> load_floats(const uint16_t* bf16) {
  return join<Floats>(load(bf16), Shorts{});
}

AVX512 INLINE Strip<Floats> load_floats(const float* x) {
  const __m512 a = _mm512_loadu_ps(x), b = _mm512_loadu_ps(x + 16);
  return {_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD)};
}

AVX512 INLINE void store_floats(float* out, const Strip<Floats>& x) {
  const Bits first{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
  FOR_HALF(h) {
    const __m512i order = __m512i(first + 8 * h);
    _mm512_storeu_ps(out + 16 * h, _mm512_permutex2var_ps(x.half[0], order, x.half[1]));
  }
}

// This is `join_remainder`, in which a negative remainder borrows from the weight.
template <typename Streams>
AVX512 INLINE Strip<Floats> load_masters(const Streams& streams, int64_t at) {
  if constexpr (sizeof(*streams.weights) == sizeof(float)) {
    return load_floats(streams.weights + at);
  } else {
    const Shorts weight = load(streams.weights + at);
    const __m512i stored = __m512i(load(streams.lows + at) << (Streams::kNeedsNoise ? 8 : 0));
    const __mmask32 is_zero = _mm512_testn_epi16_mask(__m512i(weight), _mm512_set1_epi16(0x7FFF));
    const Shorts low = Shorts(_mm512_mask_max_epi16(stored, is_zero, stored, __m512i{}));
    return join<Floats>(weight + (low >> 15), low);
  }
}

// This is `split_remainder` or `split_remainder8`.
template <typename Streams>
AVX512 INLINE void store_masters(const Streams& streams, int64_t at, const Strip<Floats>& p,
                                 const Strip<Bits>& draws) {
  if constexpr (sizeof(*streams.weights) == sizeof(float)) {
    store_floats(streams.weights + at, p);
  } else {
    Strip<Bits> bits;
    FOR_HALF(h) {
      // As `safe_bits` does, this takes the first operand where the second is NaN.
      const __m512i table = _mm512_set1_epi32(0x11111100);
      bits.half[h] = Bits(_mm512_fixupimm_ps(Floats(Bits{} + 0x7FC00000), p.half[h], table, 0));
      if (Streams::kNeedsNoise) bits.half[h] += draws.half[h] * kGolden >> 24;
    }
    Shorts high, low;
    split(bits, high, low);
    store(streams.weights + at, high - (low >> 15));
    store(streams.lows + at, Streams::kNeedsNoise ? low >> 8 : low);
  }
}

}  // namespace avx512
#endif
