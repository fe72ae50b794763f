// The most used formats, in loops that decode, update and encode at once. Reading all streams
// evenly keeps the memory busy while the roots and quotients are computed.
#pragma once

#include <type_traits>

#include "lines.h"
#include "narrow_isas.h"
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

// Returns what `function` returns for the chunk's streams, or `chunk.begin` if it has none.
template <typename Function>
INLINE int64_t with_streams(const Chunk& chunk, Function function) {
  const Variant& is = chunk.variant;
  const Operands& whole = chunk.row.operands;
  constexpr Master kExact = Master::kRemainder, kShort = Master::kRemainder8;
  if (is.grad == Dtype::kFp32) {
    if (is.weight == Dtype::kFp32) return function(Streams<float, Master::kNone>(whole));
    if (is.master == kExact) return function(Streams<float, kExact>(whole));
    if (is.master == kShort) return function(Streams<float, kShort>(whole));
  } else if (is.grad == Dtype::kBf16) {
    if (is.master == kExact) return function(Streams<uint16_t, kExact>(whole));
    if (is.master == kShort) return function(Streams<uint16_t, kShort>(whole));
  }
  return chunk.begin;
}

INLINE bool is_plain_adam(const Variant& is, const Coefficients<float>& c) {
  return is.formula == Formula::kAdam && is.axis == Axis::kNone && !c.has_rare_terms();
}

INLINE bool has_wide_moments(const Variant& is) {
  const int count = moment_count(is);
  return (count < 1 || is.first == Moment::kWide) && (count < 2 || is.second == Moment::kWide);
}

INLINE bool is_unscaled(Moment kind) {
  return kind == Moment::kWide || kind == Moment::kBf16First || kind == Moment::kBf16Second;
}

template <typename Rule>
INLINE Moments<Rule, float> wide_moments(const Operands& whole) {
  return {reinterpret_cast<float*>(whole.first.codes), reinterpret_cast<float*>(whole.second.codes),
          reinterpret_cast<float*>(whole.second_max.codes)};
}

// Calls `function` with the start and length of each strip. Only the last length is no constant.
template <typename Function>
INLINE void for_strips(const Chunk& chunk, Function function) {
  const int64_t end = chunk.end;
  int64_t at = chunk.begin;
  for (; at + kStrip <= end; at += kStrip) function(at, kStrip);
  if (at < end) function(at, int(end - at) % kStrip);
}

template <typename Rule, typename Streams, Isa kIsa>
INLINE void stream_wide(Rule, const Chunk& chunk, const Streams streams,
                        const Coefficients<float> c, LineValues& inverses,
                        SquareSum<kIsa>& squares, bool measures) {
  const auto moments = wide_moments<Rule>(chunk.row.operands);
  const bool prefetches = kPrefetches;
  alignas(64) float inverse[kStrip];
  for_strips(chunk, [&](int64_t at, int count) INLINED {
    if (prefetches) streams.prefetch(at, kStrip), moments.prefetch(at, kStrip);
    if (Rule::kHasLines) inverses.take(count, inverse);
    if (measures) squares.add_strip(streams.grads + at, count);
    // OpenMP would keep an element that is declared in the loop itself in memory.
    const auto update = [&](int lane) INLINED {
      const int64_t i = at + lane;
      Element<float> x = moments.read(i, streams.grad(i), streams.master(i));
      if (Rule::kHasLines) x.inverse = inverse[lane];
      streams.write(i, c.descend(x.p, Rule::direction(c, x)), 0);
      moments.write(i, x);
    };
#pragma omp simd
    for (int lane = 0; lane < count; ++lane) update(lane);
  });
}

// Returns how far it got: nowhere, if there is no loop for this chunk's formats.
template <Isa kIsa>
INLINE int64_t stream(const Chunk& chunk, const Coefficients<float>& c, const Noise& noise,
                      LineValues& inverses, SquareSum<kIsa>& squares, bool measures) {
  const Variant& is = chunk.variant;
  const bool is_plain = is_plain_adam(is, c);
  return with_streams(chunk, [&](auto streams) INLINED {
    constexpr bool kNeedsNoise = decltype(streams)::kNeedsNoise;
    if constexpr (!kNeedsNoise) {
      if (has_wide_moments(is)) {
        const auto run = [&](auto rule) INLINED {
          stream_wide(rule, chunk, streams, c, inverses, squares, measures);
        };
        is_plain ? run(PlainAdam()) : with_rule(is, run);
        return chunk.end;
      }
    }
    const Stretch stretch = noise.stretch(chunk.begin);
    const bool needs_noise = kNeedsNoise || is.second != Moment::kWide;
    if (needs_noise && !covers(stretch, chunk)) return chunk.begin;
    if (!kIsLittleEndian || !is_plain) return chunk.begin;
    if (is.first == Moment::kInt8First && is.second == Moment::kInt8Second) {
      stream_int8(chunk, streams, c, stretch, squares, measures);
    } else if (is_unscaled(is.first) && is_unscaled(is.second)) {
      stream_unscaled(chunk, streams, c, stretch, squares, measures);
    } else {
      return chunk.begin;
    }
    return chunk.end_of_whole_tiles();
  });
}
