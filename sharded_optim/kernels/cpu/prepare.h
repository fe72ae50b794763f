// The float64 arithmetic between measuring and updating: see kernels/formulas.py and work.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "work.h"

enum Decay { kIntoGradient, kOfWeight, kIntoDirection };
enum Correction { kUncorrected, kInDirection, kInRate };
enum Trust { kNoTensor, kDecayingTensors, kAllTensors };

struct Settings {
  double lr, weight_decay, decay, l2, beta1, damping1, damps_first_step, beta2, damping2;
  double correction, eps, eps_inside, corrects_eps, trust, norm_cap, min_ratio, max_ratio;
};

struct Traits {
  double group, is_active, lr_ratio, decays, terms;
};

struct Status {
  int64_t skip, calls, skips, last_skipped_call;
};

struct StepTables {
  const Settings* settings;
  const Traits* traits;
  Prepared* coefficients;
  int64_t* steps;
  Status* status;
  double* squared_norm;
};

struct Conditioning {
  double loss_scale, max_norm;  // Infinity stands for no clip.
  int guard;
  int has_total;  // Whether `squares` is one number: the averaged gradients' sum over all ranks.
};

inline Prepared coefficients(const Settings& s, const Traits& t, double step, double grad_factor) {
  const double c1 = 1 - std::pow(s.beta1, step), root_c2 = std::sqrt(1 - std::pow(s.beta2, step));
  const double lr = s.lr * t.lr_ratio, decay = s.weight_decay * t.decays;
  const bool in_direction = s.correction == kInDirection;
  const bool adapts = s.trust == kAllTensors || (s.trust == kDecayingTensors && decay > 0);
  const double eps_factor = in_direction && s.corrects_eps > 0 ? root_c2 : 1;
  Prepared c;
  c.grad_factor = grad_factor;
  c.l2 = s.l2 + (s.decay == kIntoGradient ? decay : 0);
  c.beta1 = s.beta1;
  c.gain = step > 1 || s.damps_first_step > 0 ? 1 - s.damping1 : 1;
  c.beta2 = s.beta2;
  c.one_minus_beta2 = 1 - s.damping2;
  c.shrink = 1 - lr * (s.decay == kOfWeight ? decay : 0);
  c.step_size = in_direction ? root_c2 / c1 : 1;
  c.eps = s.eps * eps_factor;
  c.eps_inside = s.eps_inside * eps_factor * eps_factor;
  c.decay = s.decay == kIntoDirection ? decay : 0;
  c.rate = s.correction == kInRate ? lr * (root_c2 / c1) : lr;
  c.norm_cap = s.norm_cap;
  c.min_ratio = adapts ? s.min_ratio : 1;
  c.max_ratio = adapts ? s.max_ratio : 1;
  return c;
}

inline void prepare_step(const StepTables& tables, int64_t count, const double* squares,
                         const Conditioning& conditioning) {
  const auto factor = [&](int64_t i) {
    return 1 / tables.traits[i].terms / conditioning.loss_scale;
  };
  double excess = 1;  // Of the norm over its limit.
  Status& status = *tables.status;
  status.skip = 0, ++status.calls;
  if (squares) {
    double total = 0;
    if (conditioning.has_total) total = *squares / conditioning.loss_scale / conditioning.loss_scale;
    for (int64_t i = 0; i < count && !conditioning.has_total; ++i) {
      if (tables.traits[i].is_active > 0) total += squares[i] * factor(i) * factor(i);
    }
    *tables.squared_norm = total;
    status.skip = conditioning.guard && !std::isfinite(total);
    const double ratio = std::sqrt(total) / conditioning.max_norm;
    if (std::isfinite(conditioning.max_norm) && !(ratio <= 1)) excess = ratio;
  }
  if (status.skip) {
    ++status.skips, status.last_skipped_call = status.calls;
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    const Traits& traits = tables.traits[i];
    if (traits.is_active == 0) continue;
    const Settings& settings = tables.settings[int64_t(traits.group)];
    tables.coefficients[i] = coefficients(settings, traits, ++tables.steps[i], factor(i) / excess);
  }
}

struct BlockRun {
  int64_t parameter, blocks, lines, size, lines_at;
  void* moments;
  int64_t is_fp64, completed_at;
};

struct BlockVectors {
  const double *lines, *completed;
  double* inverses;
};

template <typename Moment>
void update_run(const BlockRun& run, const Prepared& c, const BlockVectors& vectors) {
  auto* moments = static_cast<Moment*>(run.moments);
  const double* lines = vectors.lines + run.lines_at;
  double* inverses = vectors.inverses + run.lines_at;
  const double gain = c.one_minus_beta2 * (c.grad_factor * c.grad_factor);
  const double beta2 = c.beta2, eps = c.eps, size = run.size;
  const auto update = [=](int64_t block, double squares) {
    const double v = beta2 * moments[block] + gain * (squares / size);
    moments[block] = Moment(v);
    return 1 / (std::sqrt(v) + eps);
  };
  if (run.lines == 1 && run.completed_at < 0) {  // Nearly all are, and this loop is vectorised.
    for (int64_t i = 0, end = run.blocks; i < end; ++i) inverses[i] = update(i, lines[i]);
    return;
  }
  for (int64_t i = 0, at = 0; i < run.blocks; ++i, at += run.lines) {
    const double squares = run.completed_at < 0
                               ? std::accumulate(lines + at, lines + at + run.lines, 0.0)
                               : vectors.completed[run.completed_at + i];
    std::fill_n(inverses + at, run.lines, update(i, squares));
  }
}
