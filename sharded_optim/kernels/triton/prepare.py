"""The norm, the skip, the counts and the coefficients of a step, all in float64."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from sharded_optim.kernels.formulas import Correction, Decay, Settings, Traits, Trust
from sharded_optim.kernels.triton.coefficients import COEFFICIENTS
from sharded_optim.kernels.triton.launcher import unspecialized_kernel
from sharded_optim.kernels.work import Status

(
    LR,
    WEIGHT_DECAY,
    DECAY,
    L2,
    BETA1,
    DAMPING1,
    DAMPS_FIRST_STEP,
    BETA2,
    DAMPING2,
    CORRECTION,
    EPS,
    EPS_INSIDE,
    CORRECTS_EPS,
    TRUST,
    NORM_CAP,
    MIN_RATIO,
    MAX_RATIO,
    SETTINGS,
) = map(tl.constexpr, range(len(Settings._fields) + 1))
GROUP, IS_ACTIVE, LR_RATIO, DECAYS, TERMS, TRAITS = map(
    tl.constexpr, range(len(Traits._fields) + 1)
)
DECAYS_GRADIENT, DECAYS_WEIGHT, DECAYS_DIRECTION = (tl.constexpr(int(each)) for each in Decay)
_, CORRECTS_DIRECTION, CORRECTS_RATE = (tl.constexpr(int(each)) for each in Correction)
_, TRUSTS_DECAYING, TRUSTS_ALL = (tl.constexpr(int(each)) for each in Trust)
SKIP, CALLS, SKIPS, LAST_SKIPPED_CALL = (tl.constexpr(int(place)) for place in Status)
INFINITY = tl.constexpr(math.inf)
NORM_TILE = tl.constexpr(1024)


@triton.jit
def _read_rows(
    rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, OTHER: tl.constexpr
) -> tl.tuple:
    values: tl.tuple = ()
    for column in tl.static_range(WIDTH):
        values = values + (tl.load(rows + column, mask, other=OTHER),)  # noqa: RUF005
    return values


@triton.jit
def _unscaling_factor(terms: tl.tensor, loss_scale: tl.tensor) -> tl.tensor:
    factor = 1.0 / terms
    if loss_scale is not None:
        factor = factor / tl.load(loss_scale).to(tl.float64)
    return factor


@triton.jit
def _squared_norm(
    squares: tl.tensor, traits: tl.tensor, loss_scale: tl.tensor, parameters: tl.tensor
) -> tl.tensor:
    by_lane, done = tl.zeros((NORM_TILE,), tl.float64), 0
    while done < parameters:
        numbers = done + tl.arange(0, NORM_TILE)
        rows, exists = traits + numbers * TRAITS, numbers < parameters
        factor = _unscaling_factor(tl.load(rows + TERMS, exists, other=1), loss_scale)
        scaled = tl.load(squares + numbers, exists, other=0) * factor * factor
        by_lane += tl.where(tl.load(rows + IS_ACTIVE, exists, other=0) > 0, scaled, 0.0)
        done += NORM_TILE
    return tl.sum(by_lane)


@triton.jit
def _power(beta: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Squares and multiplies distances from 1, which keeps the digits that `1 - power` needs."""
    of_result, of_square = tl.zeros(beta.shape, tl.float64), 1.0 - beta
    bits_left = tl.max(exponent)
    while bits_left > 0:
        of_product = of_result + of_square * (1.0 - of_result)
        of_result = tl.where((exponent & 1) == 1, of_product, of_result)
        of_square = of_square * (2.0 - of_square)
        exponent, bits_left = exponent >> 1, bits_left >> 1
    return 1.0 - of_result


