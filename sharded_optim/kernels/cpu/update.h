// The fused update: a rule between the codecs.
#pragma once

#include <type_traits>

#include "average.h"
#include "group_streams.h"
#include "lines.h"
#include "noise.h"
#include "requantize.h"
#include "rules.h"
#include "streams.h"
#include "tiles.h"

template <typename Rule, typename T>
INLINE void apply(Rule, const Coefficients<T> c, const Decoded<T>& tile, const T* inverse,
                  T largest) {
  const Moments<Rule, T> moments{tile.m, tile.v, tile.v_max};
  T *g = tile.g, *p = tile.p;
  INDEPENDENT
  for (int i = 0; i < kTile; ++i) {
    Element<T> x = moments.read(i, g[i], p[i]);
    if (Rule::kHasLines) x.inverse = inverse[i];
    x.largest_gradient = largest;
    p[i] = c.descend(x.p, Rule::direction(c, x));
    moments.write(i, x);
  }
}

template <Isa kIsa>
INLINE void encode(const Variant& variant, const Decoded<float>& x, const float* inverse,
                   Noise& noise, const Operands& tile) {
  if (variant.tempers_noise) {
    const float limit = coarseness(variant.first, x.m);
    if (const float* v = x.v) {
      FOR_TILE(i) noise.first[i] = v[i] < limit * limit ? 0 : noise.first[i];
    } else {
      FOR_TILE(i) noise.first[i] = inverse[i] * limit > 1 ? 0 : noise.first[i];
    }
  }
  encode_master<kIsa>(variant, x.p, noise.master, tile);
  if (x.m) encode_moment(variant.first, x.m, variant.stochastic, noise.first, tile.first);
  if (x.v) encode_moment(variant.second, x.v, variant.stochastic, noise.second, tile.second);
  if (x.v_max) {
    encode_moment(variant.second, x.v_max, variant.stochastic, noise.second, tile.second_max);
  }
}

struct Update {
  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    const bool is_fp64 = chunk.variant.weight == Dtype::kFp64;
    int64_t uncoded = chunk.begin;
    if (chunk.variant.formula != Formula::kHold) {
      uncoded = is_fp64 ? run_as<kIsa, double>(chunk, inputs, sums)
                        : run_as<kIsa, float>(chunk, inputs, sums);
    }
    // All while the chunk is still in the cache.
    if (chunk.row.coded.codes) code_groups<kIsa>(chunk, uncoded);
    if (sums.second && !is_fp64) raise_maxima<kIsa>(chunk, reinterpret_cast<int32_t*>(sums.second));
    if (chunk.row.average.codes) {
      const double gain = inputs.average_gains[chunk.row.parameter];
      is_fp64 ? move_average<kIsa>(chunk, gain) : move_average<kIsa>(chunk, float(gain));
    }
  }

  // Returns up to where it has coded a weight's groups on its way.
  template <Isa kIsa, typename T>
  static INLINE int64_t run_as(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    constexpr bool kHasCodecs = std::is_same_v<T, float>;
    const Variant variant = chunk.variant;
    const auto c = Coefficients<T>::for_update(inputs, chunk.row.parameter);
    const T largest = largest_gradient<T>(variant);
    Tiles tiles(chunk.row, variant);
    Noise noise(chunk.row, inputs);
    LineValues inverses(chunk, inputs.inverses);
    SquareSum<kIsa> squares;
    Decoded<T> x;
    alignas(64) T inverse[kTile];

    int64_t at = chunk.begin, uncoded = chunk.begin;
    if constexpr (kHasCodecs) {
      if (chunk.row.coded.codes && stream_groups(chunk, c, noise, squares, sums.first)) {
        at = uncoded = chunk.end_of_whole_tiles();
      } else {
        at = stream(chunk, c, noise, inverses, squares, sums.first);
      }
      if (at < chunk.end && !variant.stochastic) noise.round_to_nearest();
    }
    for (; at < chunk.end; at += kTile) {
      const Operands tile = tiles.open(at);
      x.template read<kIsa>(variant, tile);
      if (variant.axis != Axis::kNone) {
        inverses.take(tiles.length(at), inverse);
        std::fill(inverse + tiles.length(at), inverse + kTile, T(0));
      }
      with_rule(variant, [&](auto rule) INLINED { apply(rule, c, x, inverse, largest); });
      if (sums.first) squares.add_tile(x.g);
      if constexpr (kHasCodecs) {
        // Padding must not reach a block's scale. With eps = 0 it would be NaN.
        std::fill(x.p + tiles.length(at), x.p + kTile, 0.0f);
        if (variant.stochastic) noise.draw(at);
        encode<kIsa>(variant, x, inverse, noise, tile);
      }
      tiles.close(at);
    }
    if (sums.first) sums.first[chunk.row.sums_at + chunk.number] = squares.total();
    return uncoded;
  }
};
