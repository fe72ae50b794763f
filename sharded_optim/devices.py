"""Moves values to a device or a file, and counts this rank's share of the host's cores."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without waiting for the work queued there."""
    if device.type == "cuda":
        # torch keeps a pinned block out of use until the copies from it have run.
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def bytes_of(flat: Tensor) -> memoryview:
    """Of a contiguous host tensor, which the caller keeps alive. It needs no NumPy."""
    return memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())).cast("B")


@cache
def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # No container, or one with no limit.
        return cores or 1
    return max(1, min(cores or 1, quota // period))


def cores_per_rank() -> int:
    return max(1, _usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def kernel_threads() -> int:
    """torch's thread count, unless that is only the 1 that torchrun sets for every rank."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        return cores_per_rank()
    return torch.get_num_threads()