@triton.jit
def _coefficients(s: tl.tuple, t: tl.tuple, steps: tl.tensor, grad_factor: tl.tensor) -> tl.tuple:
    """Follows `formulas.coefficients`, and returns the fields of `Coefficients` in their order."""
    root_c2 = tl.sqrt(1.0 - _power(s[BETA2], steps))
    correction = root_c2 / (1.0 - _power(s[BETA1], steps))
    in_direction = s[CORRECTION] == CORRECTS_DIRECTION
    lr, decay = s[LR] * t[LR_RATIO], s[WEIGHT_DECAY] * t[DECAYS]
    eps_factor = tl.where(in_direction & (s[CORRECTS_EPS] > 0), root_c2, 1.0)
    adapts = (s[TRUST] == TRUSTS_ALL) | ((s[TRUST] == TRUSTS_DECAYING) & (decay > 0))
    return (
        grad_factor,
        s[L2] + tl.where(s[DECAY] == DECAYS_GRADIENT, decay, 0.0),
        s[BETA1],
        tl.where((steps > 1) | (s[DAMPS_FIRST_STEP] > 0), 1.0 - s[DAMPING1], 1.0),
        s[BETA2],
        1.0 - s[DAMPING2],
        1.0 - lr * tl.where(s[DECAY] == DECAYS_WEIGHT, decay, 0.0),
        tl.where(in_direction, correction, 1.0),
        s[EPS] * eps_factor,
        s[EPS_INSIDE] * eps_factor * eps_factor,
        tl.where(s[DECAY] == DECAYS_DIRECTION, decay, 0.0),
        tl.where(s[CORRECTION] == CORRECTS_RATE, lr * correction, lr),
        s[NORM_CAP],
        tl.where(adapts, s[MIN_RATIO], 1.0),
        tl.where(adapts, s[MAX_RATIO], 1.0),
    )


@triton.jit
def _count_call(status: tl.tensor, skip: tl.tensor) -> None:
    calls, skips = tl.load(status + CALLS) + 1, tl.load(status + SKIPS) + skip
    tl.debug_barrier()  # Every thread reads the counts that one of them overwrites.
    tl.store(status + SKIP, skip)
    tl.store(status + CALLS, calls)
    tl.store(status + SKIPS, skips)
    tl.store(status + LAST_SKIPPED_CALL, calls, skip != 0)


@unspecialized_kernel
def prepare_kernel(
    settings: tl.tensor,
    traits: tl.tensor,
    coefficients: tl.tensor,
    steps: tl.tensor,
    status: tl.tensor,
    squared_norm: tl.tensor,
    squares: tl.tensor,
    loss_scale: tl.tensor,
    max_norm_bits: tl.int64,
    parameters: tl.int32,
    CLIPS: tl.constexpr,
    GUARDS: tl.constexpr,
    HAS_TOTAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program finds the same norm for itself, so that none waits for another."""
    is_first, skip = tl.program_id(0) == 0, tl.zeros((), tl.int64)
    numbers = tl.program_id(0) * TILE + tl.arange(0, TILE)
    t = _read_rows(traits + numbers * TRAITS, numbers < parameters, TRAITS, 1)
    factor = _unscaling_factor(t[TERMS], loss_scale)
    if squares is not None:
        if not HAS_TOTAL:
            total = _squared_norm(squares, traits, loss_scale, parameters)
        elif loss_scale is None:
            total = tl.load(squares)
        else:
            scale = tl.load(loss_scale).to(tl.float64)
            total = tl.load(squares) / scale / scale
        tl.store(squared_norm, total, is_first)
        if GUARDS:
            skip = 1 - (total < INFINITY).to(tl.int64)
        if CLIPS:
            excess = tl.sqrt(total) / max_norm_bits.to(tl.int64).to(tl.float64, bitcast=True)
            factor = factor / tl.where(excess < 1.0, 1.0, excess)
    if is_first:
        _count_call(status, skip)

    is_updated = (numbers < parameters) & (tl.where(skip == 0, t[IS_ACTIVE], 0.0) > 0)
    s = _read_rows(settings + t[GROUP].to(tl.int32) * SETTINGS, is_updated, SETTINGS, 0)
    advanced = tl.load(steps + numbers, is_updated, other=0) + 1
    fresh = _coefficients(s, t, advanced, factor)
    tl.debug_barrier()  # Several threads may read a step that one of them overwrites.
    tl.store(steps + numbers, advanced, is_updated)
    for column in tl.static_range(COEFFICIENTS):
        tl.store(coefficients + numbers * COEFFICIENTS + column, fresh[column], is_updated)
