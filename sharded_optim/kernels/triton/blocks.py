"""Adam-mini's second moments, one for each block, and its lines' inverse denominators."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels import work
from sharded_optim.kernels.triton.coefficients import (
    BETA2,
    COEFFICIENTS,
    EPS,
    GRAD_FACTOR,
    ONE_MINUS_BETA2,
)
from sharded_optim.kernels.triton.launcher import unspecialized_kernel

(
    AT_PARAMETER,
    AT_BLOCKS,
    AT_LINES,
    AT_SIZE,
    AT_LINES_AT,
    AT_MOMENTS,
    AT_IS_FP64,
    AT_COMPLETED_AT,
    RUN_WIDTH,
) = map(tl.constexpr, range(len(work.BlockRun._fields) + 1))
MOST_BLOCKS = tl.constexpr(work.MOST_BLOCKS)


@triton.jit
def _advance_moments(
    run: tl.tensor, own: tl.tensor, blocks: tl.tensor, exists: tl.tensor, squares: tl.tensor
) -> tl.tensor:
    """Follows `formulas.block_moments`. Stores the moments, and returns the inverses."""
    address, is_fp64 = tl.load(run + AT_MOMENTS), tl.load(run + AT_IS_FP64) != 0
    wide = address.to(tl.pointer_type(tl.float64)) + blocks
    narrow = address.to(tl.pointer_type(tl.float32)) + blocks
    if is_fp64:
        v = tl.load(wide, exists, other=1)
    else:
        v = tl.load(narrow, exists, other=1).to(tl.float64)
    factor, means = tl.load(own + GRAD_FACTOR), squares / tl.load(run + AT_SIZE).to(tl.float64)
    v = tl.load(own + BETA2) * v + tl.load(own + ONE_MINUS_BETA2) * (factor * factor) * means
    tl.debug_barrier()  # Several threads read a moment that one of them overwrites.
    if is_fp64:
        tl.store(wide, v, exists)
    else:
        tl.store(narrow, v.to(tl.float32), exists)
    return 1.0 / (tl.sqrt(v) + tl.load(own + EPS))


@triton.jit
def _update_run(
    run: tl.tensor, tensors: tl.tuple, BLOCKS: tl.constexpr, LINES: tl.constexpr
) -> None:
    """Works in tiles of `LINES` lines from each of `BLOCKS` blocks."""
    line_sums, completed, inverses, coefficients = tensors
    count, height = tl.load(run + AT_BLOCKS).to(tl.int32), tl.load(run + AT_LINES).to(tl.int32)
    own = coefficients + tl.load(run + AT_PARAMETER) * COEFFICIENTS
    completed_at, within, first = tl.load(run + AT_COMPLETED_AT), tl.arange(0, LINES)[None, :], 0
    while first < count:
        blocks = first + tl.arange(0, BLOCKS)[:, None]
        exists = blocks < count
        starts = tl.load(run + AT_LINES_AT) + blocks.to(tl.int64) * height
        if completed_at >= 0:
            squares = tl.load(completed + completed_at + blocks, exists, other=0)
        else:
            by_lane, added = tl.zeros((BLOCKS, LINES), tl.float64), 0
            while added < height:
                is_read = exists & (within < height - added)
                by_lane += tl.load(line_sums + starts + added + within, is_read, other=0)
                added += LINES
            squares = tl.sum(by_lane, axis=1, keep_dims=True)
        fresh, written = _advance_moments(run, own, blocks, exists, squares), 0
        while written < height:
            is_written = exists & (within < height - written)
            tl.store(inverses + starts + written + within, fresh, is_written)
            written += LINES
        first += BLOCKS


@unspecialized_kernel
def blocks_kernel(
    runs: tl.tensor,
    line_sums: tl.tensor,
    completed: tl.tensor,
    inverses: tl.tensor,
    coefficients: tl.tensor,
    skip: tl.tensor,
) -> None:
    """A program takes one run, with a tile that suits single lines, heads or a whole tensor."""
    if tl.load(skip) == 0:
        run = runs + tl.program_id(0) * RUN_WIDTH
        tensors, height = (line_sums, completed, inverses, coefficients), tl.load(run + AT_LINES)
        if height <= 8:
            _update_run(run, tensors, MOST_BLOCKS, 1)
        elif height <= 512:
            _update_run(run, tensors, 8, 128)
        else:
            _update_run(run, tensors, 1, 2048)
