// Adam with wide moments on a weight with groups, in one loop that also codes the tile before.
// Done after the update, that arithmetic would leave the memory idle.
#pragma once

#include "groups.h"
#include "streams.h"

// A quantized weight's master, a tile at a time. `load` gives its values, and `store` replaces new
// ones by what they were rounded to.
struct WideMaster {
  template <Isa kIsa>
  static INLINE float* load(const Operands& whole, int64_t at, float*) {
    return reinterpret_cast<float*>(whole.weight) + at;
  }

  template <Isa kIsa>
  static INLINE void store(const Operands&, int64_t, float*, Stretch) {}
  static constexpr int kBytes = 4, kHasRemainder = false;
};

struct HalfMaster {
  template <Isa kIsa>
  static INLINE float* load(const Operands& whole, int64_t at, float* x) {
    widen_fp16<kIsa>(reinterpret_cast<uint16_t*>(whole.weight) + at, x);
    return x;
  }

  // It gives the value of `fp16_code<true>`.
  template <Isa kIsa>
  static INLINE void store(const Operands& whole, int64_t at, float* x, Stretch noise) {
    FOR_TILE(i) {
      const uint32_t exponent = larger(bits_of(x[i]) & 0x7F800000, Fp16::kLowest << 23);
      const float in_ulps = std::fabs(x[i]) * float_of((264u << 23) - exponent);
      const float rounded = round_to_integer(in_ulps, noise[i].master());
      const float magnitude = rounded * float_of(exponent - (10 << 23));
      x[i] = std::fabs(x[i]) < 65504.0f ? std::copysign(magnitude, x[i]) : x[i];
    }
    nearest_fp16<kIsa>(x, reinterpret_cast<uint16_t*>(whole.weight) + at);
  }
  static constexpr int kBytes = 2, kHasRemainder = false;
};

struct RemainderMaster {
  template <Isa kIsa>
  static INLINE float* load(const Operands& whole, int64_t at, float* x) {
    const auto* high = reinterpret_cast<uint16_t*>(whole.weight) + at;
    const auto* low = reinterpret_cast<int8_t*>(whole.master.codes) + at;
    FOR_TILE(i) x[i] = join_remainder(high[i], low[i] * 256);
    return x;
  }

  template <Isa kIsa>
  static INLINE void store(const Operands& whole, int64_t at, float* x, Stretch noise) {
    auto* high = reinterpret_cast<uint16_t*>(whole.weight) + at;
    auto* low = reinterpret_cast<int8_t*>(whole.master.codes) + at;
    FOR_TILE(i) x[i] = float_of((safe_bits(x[i]) + (noise[i].master() >> 8)) & ~0xFFu);
    FOR_TILE(i) high[i] = (bits_of(x[i]) + 0x8000) >> 16, low[i] = bits_of(x[i]) >> 8;
  }
  static constexpr int kBytes = 2, kHasRemainder = true;
};

template <Isa kIsa, typename Grad, typename Kept>
INLINE void stream_groups(const Chunk& chunk, const Coefficients<float> c, Stretch noise,
                          SquareSum<kIsa>& squares, bool measures) {
  const Operands whole = chunk.row.operands;  // A copy, which no store of a byte can alias.
  const auto* grads = reinterpret_cast<const Grad*>(whole.grad);
  const auto moments = wide_moments<PlainAdam>(whole);
  const int64_t end = chunk.end_of_whole_tiles();
  const bool prefetches = kPrefetches;
  GroupCoder<kIsa> coder(chunk);
  alignas(64) float buffers[2][kTile];
  const float* before = nullptr;
  for (int64_t tile = chunk.begin; tile < end; tile += kTile, noise.number += kTile) {
    float* buffer = buffers[tile / kTile % 2];
    float* x = Kept::template load<kIsa>(whole, tile, buffer);
    for (int first = 0; first < kTile; first += kStrip) {
      const int64_t at = tile + first;
      if (prefetches) {
        prefetch_ahead(grads + at, kStrip * sizeof(Grad)), moments.prefetch(at, kStrip);
        prefetch_ahead(whole.weight + at * Kept::kBytes, kStrip * Kept::kBytes);
        if (Kept::kHasRemainder) prefetch_ahead(whole.master.codes + at, kStrip);
        prefetch_ahead(coder.codes_at(at), 1);
      }
      if (measures) squares.add_strip(grads + at);
      const auto update = [&](int lane) INLINED {
        auto element = moments.read(at + lane, as_float(grads[at + lane]), x[first + lane]);
        x[first + lane] = c.descend(element.p, PlainAdam::direction(c, element));
        moments.write(at + lane, element);
      };
      FOR_STRIP(lane) update(lane);
      if (before && first % kCoded == 0) coder.code(before, first, coder.codes_at(tile - kTile));
    }
    Kept::template store<kIsa>(whole, tile, x, noise);
    if (chunk.variant.rotation > 1) {
      Rotation<kLanesOf<kIsa>>::apply(x, chunk.variant.rotation, buffer);
      x = buffer;
    }
    coder.scale(before = x, tile, kTile);
  }
  for (int first = 0; before && first < kTile; first += kCoded) {
    coder.code(before, first, coder.codes_at(end - kTile));
  }
}

// Returns whether there is a loop for this chunk, which has then done all its whole tiles.
template <Isa kIsa>
INLINE bool stream_groups(const Chunk& chunk, const Coefficients<float>& c, const Noise& noise,
                          SquareSum<kIsa>& squares, bool measures) {
  const Variant& is = chunk.variant;
  const Stretch stretch = noise.stretch(chunk.begin);
  if (!is_plain_adam(is, c) || !has_wide_moments(is)) return false;
  if (is.weight != Dtype::kFp32 && !covers(stretch, chunk)) return false;
  const auto run = [&](auto grad) INLINED {
    const auto with = [&](auto kept) INLINED {
      stream_groups<kIsa, decltype(grad), decltype(kept)>(chunk, c, stretch, squares, measures);
    };
    if (is.weight == Dtype::kFp32) return with(WideMaster());
    is.weight == Dtype::kFp16 ? with(HalfMaster()) : with(RemainderMaster());
  };
  if (is.grad == Dtype::kFp32) run(float());
  if (is.grad == Dtype::kBf16) run(uint16_t());
  return is.grad == Dtype::kFp32 || is.grad == Dtype::kBf16;
}
