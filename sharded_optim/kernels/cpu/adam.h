// The fused Adam update: rules/adam.py between the codecs.
#pragma once

#include <type_traits>

#include "masters.h"
#include "tiles.h"

template <typename T>
class AdamRule {
 public:
  INLINE AdamRule(const StepInputs& inputs, int64_t parameter)
      : AdamRule(inputs.coefficients + parameter * kCoefficients, inputs.grad_factor) {}

  // Updates one element's moments and returns its new weight.
  template <bool kAmsgrad = false>
  INLINE T step(T g, T p, T& m, T& v, T* v_max = nullptr) const {
    const T grad = g * grad_factor_ + l2_ * p;
    const T first = beta1_ * m + one_minus_beta1_ * grad;
    T second = beta2_ * v + one_minus_beta2_ * grad * grad;
    m = first;
    v = second;
    if (kAmsgrad) *v_max = second = *v_max > second ? *v_max : second;
    return p * shrink_ - step_size_ * first / (std::sqrt(second) + eps_);
  }

  INLINE void apply(const T* g, T* p, T* m, T* v, T* v_max) const {
    if (v_max) {
      FOR_TILE(i) p[i] = step<true>(g[i], p[i], m[i], v[i], v_max + i);
    } else {
      FOR_TILE(i) p[i] = step(g[i], p[i], m[i], v[i]);
    }
  }

 private:
  static constexpr int kCoefficients = 8;

  INLINE AdamRule(const double* c, double grad_factor)
      : grad_factor_(grad_factor),
        l2_(c[0]),
        beta1_(c[1]),
        one_minus_beta1_(c[2]),
        beta2_(c[3]),
        one_minus_beta2_(c[4]),
        shrink_(c[5]),
        step_size_(c[6]),
        eps_(c[7]) {}

  const T grad_factor_, l2_, beta1_, one_minus_beta1_, beta2_, one_minus_beta2_;
  const T shrink_, step_size_, eps_;
};

// The default formats need no block scales, and so no tiles: one loop reads all streams evenly,
// which keeps the memory busy while the roots and quotients are computed.
template <typename Grad, bool kRemainder, bool kMeasure>
INLINE void stream_adam(const Chunk& chunk, const AdamRule<float>& rule, SquareSum& squares) {
  using Weight = std::conditional_t<kRemainder, uint16_t, float>;
  constexpr int kStrip = SquareSum::kLanes;
  const Operands& whole = chunk.row.operands;
  const auto* g = reinterpret_cast<const Grad*>(whole.grad);
  auto* weight = reinterpret_cast<Weight*>(whole.weight);
  auto* low = reinterpret_cast<uint16_t*>(whole.master.codes);
  auto* m = reinterpret_cast<float*>(whole.first.codes);
  auto* v = reinterpret_cast<float*>(whole.second.codes);
  const int64_t end = chunk.end_of_whole_tiles();
  for (int64_t at = chunk.begin; at < end; at += kStrip) {
    prefetch_ahead(g + at, kStrip * sizeof(Grad));
    prefetch_ahead(weight + at, kStrip * sizeof(Weight));
    prefetch_ahead(m + at, kStrip * sizeof(float));
    prefetch_ahead(v + at, kStrip * sizeof(float));
    if (kRemainder) prefetch_ahead(low + at, kStrip * sizeof(uint16_t));
    FOR_STRIP(lane) {
      const int64_t i = at + lane;
      const float grad = as_float(g[i]);
      if (kMeasure) squares.add(lane, grad);
      if constexpr (kRemainder) {
        const float p = join_remainder(weight[i], int16_t(low[i]));
        split_remainder(rule.step(grad, p, m[i], v[i]), weight[i], low[i]);
      } else {
        weight[i] = rule.step(grad, weight[i], m[i], v[i]);
      }
    }
  }
}

