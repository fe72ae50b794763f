"""The kernels. One launch covers a work table, and one program a chunk of one of its rows."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels import work
from sharded_optim.kernels.triton.floats import FP64, draw_noise, mix, read_float
from sharded_optim.kernels.triton.masters import decode_master, encode_master
from sharded_optim.kernels.triton.moments import decode_moment, encode_moment

(
    AT_GRAD,
    AT_WEIGHT,
    AT_MASTER,
    AT_FIRST,
    AT_SECOND,
    AT_SECOND_MAX,
    AT_LENGTH,
    AT_PARAMETER,
    AT_START,
    AT_FIRST_CHUNK,
) = (tl.constexpr(int(column)) for column in work.Column)
ROW_WIDTH = tl.constexpr(work.ROW_WIDTH)


@triton.jit
def _find_chunk(table: tl.tensor, chunk_rows: tl.tensor, BLOCKS: tl.constexpr) -> tl.tuple:
    """This program's row of the table, its first element (64-bit) and how many it has."""
    chunk = tl.program_id(0)
    row = table + tl.load(chunk_rows + chunk).to(tl.int64) * ROW_WIDTH
    begin = (chunk - tl.load(row + AT_FIRST_CHUNK)) * (BLOCKS * 256)
    return row, begin, tl.minimum(tl.load(row + AT_LENGTH) - begin, BLOCKS * 256).to(tl.int32)


@triton.jit
def _tile(begin: tl.tensor, count: tl.tensor, BLOCKS: tl.constexpr, FULL: tl.constexpr) -> tl.tuple:
    """A mask that may end anywhere forces narrow accesses, so a full tile has a constant one."""
    offsets = tl.arange(0, BLOCKS)[:, None] * 256 + tl.arange(0, 256)[None, :]
    mask = tl.full(offsets.shape, 1, tl.int1) if FULL else offsets < count
    return begin, offsets, mask, count


@triton.jit
def _sum_of_squares(grad: tl.tensor) -> tl.tensor:
    wide = grad.to(tl.float64)
    return tl.sum(wide * wide)


@triton.jit
def sum_of_squares_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    squares: tl.tensor,
    GRAD: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, begin, count = _find_chunk(table, chunk_rows, BLOCKS)
    if count == BLOCKS * 256:
        grad = read_float(row + AT_GRAD, _tile(begin, count, BLOCKS, True), GRAD, ALIGNED)
        total = _sum_of_squares(grad)
    else:
        grad = read_float(row + AT_GRAD, _tile(begin, count, BLOCKS, False), GRAD, ALIGNED)
        total = _sum_of_squares(grad)
    tl.store(squares + tl.program_id(0), total)


@triton.jit
def _adam_rule(
    c: tl.tensor,
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    v_max: tl.tensor,
    AMSGRAD: tl.constexpr,
) -> tl.tuple:
    """rules/adam.py. `c` points at the parameter's coefficients."""
    l2, beta1 = tl.load(c).to(p.dtype), tl.load(c + 1).to(p.dtype)
    one_minus_beta1, beta2 = tl.load(c + 2).to(p.dtype), tl.load(c + 3).to(p.dtype)
    one_minus_beta2, shrink = tl.load(c + 4).to(p.dtype), tl.load(c + 5).to(p.dtype)
    step_size, eps = tl.load(c + 6).to(p.dtype), tl.load(c + 7).to(p.dtype)
    g = g + l2 * p
    m = beta1 * m + one_minus_beta1 * g
    v = beta2 * v + one_minus_beta2 * g * g
    v_max = tl.where(v_max > v, v_max, v) if AMSGRAD else v
    # In fp32, Triton's plain root and quotient are approximations.
    if p.dtype == tl.float64:
        update = step_size * m / (tl.sqrt(v_max) + eps)
    else:
        update = tl.div_rn(step_size * m, tl.sqrt_rn(v_max) + eps)
    return p * shrink - update, m, v, v_max


