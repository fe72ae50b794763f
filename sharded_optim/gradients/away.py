"""Sums of gradients that are kept where the host updates them: in its memory, or in files.

Each leaves the device during backward. A thread adds it to the sums, and measures those.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.kernels.work import Batch, Operands, Sums, Variant
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.offload import memory, queues
from sharded_optim.offload.offloader import Offloader
from sharded_optim.offload.residence import Residence, mark_as_away
from sharded_optim.sharding.partition import Bucket
from sharded_optim.sharding.slot import Slot
from sharded_optim.streams import files
from sharded_optim.streams.queues import Event
from sharded_optim.waits import Cause, waiting_for

_HOST = torch.device("cpu")
_WINDOW = 1 << 21  # Elements. Every backend's chunks divide it, so sums of squares keep their bits.
BUCKETS_UNDER_WAY = 2  # Their gradients still take the device's memory.


class Addition(NamedTuple):
    """What becomes of one parameter's sums."""

    parameter: int
    sums: Tensor
    fresh: Tensor | None  # On the device.
    keeps: bool  # False replaces the sums.
    factor: Tensor | None = None  # Of what is kept.


class AwaySums:
    def __init__(self, offloader: Offloader) -> None:
        self._offloader, self._link = offloader, offloader.link
        self._on_host = Residence(None, self._link)
        self._cause: Cause = (offloader.residence or self._on_host).carrier
        self._squares: dict[int, float] = {}
        self._edited: set[int] = set()
        self._worker, self._under_way = queues.worker(), deque[Event]()

    def takes(self, bucket: Bucket) -> bool:
        return all(s.treatment.is_offloaded and s.grad_attribute == "grad" for s in bucket.slots)

    def allocate(self, dtypes: Mapping[Slot, torch.dtype]) -> dict[Slot, Tensor]:
        """A gradient lives where its weight does, if that is not the device."""
        by_place: dict[Residence, list[Slot]] = {}
        for slot in dtypes:
            place = self._offloader.residence if slot.shard else None
            by_place.setdefault(place or self._on_host, []).append(slot)
        made: dict[Slot, Tensor] = {}
        for place, slots in by_place.items():
            tensors = place.allocate([(slot.part.length, dtypes[slot]) for slot in slots])
            made.update(zip(slots, map(mark_as_away, tensors), strict=True))
        return made

    def add(self, additions: Sequence[Addition]) -> None:
        """The current stream has made their fresh parts."""
        self._offloader.await_update()  # It reads the sums.
        while len(self._under_way) >= BUCKETS_UNDER_WAY:
            with waiting_for(self._cause):
                self._under_way.popleft().synchronize()
        made = None if self._link is None else self._link.compute.record()
        for addition in additions:
            self._edited.discard(addition.parameter)
            self._worker.run(partial(self._add, addition, made))
        self._under_way.append(self._worker.record())

    def before_edit(self, index: int) -> None:
        """The calling thread is about to write these sums."""
        self._offloader.await_update()
        self._edited.add(index)

    def squares(self, sums: Mapping[int, Tensor]) -> dict[int, float]:
        """Waits for all additions. Returns the sum of squares of each of these."""
        if edited := self._edited & sums.keys():
            self.add([Addition(index, sums[index], None, keeps=True) for index in edited])
        self.join()
        return {index: self._squares.get(index, 0.0) for index in sums}

    def join(self) -> None:
        """After a failure it raises, until the gradients are dropped."""
        self._under_way.clear()
        with waiting_for(self._cause):
            self._worker.record().synchronize()

    def forget_failure(self) -> None:
        """The gradients are being dropped."""
        try:
            self.join()
        except (OSError, RuntimeError):
            self._worker = queues.worker()

    @cached_property
    def _buffers(self) -> list[Tensor]:
        allocate = self._link.pin if self._link else memory.whole_pages
        return [allocate(_WINDOW * torch.float64.itemsize) for _ in range(2)]

    def _add(self, addition: Addition, made: Event | None) -> None:
        index, sums, fresh, keeps, factor = addition
        self._squares[index] = 0.0
        if fresh is None and not keeps:  # No rank has this gradient.
            return
        if made is not None:
            made.synchronize()
        backend, is_in_file = self._offloader.host_backend, files.file_of(sums) is not None
        measured = Sums.allocate([ceil_div(len(sums), backend.chunk)], 1, _HOST)
        for part in Operands(0, 0, len(sums)).parts(_WINDOW, backend.chunk):
            span = slice(part.start, part.start + part.length)
            first, second = (buffer.view(sums.dtype)[: part.length] for buffer in self._buffers)
            values = first if is_in_file else sums[span]
            if keeps and is_in_file:
                files.read(sums[span], values)
            if keeps and factor is not None:
                values.mul_(float(factor))
            if fresh is not None and keeps:
                values.add_(self._fetched(fresh[span], second))
            elif fresh is not None:
                self._fetched(fresh[span], values)
            batch = Batch(Variant.for_measuring(sums.dtype), [part], backend.chunk, _HOST)
            batch.bind([values])
            backend.measure(batch, measured)
            if is_in_file:
                files.write(sums[span], values)
        self._squares[index] = float(measured.totals)

    def _fetched(self, fresh: Tensor, target: Tensor) -> Tensor:
        if self._link is None:
            return target.copy_(fresh)
        self._link.download.copy([(target, fresh)])
        self._link.download.record().synchronize()
        return target
