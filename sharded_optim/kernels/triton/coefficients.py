"""Reads a parameter's row of `Coefficients`, and applies its rate and trust ratio."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.formulas import Coefficients
from sharded_optim.kernels.triton.floats import FP64

(
    GRAD_FACTOR,
    L2,
    BETA1,
    GAIN,
    BETA2,
    ONE_MINUS_BETA2,
    SHRINK,
    STEP_SIZE,
    EPS,
    EPS_INSIDE,
    DECAY,
    RATE,
    NORM_CAP,
    MIN_RATIO,
    MAX_RATIO,
    COEFFICIENTS,
) = map(tl.constexpr, range(len(Coefficients._fields) + 1))


@triton.jit
def trust_ratio(
    own: tl.tensor, weight_squares: tl.tensor, direction_squares: tl.tensor
) -> tl.tensor:
    """Follows `formulas.trust_ratios`. The comparisons are written so that NaN stays."""
    cap, low, high = tl.load(own + NORM_CAP), tl.load(own + MIN_RATIO), tl.load(own + MAX_RATIO)
    is_one = ((low == 1) & (high == 1)) | (weight_squares == 0) | (direction_squares == 0)
    norm = tl.sqrt(weight_squares)
    ratio = tl.where(norm > cap, cap, norm) / tl.sqrt(tl.where(is_one, 1.0, direction_squares))
    ratio = tl.where(ratio < low, low, ratio)
    return tl.where(is_one, 1.0, tl.where(ratio > high, high, ratio))


@triton.jit
def read_at_rate(own: tl.tensor, rate: tl.tensor, WEIGHT: tl.constexpr) -> tl.tuple:
    """Returns the coefficients that the rules use, narrowed once the float64 `rate` is in them."""
    values: tl.tuple = ()
    for name in tl.static_range(RATE):
        value = tl.load(own + name)
        if name == STEP_SIZE or name == DECAY:  # noqa: SIM109 (Triton has no `in`)
            value *= rate
        value = value.to(tl.float64 if WEIGHT == FP64 else tl.float32)
        values = values + (value,)  # noqa: RUF005 (Triton cannot unpack)
    return values
