"""Moves windows of work through a few buffers, so that transfers overlap the kernel.

A sweep begins when the compute stream is idle and ends when the copy streams are, so torch's
allocator cannot hand out memory that a copy still uses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sharded_optim.streams.queues import Event, Queue, Work


class Hop(NamedTuple):
    """The way across the bus, or from the disk. Window `i` uses buffer `i % buffers`. Calling
    `fills[i]` queues its way in on `filler`, and `drains[i]` its way out on `drainer`."""

    buffers: int
    filler: Queue
    fills: Sequence[Work]
    drainer: Queue
    drains: Sequence[Work]


class _Ring:
    """A hop during one sweep. It is filled from the `outer` one, if there is one."""

    def __init__(self, hop: Hop, outer: _Ring | None) -> None:
        self._hop, self._outer = hop, outer
        self._filled: list[Event] = []
        self._freed: list[Event] = []

    def filled(self, window: int) -> Event:
        """Also reads ahead, into all buffers but this window's and the one that is draining."""
        hop = self._hop
        for ahead in range(len(self._filled), min(window + hop.buffers - 1, len(hop.fills))):
            if ahead >= hop.buffers:
                hop.filler.wait(self._freed[ahead - hop.buffers])
            if self._outer is not None:
                hop.filler.wait(self._outer.filled(ahead))
            hop.fills[ahead]()
            self._filled.append(hop.filler.record())
        return self._filled[window]

    def drain(self, used: Event, writes: bool) -> Event:
        """Writes back the next window. Returns the event after which nothing is left to do for
        it."""
        hop = self._hop
        if writes:
            hop.drainer.wait(used)
            hop.drains[len(self._freed)]()
            used = hop.drainer.record()
        self._freed.append(used)
        return used if self._outer is None else self._outer.drain(used, writes)


def sweep(
    routes: Sequence[Sequence[Hop]],
    worker: Queue,
    kernels: Sequence[Work],
    writes: Sequence[bool],
) -> list[list[Event]]:
    """Queues each window's kernel on `worker`. Returns the events after which each is home again.

    A route lists the hops that one kind of data passes, from its home inwards.
    `writes` tells for each whether the kernels change that data.
    """
    rings: dict[_Ring, bool] = {}
    for route, is_written in zip(routes, writes, strict=True):
        ring = None
        for hop in route:
            ring = _Ring(hop, ring)
        if ring is not None:
            rings[ring] = is_written

    done = []
    for window, kernel in enumerate(kernels):
        for event in [ring.filled(window) for ring in rings]:
            worker.wait(event)
        worker.run(kernel)
        used = worker.record()
        done.append([ring.drain(used, is_written) for ring, is_written in rings.items()] or [used])
    return done
