// The fused update: a rule between the codecs.
#pragma once

#include <type_traits>

#include "noise.h"
#include "requantize.h"
#include "rules.h"
#include "streams.h"
#include "tiles.h"

// Gives each element of a tile the value of its line, and the padding zero.
template <typename T>
INLINE void spread_lines(const Chunk& chunk, const double* by_line, int64_t at, int length,
                         T* out) {
  const Row& row = chunk.row;
  const double* values = by_line + row.lines_at;
  int64_t line = (row.start + at) / row.width, column = (row.start + at) % row.width;
  for (int done = 0; done < length; ++line, column = 0) {
    const int count = int(std::min<int64_t>(length - done, row.width - column));
    if (chunk.variant.axis == Axis::kRows) {
      std::fill_n(out + done, count, T(values[line - row.first_line]));
    } else {
      for (int i = 0; i < count; ++i) out[done + i] = T(values[column + i]);
    }
    done += count;
  }
  std::fill(out + length, out + kTile, T(0));
}

template <typename T>
INLINE void apply(const Rule<T> rule, const Decoded<T>& x, const T* inverse) {
  T *g = x.g, *p = x.p, *m = x.m, *v = x.v, *v_max = x.v_max;
  if (!v) {
    FOR_TILE(i) p[i] = rule.descend(p[i], rule.adam_mini(g[i], m[i], inverse[i]));
  } else if (v_max) {
    FOR_TILE(i) {
      const T u = rule.template adam<Terms::kAll, true>(g[i], p[i], m[i], v[i], v_max + i);
      p[i] = rule.descend(p[i], u);
    }
  } else {
    FOR_TILE(i) p[i] = rule.descend(p[i], rule.adam(g[i], p[i], m[i], v[i]));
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
  encode_moment(variant.first, x.m, variant.stochastic, noise.first, tile.first);
  if (x.v) encode_moment(variant.second, x.v, variant.stochastic, noise.second, tile.second);
  if (x.v_max) {
    encode_moment(variant.second, x.v_max, variant.stochastic, noise.second, tile.second_max);
  }
}

struct Update {
  template <Isa kIsa>
  static INLINE void run(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    if (chunk.variant.weight == Dtype::kFp64) return run_as<kIsa, double>(chunk, inputs, sums);
    run_as<kIsa, float>(chunk, inputs, sums);
    // While the chunk is still in the cache.
    if (sums.second) raise_maxima<kIsa>(chunk, reinterpret_cast<int32_t*>(sums.second));
  }

  template <Isa kIsa, typename T>
  static INLINE void run_as(const Chunk& chunk, const StepInputs& inputs, Sums sums) {
    constexpr bool kHasCodecs = std::is_same_v<T, float>;
    const Variant variant = chunk.variant;
    const Rule<T> rule(inputs, chunk.row.parameter);
    Tiles tiles(chunk.row, variant);
    Noise noise(chunk.row, inputs);
    SquareSum<kIsa> squares;
    Decoded<T> x;
    alignas(64) T inverse[kTile];

    int64_t at = chunk.begin;
    if constexpr (kHasCodecs) {
      const bool is_done = stream(chunk, rule, noise, inputs.inverses, squares, sums.first);
      if (is_done) at = chunk.end_of_whole_tiles();
    }
    for (; at < chunk.end; at += kTile) {
      const Operands tile = tiles.open(at);
      x.template read<kIsa>(variant, tile);
      if (!x.v) spread_lines(chunk, inputs.inverses, at, tiles.length(at), inverse);
      apply(rule, x, inverse);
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
  }
};
