// LAMB's first pass: the norms of the weight and of the direction that an update would take.
#pragma once

#include "rules.h"
#include "streams.h"
#include "tiles.h"

// Does the chunk a strip at a time, so that loads overlap roots and quotients.
template <typename Streams, Isa kIsa>
INLINE void stream_trial(const Chunk& chunk, const Streams streams, const Coefficients<float> c,
                         SquareSum<kIsa>& weights, SquareSum<kIsa>& directions) {
  const auto moments = wide_moments<Adam>(chunk.row.operands);
  const bool prefetches = kPrefetches;
  for_strips(chunk, [&](int64_t at, int count) INLINED {
    if (prefetches) streams.prefetch(at, kStrip), moments.prefetch(at, kStrip);
    alignas(64) float p[kStrip], u[kStrip];
    INDEPENDENT
    for (int lane = 0; lane < count; ++lane) {
      const int64_t i = at + lane;
      Element<float> x = moments.read(i, streams.grad(i), streams.master(i));
      p[lane] = x.p, u[lane] = Adam::direction(c, x);
    }
    weights.add_strip(p, count), directions.add_strip(u, count);
  });
}

struct Trial {
  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    if (chunk.variant.weight == Dtype::kFp64) return run_as<kIsa, double>(chunk, inputs, sums);
    run_as<kIsa, float>(chunk, inputs, sums);
  }

  template <Isa kIsa, typename T>
  static INLINE void run_as(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    const Variant variant = chunk.variant;
    const auto c = Coefficients<T>::at_rate(inputs.coefficients[chunk.row.parameter], 1);
    const T largest = largest_gradient<T>(variant);
    Tiles tiles(chunk.row, variant);
    SquareSum<kIsa> weights, directions;
    Decoded<T> x;
    int64_t at = chunk.begin;
    if constexpr (std::is_same_v<T, float>) {
      const auto run = [&](auto streams) INLINED {
        stream_trial(chunk, streams, c, weights, directions);
        return chunk.end;
      };
      if (has_wide_moments(variant)) at = with_streams(chunk, run);
    }
    for (; at < chunk.end; at += kTile) {
      x.template read<kIsa>(variant, tiles.open(at));
      const Moments<Adam, T> moments{x.m, x.v, nullptr};
      const T *g = x.g, *p = x.p;
      alignas(64) T u[kTile];
      for (int i = 0; i < kTile; ++i) {
        Element<T> element = moments.read(i, g[i], p[i]);
        element.largest_gradient = largest;
        u[i] = Adam::direction(c, element);
      }
      std::fill(u + tiles.length(at), u + kTile, T(0));  // With eps = 0 the padding is NaN.
      weights.add_tile(p);
      directions.add_tile(u);
    }
    sums.first[chunk.row.sums_at + chunk.number] = weights.total();
    sums.second[chunk.row.sums_at + chunk.number] = directions.total();
  }
};
