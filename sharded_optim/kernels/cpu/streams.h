// The most used formats, in loops that decode, update and encode at once. Reading all streams
// evenly keeps the memory busy while the roots and quotients are computed.
#pragma once

#include <type_traits>

#include "int8.h"
#include "int8_avx512.h"
#include "lines.h"
#include "noise.h"
#include "rules.h"
#include "tiles.h"

// A fragment's gradients, and its weights with their masters, as floats.
template <typename Grad, Master kMaster>
class Streams {
 public:
  static constexpr bool kNeedsNoise = kMaster == Master::kRemainder8;

  INLINE explicit Streams(const Operands& whole)
      : grads(reinterpret_cast<const Grad*>(whole.grad)),
        weights(reinterpret_cast<Weight*>(whole.weight)),
        lows(reinterpret_cast<Low*>(whole.master.codes)) {}

  INLINE float grad(int64_t i) const { return as_float(grads[i]); }

  INLINE float master(int64_t i) const {
    if (kMaster == Master::kNone) return weights[i];
    return join_remainder(weights[i], kMaster == Master::kRemainder8 ? lows[i] * 256 : lows[i]);
  }

  INLINE void write(int64_t i, float p, uint32_t noise) const {
    if constexpr (kMaster == Master::kNone) weights[i] = p;
    if constexpr (kMaster == Master::kRemainder) split_remainder(p, weights[i], lows[i]);
    if constexpr (kMaster == Master::kRemainder8) split_remainder8(p, noise, weights[i], lows[i]);
  }

  INLINE void prefetch(int64_t at, int count) const {
    prefetch_ahead(grads + at, count * sizeof(Grad));
    prefetch_ahead(weights + at, count * sizeof(Weight));
    if (kMaster != Master::kNone) prefetch_ahead(lows + at, count * sizeof(Low));
  }

  using Weight = std::conditional_t<kMaster == Master::kNone, float, uint16_t>;
  using Low = std::conditional_t<kMaster == Master::kRemainder8, int8_t, int16_t>;
  const Grad* const grads;
  Weight* const weights;
  Low* const lows;
};

// Returns what `function` returns for the chunk's streams, or false if its formats have none.
template <typename Function>
INLINE bool with_streams(const Chunk& chunk, Function function) {
  const Variant& is = chunk.variant;
  const Operands& whole = chunk.row.operands;
  if (chunk.end - chunk.begin < kTile) return false;
  constexpr Master kExact = Master::kRemainder, kShort = Master::kRemainder8;
  if (is.grad == Dtype::kFp32) {
    if (is.weight == Dtype::kFp32) return function(Streams<float, Master::kNone>(whole));
    if (is.master == kExact) return function(Streams<float, kExact>(whole));
    if (is.master == kShort) return function(Streams<float, kShort>(whole));
  } else if (is.grad == Dtype::kBf16) {
    if (is.master == kExact) return function(Streams<uint16_t, kExact>(whole));
    if (is.master == kShort) return function(Streams<uint16_t, kShort>(whole));
  }
  return false;
}

INLINE bool is_plain_adam(const Variant& is, const Coefficients<float>& c) {
  return is.formula == Formula::kAdam && is.axis == Axis::kNone && !c.has_rare_terms();
}

INLINE bool has_wide_moments(const Variant& is) {
  const int count = moment_count(is);
  return (count < 1 || is.first == Moment::kWide) && (count < 2 || is.second == Moment::kWide);
}

template <typename Rule>
INLINE Moments<Rule, float> wide_moments(const Operands& whole) {
  return {reinterpret_cast<float*>(whole.first.codes), reinterpret_cast<float*>(whole.second.codes),
          reinterpret_cast<float*>(whole.second_max.codes)};
}

template <typename Rule, typename Streams, Isa kIsa>
INLINE void stream_wide(Rule, const Chunk& chunk, const Streams streams,
                        const Coefficients<float> c, LineValues& inverses,
                        SquareSum<kIsa>& squares, bool measures) {
  const auto moments = wide_moments<Rule>(chunk.row.operands);
  const int64_t end = chunk.end_of_whole_tiles();
  const bool prefetches = kPrefetches;
  alignas(64) float inverse[kStrip];
  for (int64_t at = chunk.begin; at < end; at += kStrip) {
    if (prefetches) streams.prefetch(at, kStrip), moments.prefetch(at, kStrip);
    if (Rule::kHasLines) inverses.take(kStrip, inverse);
    if (measures) squares.add_strip(streams.grads + at);
    // OpenMP would keep an element that is declared in the loop itself in memory.
    const auto update = [&](int lane) INLINED {
      const int64_t i = at + lane;
      Element<float> x = moments.read(i, streams.grad(i), streams.master(i));
      if (Rule::kHasLines) x.inverse = inverse[lane];
      streams.write(i, c.descend(x.p, Rule::direction(c, x)), 0);
      moments.write(i, x);
    };
    FOR_STRIP(lane) update(lane);
  }
}

// Returns whether there is a loop for this chunk, which has then done all its whole tiles.
template <Isa kIsa>
INLINE bool stream(const Chunk& chunk, const Coefficients<float>& c, const Noise& noise,
                   LineValues& inverses, SquareSum<kIsa>& squares, bool measures) {
  const Variant& is = chunk.variant;
  const bool is_plain = is_plain_adam(is, c);
  return with_streams(chunk, [&](auto streams) INLINED {
    if (is_plain && is.first == Moment::kInt8First && is.second == Moment::kInt8Second) {
      const Stretch stretch = noise.stretch(chunk.begin);
      if (!is.stochastic || stretch.length < chunk.end - chunk.begin) return false;
#ifdef __x86_64__
      if constexpr (kIsa == Isa::kAvx512) {
        avx512::stream_int8(chunk, streams, c, stretch, squares, measures);
        return true;
      }
#endif
      stream_int8(chunk, streams, c, stretch, squares, measures);
      return true;
    }
    if constexpr (!decltype(streams)::kNeedsNoise) {
      if (!has_wide_moments(is)) return false;
      const auto run = [&](auto rule) INLINED {
        stream_wide(rule, chunk, streams, c, inverses, squares, measures);
      };
      is_plain ? run(PlainAdam()) : with_rule(is, run);
      return true;
    }
    return false;
  });
}
