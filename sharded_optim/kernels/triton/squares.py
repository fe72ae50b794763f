"""Sums of squared gradients, for each chunk or for each line.

Partial sums in fp32 keep a relative error under 1e-10, unless all their gradients are subnormal.
"""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.triton.floats import bits_of, float_of, read_float
from sharded_optim.kernels.triton.launcher import WARPS, unspecialized_kernel
from sharded_optim.kernels.triton.table import (
    AT_FIRST_LINE,
    AT_GRAD,
    AT_LENGTH,
    AT_LINES,
    AT_START,
    AT_SUMS_AT,
    AT_WIDTH,
    COLUMNS,
    NO_AXIS,
    ROWS,
    count_chunks,
    find_row,
    full_tile,
    has_axis,
    ragged_tile,
)
from sharded_optim.kernels.triton.totals import add_up, finishes_row
from sharded_optim.kernels.work import DTYPE_NUMBERS
from sharded_optim.layout.blocks import Axis

LINE_TILE = tl.constexpr(1024)
LINE_LAYERS = tl.constexpr(8)  # So many tiles are read at once, and summed in fp32.
THREADS = tl.constexpr(32 * WARPS)
BYTES = tl.constexpr(tuple(dtype.itemsize for dtype in DTYPE_NUMBERS))
NO_LINES = tl.constexpr(1 << Axis.NONE)


@triton.jit
def sum_of_squares(values: tl.tensor) -> tl.tensor:
    """For tails, and for kernels that move enough bytes to hide fp64's time."""
    wide = values.to(tl.float64)
    return tl.sum(wide * wide)


@triton.jit
def _partial_sums(x: tl.tensor, IS_16_BIT: tl.constexpr) -> tl.tensor:
    """Sums at most 32 squares along the first axis, and widens only the sums to fp64.

    Most cards do fp64 at 1/64 of the speed. A power of two brings the largest value near 4, so
    nothing overflows. Each square is then a multiple of 2^-15, and those add exactly, plus a rest.
    Every fused product is exact, so the interpreter, which fuses nothing, gets the same values.
    """
    tl.static_assert(x.shape[0] <= 32)
    if x.dtype == tl.float64:
        sums = tl.sum(x * x, axis=0)
    else:
        exponent = tl.minimum(tl.maximum(bits_of(tl.max(tl.abs(x), axis=0)) >> 23, 1), 254)
        y = x * tl.expand_dims(float_of((255 - exponent) << 23), 0)
        if IS_16_BIT:
            coarse = tl.fma(y, y, 256.0) - 256.0
            rest = tl.fma(y, y, -coarse)
        else:
            coarse = (y * y + 256.0) - 256.0
            high = float_of(bits_of(y) & -4096)
            low = y - high
            rest = tl.fma(low, low, tl.fma(high + high, low, tl.fma(high, high, -coarse)))
        of_coarse = tl.sum(coarse, axis=0)
        # The rest of an infinity is NaN.
        of_rest = tl.where(of_coarse <= 512.0, tl.sum(rest, axis=0), 0.0)
        unscale = ((2 * exponent + (1023 - 256)).to(tl.int64) << 52).to(tl.float64, bitcast=True)
        sums = (of_coarse.to(tl.float64) + of_rest.to(tl.float64)) * unscale
    return sums


