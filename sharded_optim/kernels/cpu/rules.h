// One element of rules/adam.py and rules/adam_mini.py.
#pragma once

#include <cmath>

#include "work.h"

enum class Terms { kNone, kAll };

template <typename T>
class Rule {
 public:
  INLINE Rule(const StepInputs& inputs, int64_t parameter)
      : Rule(inputs.coefficients + parameter * kCoefficients) {}

  // Whether the rare terms are needed. Leaving them out can change only the sign of a zero, or
  // keep an infinite weight from turning into NaN.
  INLINE Terms terms() const {
    return l2_ != 0 || eps_inside_ != 0 || decay_ != 0 ? Terms::kAll : Terms::kNone;
  }

  // Updates the moments and returns the direction.
  template <Terms kTerms = Terms::kAll, bool kAmsgrad = false>
  INLINE T adam(T g, T p, T& m, T& v, T* v_max = nullptr) const {
    T grad = g * grad_factor_;
    if (kTerms == Terms::kAll) grad += l2_ * p;
    const T first = beta1_ * m + gain_ * grad;
    T second = beta2_ * v + one_minus_beta2_ * grad * grad;
    m = first;
    v = second;
    if (kAmsgrad) *v_max = second = *v_max > second ? *v_max : second;
    if (kTerms == Terms::kAll) second += eps_inside_;
    const T u = step_size_ * first / (std::sqrt(second) + eps_);
    return kTerms == Terms::kNone ? u : u + decay_ * p;
  }

  INLINE T adam_mini(T g, T& m, T inverse) const {
    const T first = beta1_ * m + gain_ * (g * grad_factor_);
    m = first;
    return step_size_ * first * inverse;
  }

  INLINE T descend(T p, T direction) const { return p * shrink_ - direction; }

 private:
  static constexpr int kCoefficients = 11;

  INLINE explicit Rule(const double* c)
      : grad_factor_(c[0]),
        l2_(c[1]),
        beta1_(c[2]),
        gain_(c[3]),
        beta2_(c[4]),
        one_minus_beta2_(c[5]),
        shrink_(c[6]),
        step_size_(c[7]),
        eps_(c[8]),
        eps_inside_(c[9]),
        decay_(c[10]) {}

  const T grad_factor_, l2_, beta1_, gain_, beta2_, one_minus_beta2_;
  const T shrink_, step_size_, eps_, eps_inside_, decay_;
};