@triton.jit
def _adam_tile(
    row: tl.tensor, tile: tl.tuple, inputs: tl.tuple, VARIANT: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Returns the gradients' sum of squares, which is compiled away where it is not used."""
    coefficients, steps, grad_factor, noise_key = inputs
    WEIGHT: tl.constexpr = VARIANT[0]
    MASTER: tl.constexpr = VARIANT[2]
    FIRST: tl.constexpr = VARIANT[3]
    SECOND: tl.constexpr = VARIANT[4]
    AMSGRAD: tl.constexpr = VARIANT[5]
    STOCHASTIC: tl.constexpr = VARIANT[6]
    WIDE: tl.constexpr = tl.float64 if WEIGHT == FP64 else tl.float32
    parameter = tl.load(row + AT_PARAMETER)

    grad = read_float(row + AT_GRAD, tile, VARIANT[1], ALIGNED)
    p = decode_master(row + AT_WEIGHT, row + AT_MASTER, tile, WEIGHT, MASTER, ALIGNED)
    m = decode_moment(row + AT_FIRST, tile, FIRST, WIDE, ALIGNED)
    v = decode_moment(row + AT_SECOND, tile, SECOND, WIDE, ALIGNED)
    v_max = decode_moment(row + AT_SECOND_MAX, tile, SECOND, WIDE, ALIGNED) if AMSGRAD else v

    g = grad.to(WIDE) * tl.load(grad_factor).to(WIDE)
    p, m, v, v_max = _adam_rule(coefficients + parameter * 8, p, g, m, v, v_max, AMSGRAD)
    p = tl.where(tile[2], p, 0.0)  # Padding must not reach a scale. With eps = 0 it is NaN.

    if STOCHASTIC:
        stream = mix(tl.load(steps + parameter).to(tl.uint32) + mix(noise_key + parameter))
        blocks = tl.arange(0, p.shape[0])[:, None]
        first_elements = tl.load(row + AT_START) + tile[0] + blocks * 256
        for_m, for_v, for_p = draw_noise(stream, first_elements, tl.arange(0, 256)[None, :])
    else:
        for_m = tl.full((), 0x8000, tl.int32)
        for_v, for_p = for_m, for_m
    # Several threads may read a value that one of them is about to overwrite.
    tl.debug_barrier()
    encode_master(
        row + AT_WEIGHT, row + AT_MASTER, tile, p, for_p, WEIGHT, MASTER, STOCHASTIC, ALIGNED
    )
    encode_moment(row + AT_FIRST, tile, m, for_m, FIRST, STOCHASTIC, ALIGNED)
    encode_moment(row + AT_SECOND, tile, v, for_v, SECOND, STOCHASTIC, ALIGNED)
    if AMSGRAD:
        encode_moment(row + AT_SECOND_MAX, tile, v_max, for_v, SECOND, STOCHASTIC, ALIGNED)
    return _sum_of_squares(grad)


# Never autotune this kernel: each trial would apply the update again.
@triton.jit(do_not_specialize=["noise_key"])
def adam_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    squares: tl.tensor,
    coefficients: tl.tensor,
    steps: tl.tensor,
    grad_factor: tl.tensor,
    skip: tl.tensor,
    noise_key: tl.int32,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    MASTER: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    AMSGRAD: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    MEASURE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    if tl.load(skip) == 0:
        VARIANT: tl.constexpr = (WEIGHT, GRAD, MASTER, FIRST, SECOND, AMSGRAD, STOCHASTIC)
        inputs = coefficients, steps, grad_factor, noise_key
        row, begin, count = _find_chunk(table, chunk_rows, BLOCKS)
        if count == BLOCKS * 256:
            total = _adam_tile(row, _tile(begin, count, BLOCKS, True), inputs, VARIANT, ALIGNED)
        else:
            total = _adam_tile(row, _tile(begin, count, BLOCKS, False), inputs, VARIANT, ALIGNED)
        if MEASURE:
            tl.store(squares + tl.program_id(0), total)
