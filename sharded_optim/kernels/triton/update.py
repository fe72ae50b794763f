"""The fused update, and LAMB's trial of it."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.triton import rules
from sharded_optim.kernels.triton.average import move_average
from sharded_optim.kernels.triton.coefficients import COEFFICIENTS, RATE, read_at_rate, trust_ratio
from sharded_optim.kernels.triton.floats import draw_noise, mix, read_float
from sharded_optim.kernels.triton.launcher import unspecialized_kernel
from sharded_optim.kernels.triton.masters import decode_master, encode_master
from sharded_optim.kernels.triton.moments import (
    LAST_UNSCALED,
    coarseness,
    decode_moment,
    encode_moment,
)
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
    COLUMNS,
    NO_AXIS,
    ROWS,
    count_chunks,
    divide_blocks,
    divide_positions,
    find_chunk,
    full_tile,
    has_axis,
    ragged_tile,
)
from sharded_optim.kernels.triton.totals import add_up, finishes_row


@triton.jit
def _decode(
    row: tl.tensor, tile: tl.tuple, VARIANT: tl.constexpr, SM: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """Every rule reads the gradient and the master."""
    g = read_float(row + AT_GRAD, tile, VARIANT[1], ALIGNED, SM)
    p = decode_master(row + AT_WEIGHT, row + AT_MASTER, tile, VARIANT[0], VARIANT[2], SM, ALIGNED)
    return g, p


@triton.jit
def _noise_stream(row: tl.tensor, steps: tl.tensor, key: tl.tensor) -> tl.tensor:
    parameter = tl.load(row + AT_PARAMETER)
    return mix(tl.load(steps + parameter).to(tl.uint32) + mix(key.to(tl.uint32) + mix(parameter)))


@triton.jit
def _first_number(row: tl.tensor, begin: tl.tensor) -> tl.tensor:
    return tl.load(row + AT_ORIGIN) + tl.load(row + AT_START) + begin


@triton.jit
def _noise(
    row: tl.tensor, tile: tl.tuple, stream: tl.tensor, HAS_GAPS: tl.constexpr, FULL: tl.constexpr
) -> tl.tuple:
    if HAS_GAPS:
        runs, rest = divide_positions(row, tile, tl.load(row + AT_RUN))
        numbers = runs * tl.load(row + AT_PITCH) + rest + tl.load(row + AT_ORIGIN)
        noise = draw_noise(stream, numbers >> 32, numbers)
    elif FULL:
        first = _first_number(row, tile[0])
        noise = draw_noise(stream, first >> 32, first.to(tl.uint32) + tile[1].to(tl.uint32))
    else:
        numbers = _first_number(row, tile[0]) + tile[1]
        noise = draw_noise(stream, numbers >> 32, numbers)
    return noise


@triton.jit
def _inverses(
    row: tl.tensor,
    tile: tl.tuple,
    inverses: tl.tensor,
    dtype: tl.constexpr,
    AXIS: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    """That of each element's line. No block of a full tile reaches into more than two rows."""
    own = inverses + (tl.load(row + AT_LINES_AT) - tl.load(row + AT_FIRST_LINE))
    if FULL:
        rows, columns, left = divide_blocks(row, tile, tl.load(row + AT_WIDTH))
        within = tl.arange(0, 256)[None, :]
        if AXIS == ROWS:
            following = tl.load(own + rows + 1, left < 256, other=0).to(dtype)
            values = tl.where(within < left, tl.load(own + rows).to(dtype), following)
        else:
            values = tl.load(own + tl.where(within < left, columns + within, within - left))
    else:
        rows, columns = divide_positions(row, tile, tl.load(row + AT_WIDTH))
        values = tl.load(own + (rows if AXIS == ROWS else columns), tile[2], other=0)
    return values.to(dtype)


