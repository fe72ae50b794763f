"""Sums of squared gradients, for each chunk or for each line."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.triton.floats import read_float
from sharded_optim.kernels.triton.table import (
    AT_FIRST_LINE,
    AT_GRAD,
    AT_LENGTH,
    AT_LINES,
    AT_LINES_AT,
    AT_START,
    AT_WIDTH,
    ROWS,
    find_chunk,
    find_row,
    full_tile,
    ragged_tile,
)


@triton.jit
def sum_of_squares(values: tl.tensor) -> tl.tensor:
    wide = values.to(tl.float64)
    return tl.sum(wide * wide)


@triton.jit
def chunk_squares_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    squares: tl.tensor,
    GRAD: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, begin, count, place = find_chunk(table, chunk_rows, CHUNK)
    total = tl.zeros((), tl.float64)
    if count == CHUNK:
        for done in tl.static_range(0, CHUNK, BLOCKS * 256):
            tile = full_tile(begin + done, BLOCKS)
            total += sum_of_squares(read_float(row + AT_GRAD, tile, GRAD, ALIGNED))
    else:
        at = 0
        while at < count:
            ragged = ragged_tile(begin + at, count - at)
            total += sum_of_squares(read_float(row + AT_GRAD, ragged, GRAD, ALIGNED))
            at += 256
    tl.store(squares + place, total)


@triton.jit
def line_squares_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    squares: tl.tensor,
    GRAD: tl.constexpr,
    AXIS: tl.constexpr,
    ALIGNED: tl.constexpr,
    LINES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A program walks the whole length of its lines, so no atomics are needed."""
    DEPTH: tl.constexpr = BLOCKS * 256 // LINES
    row, number = find_row(table, chunk_rows)
    start, length, width = (
        tl.load(row + AT_START),
        tl.load(row + AT_LENGTH),
        tl.load(row + AT_WIDTH),
    )
    if ALIGNED:
        start, length, width = start // 16 * 16, length // 16 * 16, width // 16 * 16
    lines = number * LINES + tl.arange(0, LINES)
    if AXIS == ROWS:
        rows = (tl.load(row + AT_FIRST_LINE) + lines)[:, None]
        columns = tl.arange(0, DEPTH)[None, :].to(tl.int64)
        extent = width
    else:
        rows = (start // width + tl.arange(0, DEPTH))[:, None]
        columns = lines[None, :]
        extent = (start + length - 1) // width - start // width + 1

    totals = tl.zeros((rows + columns).shape, tl.float64)
    done = extent * 0
    while done < extent:
        along = done // DEPTH * DEPTH  # Tells the compiler of its alignment.
        column = columns + along if AXIS == ROWS else columns
        offsets = (rows if AXIS == ROWS else rows + along) * width + column
        mask = (column < width) & (offsets >= start) & (offsets < start + length)
        wide = read_float(row + AT_GRAD, (-start, offsets, mask), GRAD, ALIGNED).to(tl.float64)
        totals += wide * wide
        done += DEPTH
    sums = tl.sum(totals, axis=1 if AXIS == ROWS else 0)
    tl.store(squares + tl.load(row + AT_LINES_AT) + lines, sums, lines < tl.load(row + AT_LINES))