// Returns the element at which tiles must take over.
template <bool kMeasure>
INLINE int64_t stream_if_default(const Chunk& chunk, const AdamRule<float>& rule,
                                 SquareSum& squares) {
  const Variant& is = chunk.variant;
  if (is.first != Moment::kWide || is.second != Moment::kWide || is.amsgrad) return chunk.begin;
  if (is.weight == Dtype::kFp32 && is.grad == Dtype::kFp32) {
    stream_adam<float, false, kMeasure>(chunk, rule, squares);
  } else if (is.master == Master::kRemainder && is.grad == Dtype::kFp32) {
    stream_adam<float, true, kMeasure>(chunk, rule, squares);
  } else if (is.master == Master::kRemainder && is.grad == Dtype::kBf16) {
    stream_adam<uint16_t, true, kMeasure>(chunk, rule, squares);
  } else {
    return chunk.begin;
  }
  return chunk.end_of_whole_tiles();
}

struct Adam {
  // Returns the gradients' sum of squares if `inputs.measure` is set.
  template <Isa kIsa>
  static INLINE double run(const Chunk& chunk, const StepInputs& inputs) {
    return chunk.variant.weight == Dtype::kFp64 ? run_fp64<kIsa>(chunk, inputs)
                                                : run_fp32<kIsa>(chunk, inputs);
  }

  template <Isa kIsa>
  static INLINE double run_fp32(const Chunk& chunk, const StepInputs& inputs) {
    const Variant variant = chunk.variant;
    const int64_t parameter = chunk.row.parameter;
    const AdamRule<float> rule(inputs, parameter);
    const uint32_t stream =
        mix(uint32_t(inputs.steps[parameter]) + mix(inputs.noise_key + uint32_t(parameter)));
    Tiles tiles(chunk.row, variant);
    SquareSum squares;
    alignas(64) float buffers[5][kTile];
    Noise noise;
    FOR_TILE(i) noise.first[i] = noise.second[i] = noise.master[i] = kHalfNoise;

    const int64_t begin = inputs.measure ? stream_if_default<true>(chunk, rule, squares)
                                         : stream_if_default<false>(chunk, rule, squares);
    for (int64_t at = begin; at < chunk.end; at += kTile) {
      const Operands tile = tiles.open(at);
      const float* g = widen<kIsa>(variant.grad, tile.grad, buffers[0]);
      float* p = decode_master<kIsa>(variant, tile, buffers[1]);
      float* m = decode_moment<kIsa>(variant.first, tile.first, buffers[2]);
      float* v = decode_moment<kIsa>(variant.second, tile.second, buffers[3]);
      float* v_max = nullptr;
      if (variant.amsgrad) v_max = decode_moment<kIsa>(variant.second, tile.second_max, buffers[4]);

      rule.apply(g, p, m, v, v_max);
      if (inputs.measure) squares.add_tile(g);
      // Padding must not reach a block's scale. With eps = 0 it would be NaN.
      std::fill(p + tiles.length(at), p + kTile, 0.0f);

      if (variant.stochastic) draw_noise(stream, chunk.row.start + at, noise);
      encode_master<kIsa>(variant, p, noise.master, tile);
      encode_moment(variant.first, m, variant.stochastic, noise.first, tile.first);
      encode_moment(variant.second, v, variant.stochastic, noise.second, tile.second);
      if (v_max) {
        encode_moment(variant.second, v_max, variant.stochastic, noise.second, tile.second_max);
      }
      tiles.close(at);
    }
    return squares.total();
  }

  template <Isa kIsa>
  static INLINE double run_fp64(const Chunk& chunk, const StepInputs& inputs) {
    const AdamRule<double> rule(inputs, chunk.row.parameter);
    Tiles tiles(chunk.row, chunk.variant);
    SquareSum squares;
    alignas(64) double buffer[kTile];
    for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
      const Operands tile = tiles.open(at);
      const double* g = widen<kIsa>(chunk.variant.grad, tile.grad, buffer);
      rule.apply(g, doubles(tile.weight), doubles(tile.first.codes), doubles(tile.second.codes),
                 chunk.variant.amsgrad ? doubles(tile.second_max.codes) : nullptr);
      if (inputs.measure) squares.add_tile(g);
      tiles.close(at);
    }
    return squares.total();
  }

  static INLINE double* doubles(char* data) { return reinterpret_cast<double*>(data); }
};
