"""The fused update, and LAMB's trial of it."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.triton.floats import FP64, draw_noise, mix, read_float
from sharded_optim.kernels.triton.masters import decode_master, encode_master
from sharded_optim.kernels.triton.moments import coarseness, decode_moment, encode_moment
from sharded_optim.kernels.triton.squares import sum_of_squares
from sharded_optim.kernels.triton.table import (
    AT_FIRST,
    AT_FIRST_LINE,
    AT_GRAD,
    AT_LINES_AT,
    AT_MASTER,
    AT_ORIGIN,
    AT_PARAMETER,
    AT_PITCH,
    AT_RUN,
    AT_SECOND,
    AT_SECOND_MAX,
    AT_START,
    AT_WEIGHT,
    AT_WIDTH,
    NO_AXIS,
    ROWS,
    divide_positions,
    find_chunk,
    make_tile,
)
from sharded_optim.rules.adam import Coefficients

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
    COEFFICIENTS,
) = map(tl.constexpr, range(len(Coefficients._fields) + 1))


@triton.jit
def _get(c: tl.tensor, NAME: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """`c` points at the parameter's coefficients."""
    return tl.load(c + NAME).to(like.dtype)


@triton.jit
def _adam(
    c: tl.tensor,
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    v_max: tl.tensor,
    AMSGRAD: tl.constexpr,
) -> tl.tuple:
    """`direction` of rules/adam.py."""
    g = g.to(p.dtype) * _get(c, GRAD_FACTOR, p) + _get(c, L2, p) * p
    m = _get(c, BETA1, p) * m + _get(c, GAIN, p) * g
    v = _get(c, BETA2, p) * v + _get(c, ONE_MINUS_BETA2, p) * g * g
    v_max = tl.where(v_max > v, v_max, v) if AMSGRAD else v
    numerator, radicand = _get(c, STEP_SIZE, p) * m, v_max + _get(c, EPS_INSIDE, p)
    # In fp32, Triton's plain root and quotient are approximations.
    if p.dtype == tl.float64:
        u = numerator / (tl.sqrt(radicand) + _get(c, EPS, p))
    else:
        u = tl.div_rn(numerator, tl.sqrt_rn(radicand) + _get(c, EPS, p))
    return u + _get(c, DECAY, p) * p, m, v, v_max


@triton.jit
def _adam_mini(c: tl.tensor, g: tl.tensor, m: tl.tensor, inverse: tl.tensor) -> tl.tuple:
    """`direction` of rules/adam_mini.py."""
    m = _get(c, BETA1, m) * m + _get(c, GAIN, m) * (g.to(m.dtype) * _get(c, GRAD_FACTOR, m))
    return _get(c, STEP_SIZE, m) * m * inverse, m