@triton.jit
def _update_tile(
    row: tl.tensor,
    tile: tl.tuple,
    inputs: tl.tuple,
    inverses: tl.tensor,
    VARIANT: tl.constexpr,
    AXIS: tl.constexpr,
    ALIGNED: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    """Returns the gradients' sum of squares, which is compiled away where it is not used."""
    c, stream = inputs
    FIRST: tl.constexpr = VARIANT[3]
    SECOND: tl.constexpr = VARIANT[4]
    FORMULA: tl.constexpr = VARIANT[5]
    STOCHASTIC: tl.constexpr = VARIANT[6]
    TEMPERS_NOISE: tl.constexpr = VARIANT[7]
    SM: tl.constexpr = VARIANT[9]
    # A field that the formula does not keep has no address.
    HAS_FIRST: tl.constexpr = FORMULA != rules.SGD
    HAS_MAXIMUM: tl.constexpr = FORMULA == rules.AMSGRAD
    HAS_SECOND: tl.constexpr = HAS_MAXIMUM or (FORMULA == rules.ADAM and AXIS == NO_AXIS)

    g, p = _decode(row, tile, VARIANT, SM, ALIGNED)
    if HAS_FIRST:
        m = decode_moment(row + AT_FIRST, tile, FIRST, p.dtype, SM, ALIGNED)
    if HAS_SECOND:
        v = decode_moment(row + AT_SECOND, tile, SECOND, p.dtype, SM, ALIGNED)
        v_max = v
    if HAS_MAXIMUM:
        v_max = decode_moment(row + AT_SECOND_MAX, tile, SECOND, p.dtype, SM, ALIGNED)

    if FORMULA == rules.SGD:
        u = rules.sgd(c, p, g)
    elif FORMULA == rules.SGD_MOMENTUM:
        u, m = rules.sgd_momentum(c, p, g, m)
    elif FORMULA == rules.LION:
        u, m = rules.lion(c, g, m)
    elif AXIS == NO_AXIS:
        u, m, v, v_max = rules.adam(
            c, p, g, m, v, v_max, HAS_MAXIMUM, SECOND > LAST_UNSCALED, SM != 0
        )
    else:
        inverse = _inverses(row, tile, inverses, p.dtype, AXIS, FULL)
        u, m = rules.adam_mini(c, g, m, inverse)
    # Padding must not reach a scale. With eps = 0 it is NaN.
    p = tl.where(tile[2], rules.descend(c, p, u, HAS_SECOND and SM != 0), 0.0)

    if STOCHASTIC:
        for_m, for_v, for_p = _noise(row, tile, stream, VARIANT[8], FULL)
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
        SM,
        ALIGNED,
    )
    if HAS_FIRST:
        encode_moment(row + AT_FIRST, tile, m, for_m, FIRST, STOCHASTIC, SM, ALIGNED)
    if HAS_SECOND:
        encode_moment(row + AT_SECOND, tile, v, for_v, SECOND, STOCHASTIC, SM, ALIGNED)
    if HAS_MAXIMUM:
        encode_moment(row + AT_SECOND_MAX, tile, v_max, for_v, SECOND, STOCHASTIC, SM, ALIGNED)
    return sum_of_squares(g)


