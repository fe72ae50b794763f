// The most used formats, in loops that decode, update and encode at once. Reading all streams
// evenly keeps the memory busy while the roots and quotients are computed.
#pragma once

#include <type_traits>

#include "noise.h"
#include "rules.h"
#include "tiles.h"

// The weights with their masters, as floats.
template <Master kMaster>
class Masters {
 public:
  INLINE explicit Masters(const Operands& whole)
      : weight_(reinterpret_cast<Weight*>(whole.weight)),
        low_(reinterpret_cast<Low*>(whole.master.codes)) {}

  INLINE float read(int64_t i) const {
    if (kMaster == Master::kNone) return weight_[i];
    return join_remainder(weight_[i], kMaster == Master::kRemainder8 ? low_[i] * 256 : low_[i]);
  }

  INLINE void write(int64_t i, float p, uint32_t noise) const {
    if constexpr (kMaster == Master::kNone) weight_[i] = p;
    if constexpr (kMaster == Master::kRemainder) split_remainder(p, weight_[i], low_[i]);
    if constexpr (kMaster == Master::kRemainder8) split_remainder8(p, noise, weight_[i], low_[i]);
  }

  INLINE void prefetch(int64_t at, int count) const {
    prefetch_ahead(weight_ + at, count * sizeof(Weight));
    if (kMaster != Master::kNone) prefetch_ahead(low_ + at, count * sizeof(Low));
  }

 private:
  using Weight = std::conditional_t<kMaster == Master::kNone, float, uint16_t>;
  using Low = std::conditional_t<kMaster == Master::kRemainder8, int8_t, int16_t>;
  Weight* const weight_;
  Low* const low_;
};

template <typename Grad, Master kMaster, Terms kTerms, bool kMeasure, Isa kIsa>
INLINE void stream_wide(const Chunk& chunk, const Rule<float> rule, SquareSum<kIsa>& squares) {
  const Operands& whole = chunk.row.operands;
  const Masters<kMaster> masters(whole);
  const auto* g = reinterpret_cast<const Grad*>(whole.grad);
  auto* m = reinterpret_cast<float*>(whole.first.codes);
  auto* v = reinterpret_cast<float*>(whole.second.codes);
  const int64_t end = chunk.end_of_whole_tiles();
  const bool prefetches = kPrefetches;
  for (int64_t at = chunk.begin; at < end; at += kStrip) {
    if (prefetches) {
      prefetch_ahead(g + at, kStrip * sizeof(Grad));
      masters.prefetch(at, kStrip);
      prefetch_ahead(m + at, kStrip * sizeof(float));
      prefetch_ahead(v + at, kStrip * sizeof(float));
    }
    FOR_STRIP(lane) {
      const int64_t i = at + lane;
      const float grad = as_float(g[i]), p = masters.read(i);
      if (kMeasure) squares.add(lane, grad);
      masters.write(i, rule.descend(p, rule.adam<kTerms>(grad, p, m[i], v[i])), 0);
    }
  }
}

// For blocks that are rows, or groups of them.
template <typename Grad, Master kMaster>
INLINE void stream_mini(const Chunk& chunk, const Rule<float> rule, const double* inverses) {
  const Row& row = chunk.row;
  const Masters<kMaster> masters(row.operands);
  const auto* g = reinterpret_cast<const Grad*>(row.operands.grad);
  auto* m = reinterpret_cast<float*>(row.operands.first.codes);
  const int64_t end = chunk.end_of_whole_tiles();
  int64_t line = (row.start + chunk.begin) / row.width;
  for (int64_t at = chunk.begin; at < end; ++line) {
    const int64_t stop = std::min(end, (line + 1) * row.width - row.start);
    const float inverse = inverses[row.lines_at + line - row.first_line];
#pragma omp simd
    for (int64_t i = at; i < stop; ++i) {
      const float u = rule.adam_mini(as_float(g[i]), m[i], inverse);
      masters.write(i, rule.descend(masters.read(i), u), 0);
    }
    at = stop;
  }
}

// A tile whose moments wait to be encoded, which needs their maxima.
struct Pending {
  alignas(64) float m[kTile], v[kTile];
  alignas(64) uint32_t draws[kTile];
  float m_inverse = 0, v_inverse = 0;
};

// Encodes the tile before `at` while it updates the one at `at`.
template <bool kEncodes, bool kUpdates, typename Grad, Master kMaster>
INLINE void pass_int8(const Operands& whole, int64_t at, const Rule<float>& rule, Stretch& noise,
                      Pending& pending) {
  const Masters<kMaster> masters(whole);
  const auto* g = reinterpret_cast<const Grad*>(whole.grad);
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
      float m = int8_first_value(m_codes[i], m_unit), v = int8_second_value(v_codes[i], v_unit);
      const float p = masters.read(i), u = rule.adam<Terms::kNone>(as_float(g[i]), p, m, v);
      const Draw draw = noise[lane];
      masters.write(i, rule.descend(p, u), draw.master());
      pending.m[lane] = m, pending.v[lane] = v, pending.draws[lane] = draw.bits;
      m_bits = larger(m_bits, magnitude_bits(m));
      v_bits = larger(v_bits, magnitude_bits(v));
    }
  }
  if constexpr (kUpdates) {
    pending.m_inverse = set_scale(limited(m_bits), limited(m_bits), m_scale);
    pending.v_inverse = set_scale(limited(v_bits), limited(v_bits), v_scale);
    noise.number += kTile;
  }
}