@triton.jit
def _decode(
    row: tl.tensor, tile: tl.tuple, VARIANT: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """What every rule reads: the gradient, the master and the first moment."""
    g = read_float(row + AT_GRAD, tile, VARIANT[1], ALIGNED)
    p = decode_master(row + AT_WEIGHT, row + AT_MASTER, tile, VARIANT[0], VARIANT[2], ALIGNED)
    WIDE: tl.constexpr = tl.float64 if VARIANT[0] == FP64 else tl.float32
    return g, p, decode_moment(row + AT_FIRST, tile, VARIANT[3], WIDE, ALIGNED)


@triton.jit
def _noise(
    row: tl.tensor, tile: tl.tuple, steps: tl.tensor, key: tl.tensor, HAS_GAPS: tl.constexpr
) -> tl.tuple:
    parameter = tl.load(row + AT_PARAMETER)
    if HAS_GAPS:
        runs, rest = divide_positions(row, tile, tl.load(row + AT_RUN))
        elements = runs * tl.load(row + AT_PITCH) + rest + tl.load(row + AT_ORIGIN)
    else:
        elements = tl.load(row + AT_ORIGIN) + tl.load(row + AT_START) + tile[0] + tile[1]
    step = tl.load(steps + parameter).to(tl.uint32)
    return draw_noise(mix(step + mix(key.to(tl.uint32) + mix(parameter))), elements)


@triton.jit
def _update_tile(
    row: tl.tensor, tile: tl.tuple, inputs: tl.tuple, VARIANT: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Returns the gradients' sum of squares, which is compiled away where it is not used."""
    coefficients, steps, inverses, noise_key = inputs
    FIRST: tl.constexpr = VARIANT[3]
    SECOND: tl.constexpr = VARIANT[4]
    AMSGRAD: tl.constexpr = VARIANT[5]
    STOCHASTIC: tl.constexpr = VARIANT[6]
    TEMPERS_NOISE: tl.constexpr = VARIANT[7]
    AXIS: tl.constexpr = VARIANT[8]
    c = coefficients + tl.load(row + AT_PARAMETER) * COEFFICIENTS

    g, p, m = _decode(row, tile, VARIANT, ALIGNED)
    if AXIS == NO_AXIS:
        v = decode_moment(row + AT_SECOND, tile, SECOND, p.dtype, ALIGNED)
        v_max = decode_moment(row + AT_SECOND_MAX, tile, SECOND, p.dtype, ALIGNED) if AMSGRAD else v
        u, m, v, v_max = _adam(c, p, g, m, v, v_max, AMSGRAD)
    else:
        rows, columns = divide_positions(row, tile, tl.load(row + AT_WIDTH))
        own = inverses + (tl.load(row + AT_LINES_AT) - tl.load(row + AT_FIRST_LINE))
        inverse = tl.load(own + (rows if AXIS == ROWS else columns), tile[2], other=0).to(p.dtype)
        u, m = _adam_mini(c, g, m, inverse)
    # Padding must not reach a scale. With eps = 0 it is NaN.
    p = tl.where(tile[2], p * _get(c, SHRINK, p) - u, 0.0)

    if STOCHASTIC:
        for_m, for_v, for_p = _noise(row, tile, steps, noise_key, VARIANT[9])
    else:
        for_m = tl.full((), 0x8000, tl.int32)
        for_v, for_p = for_m, for_m
    if TEMPERS_NOISE:
        limit = coarseness(m, FIRST)
        for_m = tl.where(v < limit * limit if AXIS == NO_AXIS else inverse * limit > 1, 0, for_m)
    # Several threads may read a value that one of them is about to overwrite.
    tl.debug_barrier()
    encode_master(
        row + AT_WEIGHT,
        row + AT_MASTER,
        tile,
        p,
        for_p,
        VARIANT[0],
        VARIANT[2],
        STOCHASTIC,
        ALIGNED,
    )
    encode_moment(row + AT_FIRST, tile, m, for_m, FIRST, STOCHASTIC, ALIGNED)
    if AXIS == NO_AXIS:
        encode_moment(row + AT_SECOND, tile, v, for_v, SECOND, STOCHASTIC, ALIGNED)
    if AMSGRAD:
        encode_moment(row + AT_SECOND_MAX, tile, v_max, for_v, SECOND, STOCHASTIC, ALIGNED)
    return sum_of_squares(g)


# Never autotune this kernel: each trial would apply the update again.
@triton.jit(do_not_specialize=["noise_key"])
def update_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    squares: tl.tensor,
    coefficients: tl.tensor,
    steps: tl.tensor,
    skip: tl.tensor,
    inverses: tl.tensor,
    noise_key: tl.int32,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    MASTER: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    AMSGRAD: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    TEMPERS_NOISE: tl.constexpr,
    AXIS: tl.constexpr,
    HAS_GAPS: tl.constexpr,
    MEASURE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    if tl.load(skip) == 0:
        VARIANT: tl.constexpr = (
            WEIGHT, GRAD, MASTER, FIRST, SECOND, AMSGRAD, STOCHASTIC, TEMPERS_NOISE, AXIS, HAS_GAPS
        )  # fmt: skip
        inputs = coefficients, steps, inverses, noise_key
        row, begin, count, place = find_chunk(table, chunk_rows, BLOCKS)
        if count == BLOCKS * 256:
            total = _update_tile(
                row, make_tile(begin, count, BLOCKS, True), inputs, VARIANT, ALIGNED
            )
        else:
            total = _update_tile(
                row, make_tile(begin, count, BLOCKS, False), inputs, VARIANT, ALIGNED
            )
        if MEASURE:
            tl.store(squares + place, total)


@triton.jit
def _try_tile(
    row: tl.tensor, tile: tl.tuple, c: tl.tensor, VARIANT: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    g, p, m = _decode(row, tile, VARIANT, ALIGNED)
    v = decode_moment(row + AT_SECOND, tile, VARIANT[4], p.dtype, ALIGNED)
    u, m, v, _ = _adam(c, p, g, m, v, v, False)
    return sum_of_squares(p), sum_of_squares(tl.where(tile[2], u, 0.0))


@triton.jit
def trial_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    weights: tl.tensor,
    directions: tl.tensor,
    coefficients: tl.tensor,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    MASTER: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    VARIANT: tl.constexpr = (WEIGHT, GRAD, MASTER, FIRST, SECOND)
    row, begin, count, place = find_chunk(table, chunk_rows, BLOCKS)
    c = coefficients + tl.load(row + AT_PARAMETER) * COEFFICIENTS
    if count == BLOCKS * 256:
        of_p, of_u = _try_tile(row, make_tile(begin, count, BLOCKS, True), c, VARIANT, ALIGNED)
    else:
        of_p, of_u = _try_tile(row, make_tile(begin, count, BLOCKS, False), c, VARIANT, ALIGNED)
    tl.store(weights + place, of_p)
    tl.store(directions + place, of_u)
