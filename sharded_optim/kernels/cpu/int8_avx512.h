// The loop of int8.h, written out for AVX-512. Arithmetic bounds it, and a compiler spends a
// quarter of its instructions on moving values between lanes of 8, 16 and 32 bits.
#pragma once

#include "rules.h"
#include "strips_avx512.h"

#ifdef __x86_64__
namespace avx512 {

AVX512 INLINE Bits mix(Bits x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15)) * kMixSecond;
  return x ^ (x >> 16);
}

AVX512 INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7FFFFFFF); }

// With NaN, these instructions return their second operand.
AVX512 INLINE Floats saturated(Floats g) {
  const __m512 largest = _mm512_set1_ps(kLargestGradient);
  return _mm512_max_ps(-largest, _mm512_min_ps(largest, g));
}

AVX512 INLINE Floats scaled_within_one(Floats x, float inverse) {
  return Floats(_mm512_min_epu32(__m512i(x * inverse), _mm512_set1_epi32(bits_of(1.0f))));
}

// The largest magnitude in a block, compared as `block_maximum` does.
struct Maximum {
  __m512i bits;

  AVX512 INLINE void raise(Floats x) { bits = _mm512_max_epi32(bits, __m512i(magnitude(x))); }

  AVX512 INLINE float set_scale(float* stored) const {
    const float maximum = limited(_mm512_reduce_max_epi32(bits));
    return ::set_scale(maximum, maximum, stored);
  }
};

// A strip on its way through `PlainAdam`. Each stage holds one root or quotient, and runs over
// the whole tile before the next, so that few instructions wait for the divider at a time.
struct Stages {
  Strip<Floats> m, v, root;
  Strip<Bits> draws;

  AVX512 INLINE void update_moments(const Coefficients<float>& c, const Strip<Floats>& grads,
                                    Shorts m_codes, float m_unit, Shorts v_codes, float v_unit) {
    const Shorts squares = m_codes * Shorts(_mm512_abs_epi16(__m512i(m_codes)));
    const auto firsts = join<Ints>(squares >> 15, squares);
    const auto seconds = join<Floats>((v_codes + kInt8SecondBias) << 3, Shorts{});
    FOR_HALF(h) {
      const Floats g = saturated(grads.half[h] * c.grad_factor);
      m.half[h] = c.beta1 * (_mm512_cvtepi32_ps(__m512i(firsts.half[h])) * m_unit) + c.gain * g;
      v.half[h] = c.beta2 * (seconds.half[h] * v_unit) + c.one_minus_beta2 * g * g;
      root.half[h] = _mm512_sqrt_ps(v.half[h]);
    }
  }

  AVX512 INLINE Strip<Floats> descend(const Coefficients<float>& c, Strip<Floats> p) const {
    FOR_HALF(h) {
      p.half[h] = p.half[h] * c.shrink - c.step_size * m.half[h] / (root.half[h] + c.eps);
    }
    return p;
  }

  // This is `int8_first_code`.
  AVX512 INLINE Shorts first_codes(float inverse) const {
    Ints codes[2];
    FOR_HALF(h) {
      const Floats scaled = scaled_within_one(magnitude(m.half[h]), inverse);
      const Ints level = Ints(_mm512_cvttps_epi32(_mm512_sqrt_ps(scaled) * (127.0f * 65536.0f)));
      const Ints code = (level + Ints(draws.half[h] & 0xFFFF)) >> 16;
      codes[h] = m.half[h] < 0 ? -code : code;
    }
    return Shorts(_mm512_packs_epi32(__m512i(codes[0]), __m512i(codes[1])));
  }

  // This is `int8_second_code`. Packing raises a negative code to zero.
  AVX512 INLINE Shorts second_codes(float inverse) const {
    Ints codes[2];
    FOR_HALF(h) {
      const Bits bits = Bits(scaled_within_one(v.half[h], inverse)) + (draws.half[h] >> 16 << 3);
      codes[h] = (Ints(bits) + (4 - (kInt8SecondBias << 19))) >> 19;
    }
    return Shorts(_mm512_packus_epi32(__m512i(codes[0]), __m512i(codes[1])));
  }
};

#define FOR_STRIPS(s) _Pragma("GCC unroll 1") for (int s = 0; s < kTile / kStrip; ++s)

template <typename Streams>
AVX512 void stream_int8(const Chunk& chunk, const Streams streams, const Coefficients<float> c,
                        const Stretch noise, SquareSum<Isa::kAvx512>& squares, bool measures) {
  const Operands whole = chunk.row.operands;  // A copy, which no store of a byte can alias.
  auto* m_codes = reinterpret_cast<int8_t*>(whole.first.codes);
  auto* v_codes = reinterpret_cast<uint8_t*>(whole.second.codes);
  Strip<Bits> numbers{places(0) + noise.number, places(1) + noise.number};
  Stages tile[kTile / kStrip];
  for (int64_t at = chunk.begin, end = chunk.end_of_whole_tiles(); at < end; at += kTile) {
    float *m_scale = whole.first.scales + at / kTile, *v_scale = whole.second.scales + at / kTile;
    const float m_unit = int8_first_unit(*m_scale), v_unit = *v_scale;
    if (measures) squares.add_tile(streams.grads + at);
    Maximum m_maximum{}, v_maximum{};
    FOR_STRIPS(s) {
      const int64_t i = at + s * kStrip;
      Stages& x = tile[s];
      x.update_moments(c, load_floats(streams.grads + i), load(m_codes + i), m_unit,
                       load(v_codes + i), v_unit);
      FOR_HALF(h) m_maximum.raise(x.m.half[h]), v_maximum.raise(x.v.half[h]);
    }
    const float m_inverse = m_maximum.set_scale(m_scale), v_inverse = v_maximum.set_scale(v_scale);
    FOR_STRIPS(s) {
      const int64_t i = at + s * kStrip;
      Stages& x = tile[s];
      streams.prefetch(i, kStrip);
      FOR_HALF(h) x.draws.half[h] = mix(numbers.half[h] ^ noise.key), numbers.half[h] += kStrip;
      store_masters(streams, i, x.descend(c, load_masters(streams, i)), x.draws);
    }
    FOR_STRIPS(s) {
      const int64_t i = at + s * kStrip;
      Stages& x = tile[s];
      prefetch_ahead(m_codes + i, kStrip), prefetch_ahead(v_codes + i, kStrip);
      store(m_codes + i, x.first_codes(m_inverse));
      store(v_codes + i, x.second_codes(v_inverse));
    }
  }
}

}  // namespace avx512
#endif
