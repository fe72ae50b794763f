// The fused Adam update: rules/adam.py between the codecs.
#pragma once

#include "masters.h"
#include "tiles.h"

template <typename T>
class AdamRule {
 public:
  INLINE AdamRule(const StepInputs& inputs, int64_t parameter)
      : AdamRule(inputs.coefficients + parameter * kCoefficients, inputs.grad_factor) {}

  INLINE void apply(const T* g, T* p, T* m, T* v, T* v_max) const {
    v_max ? apply<true>(g, p, m, v, v_max) : apply<false>(g, p, m, v, v_max);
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

  template <bool kAmsgrad>
  INLINE void apply(const T* g, T* p, T* m, T* v, T* v_max) const {
    FOR_TILE(i) {
      const T weight = p[i];
      const T grad = g[i] * grad_factor_ + l2_ * weight;
      const T first = beta1_ * m[i] + one_minus_beta1_ * grad;
      T second = beta2_ * v[i] + one_minus_beta2_ * grad * grad;
      m[i] = first;
      v[i] = second;
      if (kAmsgrad) v_max[i] = second = v_max[i] > second ? v_max[i] : second;
      p[i] = weight * shrink_ - step_size_ * first / (std::sqrt(second) + eps_);
    }
  }

  const T grad_factor_, l2_, beta1_, one_minus_beta1_, beta2_, one_minus_beta2_;
  const T shrink_, step_size_, eps_;
};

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

    for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
      const Operands tile = tiles.open(at);
      const float* g = widen<kIsa>(variant.grad, tile.grad, buffers[0]);
      float* p = decode_master<kIsa>(variant, tile, buffers[1]);
      float* m = decode_moment<kIsa>(variant.first, tile.first, buffers[2]);
      float* v = decode_moment<kIsa>(variant.second, tile.second, buffers[3]);
      float* v_max = nullptr;
      if (variant.amsgrad) v_max = decode_moment<kIsa>(variant.second, tile.second_max, buffers[4]);

      rule.apply(g, p, m, v, v_max);
      if (inputs.measure) squares.add(g);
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
      if (inputs.measure) squares.add(g);
      tiles.close(at);
    }
    return squares.total();
  }

  static INLINE double* doubles(char* data) { return reinterpret_cast<double*>(data); }
};
