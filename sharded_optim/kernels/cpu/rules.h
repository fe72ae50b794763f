// Each rule's arithmetic on one element: the functions of kernels/formulas.py.
#pragma once

#include <cmath>
#include <limits>

#include "work.h"

constexpr float kLargestGradient = 0x1p62f;

// Unlike `std::clamp`, it lets NaN pass and takes one instruction for each bound.
template <typename T, typename Bound>
INLINE T clamp(T x, Bound low, Bound high) {
  x = high < x ? high : x;
  return low > x ? low : x;
}

INLINE double trust_ratio(const Prepared& c, double weight_squares, double direction_squares) {
  const bool is_fixed = c.min_ratio == 1 && c.max_ratio == 1;
  if (is_fixed || weight_squares == 0 || direction_squares == 0) return 1;
  const double norm = clamp(std::sqrt(weight_squares), 0.0, c.norm_cap);
  return clamp(norm / std::sqrt(direction_squares), c.min_ratio, c.max_ratio);
}

template <typename T>
struct Coefficients {
  T grad_factor, l2, beta1, gain, beta2, one_minus_beta2, shrink, step_size, eps, eps_inside, decay;

  static INLINE Coefficients at_rate(const Prepared& c, double rate) {
    return {T(c.grad_factor), T(c.l2), T(c.beta1), T(c.gain), T(c.beta2), T(c.one_minus_beta2),
            T(c.shrink), T(c.step_size * rate), T(c.eps), T(c.eps_inside), T(c.decay * rate)};
  }

  static INLINE Coefficients for_update(const StepInputs& inputs, int64_t parameter) {
    const Prepared& c = inputs.coefficients[parameter];
    if (!inputs.weight_squares) return at_rate(c, c.rate);
    const double weights = inputs.weight_squares[parameter];
    return at_rate(c, c.rate * trust_ratio(c, weights, inputs.direction_squares[parameter]));
  }

  INLINE bool has_rare_terms() const { return l2 != 0 || eps_inside != 0 || decay != 0; }
  INLINE T descend(T p, T direction) const { return p * shrink - direction; }
};

// A rule's `direction` updates the first `kMoments` of `m`, `v` and `v_max`, and reads no other.
template <typename T>
struct Element {
  T g, p, m, v, v_max;
  T inverse;  // Only a rule with `kHasLines` is given the inverse denominator of its line.
  T largest_gradient = std::numeric_limits<T>::infinity();  // Left so, it costs nothing.
};

template <typename T>
INLINE T largest_gradient(const Variant& variant) {
  const bool is_scaled = variant.second >= Moment::kFp16First;
  return is_scaled ? kLargestGradient : std::numeric_limits<T>::infinity();
}

template <int kMomentCount, bool kLines = false>
struct Keeps {
  static constexpr int kMoments = kMomentCount;
  static constexpr bool kHasLines = kLines;
};

// Leaving out rare terms that are zero can change only the sign of a zero, or keep an infinite
// weight from turning into NaN.
template <bool kRareTerms, bool kMaximum>
struct AdamFamily : Keeps<kMaximum ? 3 : 2> {
  template <typename T>
  static INLINE T direction(const Coefficients<T>& c, Element<T>& x) {
    T g = x.g * c.grad_factor;
    if (kRareTerms) g += c.l2 * x.p;
    g = clamp(g, -x.largest_gradient, x.largest_gradient);
    x.m = c.beta1 * x.m + c.gain * g;
    T second = x.v = c.beta2 * x.v + c.one_minus_beta2 * g * g;
    if (kMaximum) x.v_max = second = x.v_max > second ? x.v_max : second;
    if (kRareTerms) second += c.eps_inside;
    const T u = c.step_size * x.m / (std::sqrt(second) + c.eps);
    return kRareTerms ? u + c.decay * x.p : u;
  }
};
using Adam = AdamFamily<true, false>;
using PlainAdam = AdamFamily<false, false>;
using Amsgrad = AdamFamily<true, true>;

struct AdamMini : Keeps<1, true> {
  template <typename T>
  static INLINE T direction(const Coefficients<T>& c, Element<T>& x) {
    x.m = c.beta1 * x.m + c.gain * (x.g * c.grad_factor);
    return c.step_size * x.m * x.inverse;
  }
};

struct Lion : Keeps<1> {
  template <typename T>
  static INLINE T direction(const Coefficients<T>& c, Element<T>& x) {
    const T g = x.g * c.grad_factor, blend = c.beta1 * x.m + c.gain * g;
    x.m = c.beta2 * x.m + c.one_minus_beta2 * g;
    // Zero and NaN are their own signs.
    return c.step_size * (std::fabs(blend) > 0 ? std::copysign(T(1), blend) : blend);
  }
};

struct Sgd : Keeps<0> {
  template <typename T>
  static INLINE T direction(const Coefficients<T>& c, Element<T>& x) {
    return c.step_size * (x.g * c.grad_factor + c.l2 * x.p);
  }
};

struct SgdMomentum : Keeps<1> {
  template <typename T>
  static INLINE T direction(const Coefficients<T>& c, Element<T>& x) {
    const T g = x.g * c.grad_factor + c.l2 * x.p;
    x.m = c.beta1 * x.m + c.gain * g;
    return c.step_size * (c.beta2 * x.m + c.one_minus_beta2 * g);
  }
};

// Calls `function` with the variant's rule, so that a loop is written once for all rules.
template <typename Function>
INLINE auto with_rule(const Variant& variant, Function function) {
  switch (variant.formula) {
    case Formula::kAmsgrad:
      return function(Amsgrad());
    case Formula::kLion:
      return function(Lion());
    case Formula::kSgd:
    case Formula::kHold:  // It has no moments either, and its direction is never asked for.
      return function(Sgd());
    case Formula::kSgdMomentum:
      return function(SgdMomentum());
    case Formula::kAdam:
      break;
  }
  return variant.axis == Axis::kNone ? function(Adam()) : function(AdamMini());
}

INLINE int moment_count(const Variant& variant) {
  return with_rule(variant, [](auto rule) INLINED { return rule.kMoments; });
}
