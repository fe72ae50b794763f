"""The moving average of the masters, as a part of the update's kernel."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.triton.floats import read, write
from sharded_optim.kernels.triton.masters import decode_master
from sharded_optim.kernels.triton.table import (
    AT_AVERAGE,
    AT_MASTER,
    AT_WEIGHT,
    full_tile,
    ragged_tile,
)


@triton.jit
def _move_tile(
    row: tl.tensor,
    tile: tl.tuple,
    gain: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    p = decode_master(row + AT_WEIGHT, row + AT_MASTER, tile, WEIGHT, MASTER, 0, ALIGNED)
    average = read(row + AT_AVERAGE, tile, p.dtype, ALIGNED)
    moved = average + gain.to(p.dtype) * (p - average)
    tl.debug_barrier()  # Several threads may read a value that one of them is about to overwrite.
    write(row + AT_AVERAGE, tile, moved, ALIGNED)


@triton.jit
def move_average(
    row: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    gain: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """It reads the chunk's masters back from the cache, which costs the update no registers."""
    tl.debug_barrier()
    done = 0
    while done + BLOCKS * 256 <= count:
        _move_tile(row, full_tile(begin + done, BLOCKS), gain, WEIGHT, MASTER, ALIGNED)
        done += BLOCKS * 256
    while done < count:
        _move_tile(row, ragged_tile(begin + done, count - done), gain, WEIGHT, MASTER, ALIGNED)
        done += 256
