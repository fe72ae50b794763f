// LAMB's first pass: the norms of the weight and of the direction that an update would take.
#pragma once

#include "rules.h"
#include "tiles.h"

struct Trial {
  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    if (chunk.variant.weight == Dtype::kFp64) return run_as<kIsa, double>(chunk, inputs, sums);
    run_as<kIsa, float>(chunk, inputs, sums);
  }

  template <Isa kIsa, typename T>
  static INLINE void run_as(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    const Variant variant = chunk.variant;
    const auto c = Coefficients<T>::of(inputs, chunk.row.parameter);
    Tiles tiles(chunk.row, variant);
    SquareSum<kIsa> weights, directions;
    Decoded<T> x;
    for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
      x.template read<kIsa>(variant, tiles.open(at));
      const Moments<Adam, T> moments{x.m, x.v, nullptr};
      const T *g = x.g, *p = x.p;
      alignas(64) T u[kTile];
      for (int i = 0; i < kTile; ++i) {
        Element<T> element = moments.read(i, g[i], p[i]);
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
