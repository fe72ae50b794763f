"""The link to a CUDA or ROCm device."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sharded_optim.streams.queues import Copies, Event, Marker, Work

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


@dataclass(frozen=True)
class _Stream:
    _stream: torch.cuda.Stream

    def run(self, work: Work) -> None:
        with torch.cuda.stream(self._stream):
            work()

    def copy(self, pairs: Copies) -> None:
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def keep(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.record_stream(self._stream)

    def record(self) -> Marker:
        # A blocking event sleeps where another would spin, and leaves the core to the update.
        return self._stream.record_event(torch.cuda.Event(blocking=True))

    def wait(self, event: Event) -> None:
        if isinstance(event, torch.cuda.Event):
            self._stream.wait_event(event)
        else:
            event.synchronize()


class _PinnedPages(mmap.mmap):
    """torch's own pinned allocator rounds every request up to a power of two."""

    address = 0

    def __del__(self) -> None:
        if self.address and torch is not None:  # Modules are emptied at exit.
            torch.cuda.cudart().cudaHostUnregister(self.address)


class CudaLink:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    # torch has few streams and hands out the same ones again, so each is taken only if needed.
    @cached_property
    def upload(self) -> _Stream:
        return _Stream(torch.cuda.Stream(self._device))

    @cached_property
    def download(self) -> _Stream:
        return _Stream(torch.cuda.Stream(self._device))

    @cached_property
    def traffic(self) -> _Stream:
        return _Stream(torch.cuda.Stream(self._device, priority=-1))

    @property
    def compute(self) -> _Stream:
        return _Stream(torch.cuda.current_stream(self._device))

    def pin(self, nbytes: int) -> Tensor:
        pages = _PinnedPages(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        pages.madvise(mmap.MADV_DONTFORK)  # Or each DataLoader worker would start with a copy.
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        with torch.cuda.device(self._device):
            status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), nbytes, _PORTABLE)
        if int(status) != 0:
            self._clear_last_error()
            raise MemoryError(f"cannot pin {nbytes:,} more bytes of host memory: {status}")
        pages.address = memory.data_ptr()
        return memory

    def _clear_last_error(self) -> None:
        """CUDA keeps it, and the next kernel's launch would report it. torch has no call that
        clears it, so we make that launch ourselves."""
        with suppress(RuntimeError):
            torch.empty(1, device=self._device).fill_(1)
