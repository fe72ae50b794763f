"""Moves values to a device or a file, and returns freed memory to the host."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def addresses_of(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without waiting for the work queued there."""
    if device.type == "cuda":
        # torch keeps a pinned block out of use until the copies from it have run.
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def require_no_capture(device: torch.device) -> None:
    """Guards what is done once, and would be done again by each replay."""
    if is_capturing(device):
        raise RuntimeError(
            "this step sets up state or work tables, so a CUDA graph cannot capture it: first "
            "take an ordinary step in which the same parameters have gradients"
        )


class Uploaded:
    """A tensor on the device that is written only when the host's values for it change."""

    def __init__(self, target: Tensor) -> None:
        """`target` is a vector of int64 or float64."""
        self._target, self._values, self._is_cuda = target, object(), target.is_cuda
        self._typecode = {torch.int64: "q", torch.float64: "d"}[target.dtype]
        self._captured_sources: list[Tensor] = []

    def write(self, values: list[Any]) -> bool:
        """`values` are flat. Returns whether they are new."""
        is_new, target = values != self._values, self._target
        # A replay writes without telling us, so a graph brings its values and so must we.
        is_captured = self._is_cuda and is_capturing(target.device)
        if is_new or is_captured or self._captured_sources:
            source = torch.frombuffer(array(self._typecode, values), dtype=target.dtype)
            source = source.pin_memory() if self._is_cuda else source
            self._captured_sources += [source] * is_captured
            target.copy_(source, non_blocking=True)
        self._values = values
        return is_new


def bytes_of(flat: Tensor) -> memoryview:
    """Views a contiguous host tensor as bytes, without NumPy. The caller keeps it alive."""
    return memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())).cast("B")


def return_freed_memory() -> None:
    """glibc keeps freed blocks below 32 MiB resident."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
