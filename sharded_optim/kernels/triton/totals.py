"""Adds a parameter's partial sums within the launch that writes them: `Sums` of kernels/work.py.

Which program finishes last depends on scheduling, but the order in which it adds does not.
"""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.triton.table import AT_PARAMETER, AT_SUMS_AT

LANES = tl.constexpr(128)
LOADS_IN_FLIGHT = tl.constexpr(16)  # For each lane, since one program is limited by latency.


@triton.jit
def finishes_row(
    row: tl.tensor, tickets: tl.tensor, finished: tl.tensor, chunks: tl.tensor
) -> tl.tensor:
    """Counts `finished` of the row's `chunks`, and returns whether they were the last.

    A launch must have at most one row for each parameter.
    """
    ticket = tickets + tl.load(row + AT_PARAMETER)
    # One thread makes the release, and it must come after the stores of all the others.
    tl.debug_barrier()
    is_last = tl.atomic_add(ticket, finished, sem="acq_rel", scope="gpu") + finished == chunks
    tl.store(ticket, 0, is_last)
    return is_last


@triton.jit
def add_up(
    row: tl.tensor, places: tl.tensor, partials: tl.tensor, totals: tl.tensor, firsts: tl.tensor
) -> None:
    """Writes the sum from the parameter's first place to the last of the row's `places`."""
    parameter = tl.load(row + AT_PARAMETER)
    at, end = tl.load(firsts + parameter), tl.load(row + AT_SUMS_AT) + places
    offsets = tl.arange(0, LOADS_IN_FLIGHT)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    by_lane = tl.zeros((LANES,), tl.float64)
    while at < end:
        left = tl.minimum(end - at, LOADS_IN_FLIGHT * LANES).to(tl.int32)
        # Other multiprocessors wrote these, and L1 is not coherent with them.
        values = tl.load(partials + at + offsets, offsets < left, other=0, cache_modifier=".cg")
        by_lane += tl.sum(values, axis=0)
        at += LOADS_IN_FLIGHT * LANES
    tl.store(totals + parameter, tl.sum(by_lane))
