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
    const Rule<T> rule(inputs, chunk.row.parameter);
    Tiles tiles(chunk.row, variant);
    SquareSum<kIsa> weights, directions;
    Decoded<T> x;
    for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
      x.template read<kIsa>(variant, tiles.open(at));
      const T *g = x.g, *p = x.p, *first = x.m, *second = x.v;
      alignas(64) T u[kTile];
      FOR_TILE(i) {
        T m = first[i], v = second[i];
        u[i] = rule.adam(g[i], p[i], m, v);
      }
      std::fill(u + tiles.length(at), u + kTile, T(0));  // With eps = 0 the padding is NaN.
      weights.add_tile(p);
      directions.add_tile(u);
    }
    sums.first[chunk.row.sums_at + chunk.number] = weights.total();
    sums.second[chunk.row.sums_at + chunk.number] = directions.total();
  }
};
