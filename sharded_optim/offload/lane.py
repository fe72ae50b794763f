"""The lane of fragments whose state is not where their weights are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.kernels.lanes import Inputs, Lane, Launch, Launches, Task
from sharded_optim.kernels.work import Backend
from sharded_optim.layout.order import as_in_memory
from sharded_optim.offload import windows
from sharded_optim.offload.files import PAGE, ScratchFiles
from sharded_optim.offload.mirror import GradientMirror
from sharded_optim.offload.sweep import Hop, sweep
from sharded_optim.offload.windows import Packing
from sharded_optim.streams.queues import Bus, CallingThread, Link, Queue

# One buffer is in use, one drains and the others fill. The disk also feeds what the bus fills.
BUS_BUFFERS, DISK_BUFFERS = 3, 5


class Disk(NamedTuple):
    files: ScratchFiles
    reader: Queue
    writer: Queue


class Transport(NamedTuple):
    """With a `mirror`, kernels run on the host although the weights are on a device."""

    link: Link | None
    disk: Disk | None
    mirror: GradientMirror | None
    window_bytes: float
    buffers: Callable[[str, int, int], Sequence[Tensor]]  # By kind, count and size.


class StreamedLane(Lane):
    def __init__(
        self,
        backend: Backend,
        tasks: Sequence[Task],
        parameters: int,
        device: torch.device,
        transport: Transport,
    ) -> None:
        self._transport = transport
        super().__init__(backend, tasks, parameters, device)

    def begin(self, inputs: Inputs, grads: Sequence[Tensor]) -> tuple[Inputs, Sequence[Tensor]]:
        """All waiting for the device is here, so the resident lane can run beside our sweep."""
        link, _, mirror, *_ = self._transport
        if link is not None:
            link.compute.record().synchronize()
        own = {parameter: grads[place] for parameter, place in self._grad_places.items()}
        own = own if mirror is None else mirror.collect(own)
        flat = {parameter: as_in_memory(grad) for parameter, grad in own.items()}
        pieces = [flat[parameter][span] for parameter, span in self._spans]
        return inputs.to(self.device), pieces

    def sweep(
        self, grads: Sequence[Tensor], launch: Launch, writes: bool, writes_weights: bool = False
    ) -> None:
        link, disk, mirror, *_ = self._transport
        kernels = [partial(launches.run, grads, launch) for launches in self._kernels]
        worker: Queue = CallingThread() if link is None or mirror is not None else link.compute
        if disk is not None:
            disk.files.forget_cached_pages()
        sweep(self._routes, worker, kernels, [writes, writes or writes_weights])

    def _arrange(self, tasks: Sequence[Task]) -> None:
        link, disk, mirror, window_bytes, _ = self._transport
        self._grad_places = {t.operands.parameter: t.grad for t in tasks if t.grad is not None}
        cut = windows.cut(tasks, window_bytes, self.backend.chunk)
        state = [Packing(window, windows.state_of) for window in cut]
        weights = [Packing(window, windows.weight_of) for window in cut]
        state_at, weights_at = ([packing.homes() for packing in kind] for kind in (state, weights))
        self._routes: list[list[Hop]] = [[], []]
        # What each window's state is copied from as a whole: its pieces, or one buffer.
        sources = state_at
        if disk is not None:
            buffers = self._buffers("disk", DISK_BUFFERS, state)
            self._routes[0].append(_disk_stage(disk, state, buffers))
            state_at, sources = list(map(Packing.views, state, buffers)), [[b] for b in buffers]
        if link is not None and mirror is None:
            buffers = self._buffers("device", BUS_BUFFERS, state)
            state_at = list(map(Packing.views, state, buffers))
            targets = state_at if disk is None else [[buffer] for buffer in buffers]
            self._routes[0].append(_bus_stage(link.upload, link.download, sources, targets))
        elif link is not None:  # Even with no weights: waiting for it covers the gradients too.
            staged = list(map(Packing.views, weights, self._buffers("host", BUS_BUFFERS, weights)))
            self._routes[1].append(_bus_stage(link.download, link.upload, weights_at, staged))
            weights_at = staged

        self._spans: list[tuple[int, slice]] = []
        self._kernels = [
            Launches(self.backend, self._relocate(*window), self.device)
            for window in zip(cut, state_at, weights_at, strict=True)
        ]

    def _relocate(
        self, window: windows.Window, state: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> list[Task]:
        tasks, tensors, its_weights = [], iter(state), iter(weights)
        for (variant, operands, grad), begin in window:
            weight = None if operands.weight is None else next(its_weights)
            coded = tuple(next(its_weights) for _ in operands.coded)
            moved = windows.with_state(operands, tensors)._replace(weight=weight, coded=coded)
            tasks.append(Task(variant, moved, None if grad is None else len(self._spans)))
            if grad is not None:
                self._spans.append((operands.parameter, slice(begin, begin + operands.length)))
        return tasks

    def _buffers(self, kind: str, count: int, packings: Sequence[Packing]) -> list[Tensor]:
        """The one that each window uses, cut to its size."""
        largest = max(PAGE, *(packing.nbytes for packing in packings))
        ring = self._transport.buffers(kind, min(count, len(packings)), largest)
        return [ring[number % count][: packing.nbytes] for number, packing in enumerate(packings)]


def _disk_stage(disk: Disk, packings: Sequence[Packing], buffers: Sequence[Tensor]) -> Hop:
    fills, drains = [], []
    for packing, buffer in zip(packings, buffers, strict=True):
        move = partial(disk.files.transfer, disk.files.extents(packing.places), buffer)
        fills.append(partial(disk.reader.run, partial(move, writes=False)))
        drains.append(partial(disk.writer.run, partial(move, writes=True)))
    return Hop(DISK_BUFFERS, disk.reader, fills, disk.writer, drains)


def _bus_stage(
    inward: Bus, outward: Bus, outer: Sequence[Sequence[Tensor]], inner: Sequence[Sequence[Tensor]]
) -> Hop:
    pairs = [list(zip(near, far, strict=True)) for near, far in zip(inner, outer, strict=True)]
    fills = [partial(inward.copy, window) for window in pairs]
    drains = [partial(outward.copy, [(far, near) for near, far in window]) for window in pairs]
    return Hop(BUS_BUFFERS, inward, fills, outward, drains)
