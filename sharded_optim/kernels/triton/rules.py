"""Each formula for a tile, operation for operation as in `kernels/reference.py`.

A rule takes the coefficients `c`, and returns its direction and then its new moments.
"""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels import formulas
from sharded_optim.kernels.triton import approximate
from sharded_optim.kernels.triton.coefficients import (
    BETA1,
    BETA2,
    DECAY,
    EPS,
    EPS_INSIDE,
    GAIN,
    GRAD_FACTOR,
    L2,
    ONE_MINUS_BETA2,
    SHRINK,
    STEP_SIZE,
)

ADAM, AMSGRAD, LION, SGD, SGD_MOMENTUM, HOLD = (
    tl.constexpr(int(each)) for each in formulas.Formula
)
LARGEST_GRADIENT = tl.constexpr(formulas.LARGEST_GRADIENT)


@triton.jit
def adam(
    c: tl.tuple,
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    v_max: tl.tensor,
    HAS_MAXIMUM: tl.constexpr,
    SATURATES: tl.constexpr,
    APPROXIMATE: tl.constexpr,
) -> tl.tuple:
    g = g.to(p.dtype) * c[GRAD_FACTOR] + c[L2] * p
    if SATURATES:
        g = tl.clamp(g, -LARGEST_GRADIENT, LARGEST_GRADIENT, propagate_nan=tl.PropagateNan.ALL)
    m = c[BETA1] * m + c[GAIN] * g
    v = c[BETA2] * v + c[ONE_MINUS_BETA2] * g * g
    v_max = tl.where(v_max > v, v_max, v) if HAS_MAXIMUM else v
    numerator, radicand = c[STEP_SIZE] * m, v_max + c[EPS_INSIDE]
    if APPROXIMATE:
        u = approximate.add_quotient(c[DECAY] * p, numerator, radicand, c[EPS])
    elif p.dtype == tl.float64:
        u = numerator / (tl.sqrt(radicand) + c[EPS]) + c[DECAY] * p
    else:  # In fp32, Triton's plain root and quotient are not correctly rounded.
        u = tl.div_rn(numerator, tl.sqrt_rn(radicand) + c[EPS]) + c[DECAY] * p
    return u, m, v, v_max


@triton.jit
def adam_mini(c: tl.tuple, g: tl.tensor, m: tl.tensor, inverse: tl.tensor) -> tl.tuple:
    m = c[BETA1] * m + c[GAIN] * (g.to(m.dtype) * c[GRAD_FACTOR])
    return c[STEP_SIZE] * m * inverse, m


@triton.jit
def lion(c: tl.tuple, g: tl.tensor, m: tl.tensor) -> tl.tuple:
    g = g.to(m.dtype) * c[GRAD_FACTOR]
    blend = c[BETA1] * m + c[GAIN] * g
    # Zero and NaN are their own signs, so that NaN reaches the weight.
    sign = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
    return c[STEP_SIZE] * sign, c[BETA2] * m + c[ONE_MINUS_BETA2] * g


@triton.jit
def sgd(c: tl.tuple, p: tl.tensor, g: tl.tensor) -> tl.tensor:
    return c[STEP_SIZE] * (g.to(p.dtype) * c[GRAD_FACTOR] + c[L2] * p)


@triton.jit
def sgd_momentum(c: tl.tuple, p: tl.tensor, g: tl.tensor, m: tl.tensor) -> tl.tuple:
    g = g.to(p.dtype) * c[GRAD_FACTOR] + c[L2] * p
    m = c[BETA1] * m + c[GAIN] * g
    return c[STEP_SIZE] * (c[BETA2] * m + c[ONE_MINUS_BETA2] * g), m


@triton.jit
def descend(c: tl.tuple, p: tl.tensor, u: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    return tl.fma(p, c[SHRINK], u * -1.0) if APPROXIMATE else p * c[SHRINK] - u