@triton.jit
def _measure_chunk(
    row: tl.tensor,
    number: tl.tensor,
    own: tl.tensor,
    GRAD: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    begin = number * CHUNK
    count = tl.minimum(tl.load(row + AT_LENGTH) - begin, CHUNK).to(tl.int32)
    if count == CHUNK:
        values = read_float(row + AT_GRAD, full_tile(begin, CHUNK // 256), GRAD, ALIGNED)
        # A thread loads 16 bytes at a time. So arranged, each column is already in one thread.
        RUN: tl.constexpr = 16 // BYTES[GRAD]
        runs = tl.reshape(values, (CHUNK // THREADS // RUN, THREADS, RUN))
        by_thread = tl.reshape(tl.permute(runs, (0, 2, 1)), (CHUNK // THREADS, THREADS))
        total = tl.sum(_partial_sums(by_thread, BYTES[GRAD] == 2))
    else:
        total, at = tl.zeros((), tl.float64), 0
        while at < count:
            ragged = ragged_tile(begin + at, count - at)
            total += sum_of_squares(read_float(row + AT_GRAD, ragged, GRAD, ALIGNED))
            at += 256
    tl.store(own + number, total)


@triton.jit
def _measure_lines(
    row: tl.tensor,
    number: tl.tensor,
    own: tl.tensor,
    GRAD: tl.constexpr,
    AXIS: tl.constexpr,
    ALIGNED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """A program walks the whole length of its lines, so no atomics are needed."""
    DEPTH: tl.constexpr = LINE_TILE // LINES
    start, length, width = (
        tl.load(row + AT_START),
        tl.load(row + AT_LENGTH),
        tl.load(row + AT_WIDTH),
    )
    if ALIGNED:
        start, length, width = start // 16 * 16, length // 16 * 16, width // 16 * 16
    lines = number * LINES + tl.arange(0, LINES)
    # The layers lie one below the other, which leaves a thread the same place in each.
    if AXIS == ROWS:
        stacked = tl.arange(0, LINE_LAYERS * LINES)[:, None]
        rows = tl.load(row + AT_FIRST_LINE) + number * LINES + stacked % LINES
        columns = (stacked // LINES * DEPTH + tl.arange(0, DEPTH)[None, :]).to(tl.int64)
        totals, extent = tl.zeros((LINES, DEPTH), tl.float64), width
    else:
        rows = (start // width + tl.arange(0, LINE_LAYERS * DEPTH))[:, None]
        columns = lines[None, :]
        totals = tl.zeros((DEPTH, LINES), tl.float64)
        extent = (start + length - 1) // width - start // width + 1

    done = extent * 0
    while done < extent:
        along = done // DEPTH * DEPTH  # Tells the compiler of its alignment.
        column = columns + along if AXIS == ROWS else columns
        offsets = (rows if AXIS == ROWS else rows + along) * width + column
        mask = (column < width) & (offsets >= start) & (offsets < start + length)
        values = read_float(row + AT_GRAD, (-start, offsets, mask), GRAD, ALIGNED)
        layers = tl.reshape(values, (LINE_LAYERS, totals.shape[0], totals.shape[1]))
        totals += _partial_sums(layers, BYTES[GRAD] == 2)
        done += LINE_LAYERS * DEPTH
    sums = tl.sum(totals, axis=1 if AXIS == ROWS else 0)
    tl.store(own + lines, sums, lines < tl.load(row + AT_LINES))


@triton.jit
def _measure_span(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    chunk: tl.tensor,
    end: tl.tensor,
    sums: tl.tuple,
    GRAD: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Measures the chunks from `chunk` to `end`, and draws one ticket for those of one row."""
    partials, totals, firsts, tickets = sums
    while chunk < end:
        row, number = find_row(table, chunk_rows, chunk)
        own, chunks = partials + tl.load(row + AT_SUMS_AT), count_chunks(row, CHUNK)
        taken, done = tl.minimum(chunks - number, end - chunk).to(tl.int32), 0
        while done < taken:
            _measure_chunk(row, number + done, own, GRAD, ALIGNED, CHUNK)
            done += 1
        if finishes_row(row, tickets, taken, chunks):
            add_up(row, chunks, partials, totals, firsts)
        chunk += taken


@unspecialized_kernel
def measure_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    firsts: tl.tensor,
    tickets: tl.tensor,
    all_chunks: tl.int32,
    span: tl.int32,
    GRAD: tl.constexpr,
    AXES: tl.constexpr,
    ROWS_IN_CHUNK: tl.constexpr,
    COLUMNS_IN_CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program takes `span` chunks, which must be 1 if the batch has lines."""
    if AXES == NO_LINES:
        begin, sums = tl.program_id(0) * span, (partials, totals, firsts, tickets)
        end = tl.minimum(begin + span, all_chunks)
        _measure_span(table, chunk_rows, begin, end, sums, GRAD, ALIGNED, CHUNK)
    else:
        LINES: tl.constexpr = (0, ROWS_IN_CHUNK, COLUMNS_IN_CHUNK)
        row, number = find_row(table, chunk_rows, tl.program_id(0))
        own, chunks = partials + tl.load(row + AT_SUMS_AT), count_chunks(row, CHUNK)
        places = chunks
        for AXIS in tl.static_range(COLUMNS + 1):
            if (AXES >> AXIS) & 1:  # noqa: SIM102 (only this test is made when compiling)
                if has_axis(row, AXIS, AXES):
                    if AXIS == NO_AXIS:
                        _measure_chunk(row, number, own, GRAD, ALIGNED, CHUNK)
                    else:
                        _measure_lines(row, number, own, GRAD, AXIS, ALIGNED, LINES[AXIS])
                        places = tl.load(row + AT_LINES)
                        chunks = (places + (LINES[AXIS] - 1)) // LINES[AXIS]
        if finishes_row(row, tickets, 1, chunks):
            add_up(row, places, partials, totals, firsts)