template <typename Grad, Master kMaster, Isa kIsa>
INLINE void stream_int8(const Chunk& chunk, const Rule<float> rule, Stretch noise,
                        SquareSum<kIsa>* squares) {
  const Operands whole = chunk.row.operands;  // A copy, which no store of a byte can alias.
  const auto* g = reinterpret_cast<const Grad*>(whole.grad);
  const int64_t begin = chunk.begin, end = chunk.end_of_whole_tiles();
  Pending pending;
  pass_int8<false, true, Grad, kMaster>(whole, begin, rule, noise, pending);
  for (int64_t at = begin + kTile; at < end; at += kTile) {
    prefetch_ahead(g + at, kTile * sizeof(Grad));
    Masters<kMaster>(whole).prefetch(at, kTile);
    prefetch_ahead(whole.first.codes + at, kTile);
    prefetch_ahead(whole.second.codes + at, kTile);
    if (squares) squares->add_tile(g + at - kTile);
    pass_int8<true, true, Grad, kMaster>(whole, at, rule, noise, pending);
  }
  if (squares) squares->add_tile(g + end - kTile);
  pass_int8<true, false, Grad, kMaster>(whole, end, rule, noise, pending);
}

template <typename Grad, Master kMaster, Isa kIsa>
INLINE bool stream_as(const Chunk& chunk, const Rule<float>& rule, const Noise& noise,
                      const double* inverses, SquareSum<kIsa>& squares, bool measures) {
  const Variant& is = chunk.variant;
  if (is.axis != Axis::kNone) {
    if (kPrefetches) return false;  // Only the tiles do that for Adam-mini.
    if (is.axis != Axis::kRows || is.first != Moment::kWide || measures) return false;
    if constexpr (kMaster != Master::kRemainder8) stream_mini<Grad, kMaster>(chunk, rule, inverses);
    return kMaster != Master::kRemainder8;
  }
  const bool is_plain = rule.terms() == Terms::kNone;
  if (is.first == Moment::kInt8First && is.second == Moment::kInt8Second) {
    const Stretch stretch = noise.stretch(chunk.begin);
    if (!is_plain || !is.stochastic || stretch.length < chunk.end - chunk.begin) return false;
    stream_int8<Grad, kMaster>(chunk, rule, stretch, measures ? &squares : nullptr);
    return true;
  }
  if constexpr (kMaster != Master::kRemainder8) {
    if (is.first != Moment::kWide || is.second != Moment::kWide) return false;
    if (!measures && is_plain) {
      stream_wide<Grad, kMaster, Terms::kNone, false>(chunk, rule, squares);
    } else if (!measures) {
      stream_wide<Grad, kMaster, Terms::kAll, false>(chunk, rule, squares);
    } else if (is_plain) {
      stream_wide<Grad, kMaster, Terms::kNone, true>(chunk, rule, squares);
    }
    return is_plain || !measures;
  }
  return false;
}

// Returns whether there is a loop for this chunk, which has then done all its whole tiles.
template <Isa kIsa>
INLINE bool stream(const Chunk& chunk, const Rule<float>& rule, const Noise& noise,
                   const double* inverses, SquareSum<kIsa>& squares, bool measures) {
  const Variant& is = chunk.variant;
  if (is.amsgrad || chunk.end - chunk.begin < kTile) return false;
  if (is.grad == Dtype::kFp32 && is.weight == Dtype::kFp32) {
    return stream_as<float, Master::kNone>(chunk, rule, noise, inverses, squares, measures);
  } else if (is.grad == Dtype::kFp32 && is.master == Master::kRemainder) {
    return stream_as<float, Master::kRemainder>(chunk, rule, noise, inverses, squares, measures);
  } else if (is.grad == Dtype::kBf16 && is.master == Master::kRemainder) {
    return stream_as<uint16_t, Master::kRemainder>(chunk, rule, noise, inverses, squares, measures);
  } else if (is.grad == Dtype::kFp32 && is.master == Master::kRemainder8) {
    return stream_as<float, Master::kRemainder8>(chunk, rule, noise, inverses, squares, measures);
  } else if (is.grad == Dtype::kBf16 && is.master == Master::kRemainder8) {
    return stream_as<uint16_t, Master::kRemainder8>(chunk, rule, noise, inverses, squares,
                                                    measures);
  }
  return false;
}
