// AdamW's fused loop on int8 moments, in plain C++.
#pragma once

#include "noise.h"
#include "rules.h"
#include "tiles.h"

// A tile whose moments wait to be encoded, which needs their maxima.
struct Pending {
  alignas(64) float m[kTile], v[kTile];
  alignas(64) uint32_t draws[kTile];
  float m_inverse = 0, v_inverse = 0;
};

// Encodes the tile before `at` while it updates the one at `at`.
template <bool kEncodes, bool kUpdates, typename Streams>
INLINE void pass_int8(const Operands& whole, const Streams& streams, int64_t at,
                      const Coefficients<float>& c, Stretch& noise, Pending& pending) {
  auto* m_codes = reinterpret_cast<int8_t*>(whole.first.codes);
  auto* v_codes = reinterpret_cast<uint8_t*>(whole.second.codes);
  float *m_scale = whole.first.scales + at / kTile, *v_scale = whole.second.scales + at / kTile;
  const float m_unit = kUpdates ? int8_first_unit(*m_scale) : 0, v_unit = kUpdates ? *v_scale : 0;
  const float m_inverse = pending.m_inverse, v_inverse = pending.v_inverse;
  int32_t m_bits = 0, v_bits = 0;
  // OpenMP's own reductions halve the speed.
  INDEPENDENT
  for (int lane = 0; lane < kTile; ++lane) {
    const int64_t i = at + lane;
    if constexpr (kEncodes) {
      const Draw draw{pending.draws[lane]};
      m_codes[i - kTile] = int8_first_code(pending.m[lane], m_inverse, draw.first());
      v_codes[i - kTile] = int8_second_code(pending.v[lane], v_inverse, draw.second());
    }
    if constexpr (kUpdates) {
      Element<float> x{streams.grad(i), streams.master(i), int8_first_value(m_codes[i], m_unit),
                       int8_second_value(v_codes[i], v_unit)};
      x.largest_gradient = kLargestGradient;
      const Draw draw = noise[lane];
      streams.write(i, c.descend(x.p, PlainAdam::direction(c, x)), draw.master());
      pending.m[lane] = x.m, pending.v[lane] = x.v, pending.draws[lane] = draw.bits;
      m_bits = larger(m_bits, magnitude_bits(x.m));
      v_bits = larger(v_bits, magnitude_bits(x.v));
    }
  }
  if constexpr (kUpdates) {
    pending.m_inverse = set_scale(limited(m_bits), limited(m_bits), m_scale);
    pending.v_inverse = set_scale(limited(v_bits), limited(v_bits), v_scale);
    noise.number += kTile;
  }
}

template <typename Streams, Isa kIsa>
INLINE void stream_int8(const Chunk& chunk, const Streams streams, const Coefficients<float> c,
                        Stretch noise, SquareSum<kIsa>& squares, bool measures) {
  const Operands whole = chunk.row.operands;  // A copy, which no store of a byte can alias.
  const int64_t begin = chunk.begin, end = chunk.end_of_whole_tiles();
  Pending pending;
  pass_int8<false, true>(whole, streams, begin, c, noise, pending);
  for (int64_t at = begin + kTile; at < end; at += kTile) {
    streams.prefetch(at, kTile);
    prefetch_ahead(whole.first.codes + at, kTile);
    prefetch_ahead(whole.second.codes + at, kTile);
    if (measures) squares.add_tile(streams.grads + at - kTile);
    pass_int8<true, true>(whole, streams, at, c, noise, pending);
  }
  if (measures) squares.add_tile(streams.grads + end - kTile);
  pass_int8<true, false>(whole, streams, end, c, noise, pending);
}
