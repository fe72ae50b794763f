"""Finds a program's work in the table. One launch covers a table, and one program a chunk."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels import work
from sharded_optim.layout.blocks import Axis

(
    AT_GRAD,
    AT_WEIGHT,
    AT_MASTER,
    AT_FIRST,
    AT_SECOND,
    AT_SECOND_MAX,
    AT_AVERAGE,
    AT_LENGTH,
    AT_PARAMETER,
    AT_START,
    AT_FIRST_CHUNK,
    AT_SUMS_AT,
    AT_ORIGIN,
    AT_RUN,
    AT_PITCH,
    AT_AXIS,
    AT_WIDTH,
    AT_FIRST_LINE,
    AT_LINES,
    AT_LINES_AT,
    AT_SCALES_WIDTH,
    AT_SCALES_AT,
    AT_CODES,
    AT_GROUP_SCALES,
) = (tl.constexpr(int(column)) for column in work.Column)
ROW_WIDTH = tl.constexpr(work.ROW_WIDTH)
NO_AXIS, ROWS, COLUMNS = (tl.constexpr(int(axis)) for axis in Axis)


@triton.jit
def find_row(table: tl.tensor, chunk_rows: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """Returns the chunk's row of the table, and its number within that row."""
    row = table + tl.load(chunk_rows + chunk).to(tl.int64) * ROW_WIDTH
    return row, chunk - tl.load(row + AT_FIRST_CHUNK)


@triton.jit
def find_chunk(table: tl.tensor, chunk_rows: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """The row, the chunk's first element (64-bit), how many it has, and the place of its sums."""
    row, number = find_row(table, chunk_rows, tl.program_id(0))
    begin = number * CHUNK
    count = tl.minimum(tl.load(row + AT_LENGTH) - begin, CHUNK).to(tl.int32)
    return row, begin, count, tl.load(row + AT_SUMS_AT) + number


@triton.jit
def count_chunks(row: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return (tl.load(row + AT_LENGTH) + (CHUNK - 1)) // CHUNK


@triton.jit
def has_axis(row: tl.tensor, AXIS: tl.constexpr, AXES: tl.constexpr) -> tl.tensor:
    """`AXIS` is one of the batch's `AXES`. If it is the only one, the result is a constant."""
    return tl.full((), 1, tl.int1) if AXES == 1 << AXIS else tl.load(row + AT_AXIS) == AXIS


@triton.jit
def full_tile(begin: tl.tensor, BLOCKS: tl.constexpr) -> tl.tuple:
    """Its mask is a constant, which allows wide accesses."""
    offsets = tl.arange(0, BLOCKS)[:, None] * 256 + tl.arange(0, 256)[None, :]
    return begin, offsets, tl.full(offsets.shape, 1, tl.int1), BLOCKS * 256


@triton.jit
def ragged_tile(begin: tl.tensor, count: tl.tensor) -> tl.tuple:
    """One block. Masks force narrow accesses, and more of those would cost all tiles registers."""
    offsets = tl.arange(0, 256)[None, :]
    return begin, offsets, offsets < count, count


@triton.jit
def divide_positions(row: tl.tensor, tile: tl.tuple, divisor: tl.tensor) -> tl.tuple:
    """Quotient and remainder of each element's place in the local tensor.

    Only the tile's first needs a 64-bit division, which is slow.
    """
    first = tl.load(row + AT_START) + tile[0]
    rest = (first % divisor).to(tl.uint32) + tile[1].to(tl.uint32)
    narrow = divisor.to(tl.uint32)
    return first // divisor + (rest // narrow).to(tl.int64), (rest % narrow).to(tl.int64)


@triton.jit
def divide_blocks(row: tl.tensor, tile: tl.tuple, width: tl.tensor) -> tl.tuple:
    """The row and column at which each block begins, and how many of its elements that row has."""
    blocks = tl.arange(0, tile[1].shape[0])[:, None] * 256
    rows, columns = divide_positions(row, (tile[0], blocks), width)
    return rows, columns, tl.minimum(width - columns, 256).to(tl.int32)
