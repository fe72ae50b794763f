"""A place off the device for weights and gradients, and the way from there to the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from sharded_optim.offload import memory, queues
from sharded_optim.options import Offload
from sharded_optim.streams import files
from sharded_optim.streams.files import Request
from sharded_optim.streams.queues import Event, Link, Queue
from sharded_optim.waits import Cause

_RING_BYTES = 16 << 20  # Of each of the two pinned buffers between a file and the device.


@dataclass(frozen=True)
class Residence:
    """Pinned host memory, or scratch files in `directory`."""

    directory: Path | None
    link: Link | None = field(compare=False)

    @property
    def carrier(self) -> Cause:
        """What a transfer waits for."""
        return "the bus" if self.directory is None else "the disk"

    @property
    def updater(self) -> Cause:
        """What an update waits for."""
        return "the host" if self.directory is None else "the disk"

    def allocate(self, requests: Sequence[Request]) -> list[Tensor]:
        """Flat tensors of zeros."""
        if self.directory is None:
            return memory.HostMemory(self.link).allocate(requests)
        return files.ScratchFiles(self.directory).allocate(requests) if requests else []


def residence_for(options: Offload | None, device: torch.device) -> Residence | None:
    """Where these options keep weights. None if that is the device's own memory."""
    if options is None or not options.params:
        return None
    link = queues.link_to(device)
    return Residence(options.path, link) if link or options.path else None


class Loader:
    """A thread that brings tensors from their residence, one after another."""

    def __init__(self) -> None:
        self._rings: dict[Link, list[Tensor]] = {}

    def start_over(self) -> None:
        """Nothing is under way. A thread does no more work after a failure, so it is replaced."""
        vars(self).pop("_queue", None)

    @cached_property
    def _queue(self) -> Queue:
        return queues.worker()

    def start(
        self, source: Tensor, target: Tensor, residence: Residence, after: Event | None
    ) -> Event:
        """`target` is new memory of the device. On the host it begins and ends on a page."""
        if after is not None:
            self._queue.wait(after)
        link, raw = residence.link, source.view(torch.uint8)
        if link is None:
            self._queue.run(partial(files.read, raw, target))
        else:
            is_free = link.compute.record()  # Earlier kernels may still use the target's memory.
            if residence.directory is not None and link not in self._rings:
                self._rings[link] = [link.pin(_RING_BYTES) for _ in range(2)]
            ring = None if residence.directory is None else self._rings[link]
            self._queue.run(partial(_upload, raw, target.view(torch.uint8), link, ring, is_free))
        return self._queue.record()


def _upload(
    source: Tensor, target: Tensor, link: Link, ring: list[Tensor] | None, is_free: Event
) -> None:
    """From a file, it passes through the `ring`."""
    bus, sent = link.upload, list[Event]()
    bus.wait(is_free)
    if ring is None:
        bus.copy([(target, source)])
    else:
        pairs = zip(source.split(_RING_BYTES), target.split(_RING_BYTES), strict=True)
        for number, (piece, place) in enumerate(pairs):
            if number >= 2:
                sent[number - 2].synchronize()
            files.read(piece, buffer := ring[number % 2])
            bus.copy([(place, buffer[: len(piece)])])
            sent.append(bus.record())
    bus.record().synchronize()


def mark_as_away(gradient: Tensor) -> Tensor:
    vars(gradient)["is_away"] = True
    return gradient


def is_away(gradient: Tensor) -> bool:
    """Whether it lies in a residence, though its parameter is the device's."""
    return "is_away" in vars(gradient)