@triton.jit
def _update_chunk(
    row: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    inputs: tl.tuple,
    inverses: tl.tensor,
    VARIANT: tl.constexpr,
    AXIS: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    STOCHASTIC: tl.constexpr = VARIANT[6]
    total, done, bulk = tl.zeros((), tl.float64), 0, count - count % (BLOCKS * 256)
    if AXIS != NO_AXIS:
        bulk = tl.where(tl.load(row + AT_WIDTH) < 256, 0, bulk)
    if STOCHASTIC:  # The numbers of a full tile's elements share their upper half.
        first = _first_number(row, begin)
        bulk = tl.where(first >> 32 == (first + count - 1) >> 32, bulk, 0)
    while done < bulk:
        tile = full_tile(begin + done, BLOCKS)
        total += _update_tile(row, tile, inputs, inverses, VARIANT, AXIS, ALIGNED, True)
        done += BLOCKS * 256
    while done < count:
        ragged = ragged_tile(begin + done, count - done)
        total += _update_tile(row, ragged, inputs, inverses, VARIANT, AXIS, ALIGNED, False)
        done += 256
    return total


# Never autotune this kernel: each trial would apply the update again.
@unspecialized_kernel
def update_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    firsts: tl.tensor,
    tickets: tl.tensor,
    coefficients: tl.tensor,
    steps: tl.tensor,
    skip: tl.tensor,
    noise_key: tl.int32,
    inverses: tl.tensor,
    trial_squares: tl.tensor,
    average_gains: tl.tensor,
    trial_stride: tl.int64,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    MASTER: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    FORMULA: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    TEMPERS_NOISE: tl.constexpr,
    HAS_GAPS: tl.constexpr,
    SM: tl.constexpr,
    AXES: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """`SM` is the NVIDIA architecture whose approximations may be used, or 0 for none."""
    if tl.load(skip) == 0:
        VARIANT: tl.constexpr = (
            WEIGHT, GRAD, MASTER, FIRST, SECOND, FORMULA, STOCHASTIC, TEMPERS_NOISE, HAS_GAPS, SM
        )  # fmt: skip
        row, begin, count, place = find_chunk(table, chunk_rows, CHUNK)
        parameter = tl.load(row + AT_PARAMETER)
        own = coefficients + parameter * COEFFICIENTS
        rate = tl.load(own + RATE)
        if trial_squares is not None:
            of_weights = trial_squares + parameter
            rate *= trust_ratio(own, tl.load(of_weights), tl.load(of_weights + trial_stride))
        inputs = read_at_rate(own, rate, WEIGHT), _noise_stream(row, steps, noise_key)
        total = tl.zeros((), tl.float64)
        for AXIS in tl.static_range(COLUMNS + 1):
            if (AXES >> AXIS) & 1 and FORMULA != rules.HOLD:  # noqa: SIM102 (only this test is made when compiling)
                if has_axis(row, AXIS, AXES):
                    total = _update_chunk(
                        row, begin, count, inputs, inverses, VARIANT, AXIS, ALIGNED, BLOCKS
                    )
        if average_gains is not None:
            gain = tl.load(average_gains + parameter)
            move_average(row, begin, count, gain, WEIGHT, MASTER, ALIGNED, BLOCKS)
        if partials is not None:
            tl.store(partials + place, total)
            chunks = count_chunks(row, CHUNK)
            if finishes_row(row, tickets, 1, chunks):
                add_up(row, chunks, partials, totals, firsts)


@triton.jit
def _try_tile(
    row: tl.tensor, tile: tl.tuple, c: tl.tuple, VARIANT: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    g, p = _decode(row, tile, VARIANT, 0, ALIGNED)
    m = decode_moment(row + AT_FIRST, tile, VARIANT[3], p.dtype, 0, ALIGNED)
    v = decode_moment(row + AT_SECOND, tile, VARIANT[4], p.dtype, 0, ALIGNED)
    u, m, v, _ = rules.adam(c, p, g, m, v, v, False, VARIANT[4] > LAST_UNSCALED, False)
    return sum_of_squares(p), sum_of_squares(tl.where(tile[2], u, 0.0))


@unspecialized_kernel
def trial_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    firsts: tl.tensor,
    tickets: tl.tensor,
    partials_stride: tl.int64,
    totals_stride: tl.int64,
    coefficients: tl.tensor,
    skip: tl.tensor,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    MASTER: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    if tl.load(skip) == 0:
        VARIANT: tl.constexpr = (WEIGHT, GRAD, MASTER, FIRST, SECOND)
        row, begin, count, place = find_chunk(table, chunk_rows, CHUNK)
        c = read_at_rate(coefficients + tl.load(row + AT_PARAMETER) * COEFFICIENTS, 1.0, WEIGHT)
        of_p, of_u, done = tl.zeros((), tl.float64), tl.zeros((), tl.float64), 0
        while done + BLOCKS * 256 <= count:
            p, u = _try_tile(row, full_tile(begin + done, BLOCKS), c, VARIANT, ALIGNED)
            of_p, of_u, done = of_p + p, of_u + u, done + BLOCKS * 256
        while done < count:
            p, u = _try_tile(row, ragged_tile(begin + done, count - done), c, VARIANT, ALIGNED)
            of_p, of_u, done = of_p + p, of_u + u, done + 256
        tl.store(partials + place, of_p)
        tl.store(partials + partials_stride + place, of_u)
        chunks = count_chunks(row, CHUNK)
        if finishes_row(row, tickets, 1, chunks):
            add_up(row, chunks, partials, totals, firsts)
            add_up(row, chunks, partials + partials_stride, totals + totals_stride, firsts)
