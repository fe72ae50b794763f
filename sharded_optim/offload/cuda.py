"""The link to a CUDA or ROCm device.

Nothing here calls `record_stream`. A sweep begins when the compute stream is idle and ends when
the copy streams are, so the caching allocator cannot hand out memory that a copy still uses.
"""

from __future__ import annotations

import mmap

import torch
from torch import Tensor

from sharded_optim.offload.queues import Copies, Event, Work

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


class _Stream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def run(self, work: Work) -> None:
        with torch.cuda.stream(self._stream):
            work()

    def copy(self, pairs: Copies) -> None:
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def record(self) -> Event:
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
        self.upload, self.download = (_Stream(torch.cuda.Stream(device)) for _ in range(2))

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
            raise MemoryError(f"cannot pin {nbytes:,} more bytes of host memory: {status}")
        pages.address = memory.data_ptr()
        return memory
