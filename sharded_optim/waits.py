"""Counts the time that this process waits for weights, gradients and updates to be moved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Literal

import torch

from sharded_optim._torch.autograd import is_profiling

Cause = Literal["the bus", "the host", "the disk", "other ranks"]
seconds: dict[Cause, float] = defaultdict(float)  # Since the process began.


@contextmanager
def waiting_for(cause: Cause) -> Iterator[None]:
    """The block also shows as a range in torch's profiler."""
    start, name = perf_counter(), f"sharded_optim: waiting for {cause}"
    try:
        with torch.profiler.record_function(name) if is_profiling() else nullcontext():
            yield
    finally:
        seconds[cause] += perf_counter() - start
