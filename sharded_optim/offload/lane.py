"""The lane of fragments whose state is not on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.kernels.lanes import Inputs, Lane, Launch, Launches, Task
from sharded_optim.kernels.work import Backend
from sharded_optim.layout.order import as_in_memory
from sharded_optim.offload import queues, windows
from sharded_optim.offload.mirror import GradientMirror
from sharded_optim.offload.residence import is_away
from sharded_optim.offload.sweep import Hop, sweep
from sharded_optim.offload.windows import Packing
from sharded_optim.streams import files
from sharded_optim.streams.files import PAGE, ScratchFiles
from sharded_optim.streams.queues import AllOf, Bus, CallingThread, Event, Link, Queue
from sharded_optim.waits import waiting_for

# One buffer is in use, one drains and the others fill. The disk also feeds what the bus fills.
BUS_BUFFERS, DISK_BUFFERS = 3, 5


class Disk(NamedTuple):
    files: ScratchFiles
    reader: Queue
    writer: Queue


class Streaming(NamedTuple):
    """What a streamed lane moves its windows with.

    With a `mirror`, kernels run on the host although the model is on a device.
    """

    link: Link | None
    disk: Disk | None
    mirror: GradientMirror | None
    window_bytes: float
    buffers: Callable[[str, int, int], Sequence[Tensor]]  # By kind, count and size.
    has_weights_away: bool  # Whether they lie with the state.


class Update(NamedTuple):
    """A sweep that goes on in other threads."""

    end: Event
    weights: dict[int, Event]  # For each parameter, from when on its new weights can be read.


class StreamedLane(Lane):
    def __init__(
        self,
        backend: Backend,
        tasks: Sequence[Task],
        parameters: int,
        device: torch.device,
        streaming: Streaming,
    ) -> None:
        self._streaming = streaming
        # Only a weight that is fetched for each use can wait for its update.
        self.can_run_later = streaming.has_weights_away
        super().__init__(backend, tasks, parameters, device)

    def begin(self, inputs: Inputs, grads: Sequence[Tensor]) -> tuple[Inputs, Sequence[Tensor]]:
        """All waiting for the device is here, so the resident lane can run beside our sweep."""
        link, _, mirror, *_ = self._streaming
        if link is not None:
            link.compute.record().synchronize()
        own = {parameter: grads[place] for parameter, place in self._grad_places.items()}
        if link is not None and mirror is not None:
            own |= mirror.collect({key: grad for key, grad in own.items() if not is_away(grad)})
            if self.can_run_later:  # Otherwise the weights follow them on that stream.
                link.download.record().synchronize()
        flat = {parameter: as_in_memory(grad) for parameter, grad in own.items()}
        pieces = [flat[parameter][span] for parameter, span in self._spans]
        return inputs.to(self.device), pieces

    def sweep(
        self, grads: Sequence[Tensor], launch: Launch, writes: bool, writes_weights: bool = False
    ) -> None:
        link, disk, mirror, *_ = self._streaming
        worker: Queue = CallingThread() if link is None or mirror is not None else link.compute
        with waiting_for("the disk" if disk else "the host" if mirror else "the bus"):
            for event in self._start(worker, grads, launch, writes, writes or writes_weights)[-1]:
                event.synchronize()

    def start(self, grads: Sequence[Tensor], launch: Launch) -> Update:
        """Returns at once, and leaves to a thread a sweep that writes weights and state."""
        done = self._start(queues.worker(), grads, launch, True, True)
        pairs = zip(self._parameters, done, strict=True)
        return Update(AllOf(done[-1]), {p: events[-1] for held, events in pairs for p in held})

    def _start(
        self, worker: Queue, grads: Sequence[Tensor], launch: Launch, *writes: bool
    ) -> list[list[Event]]:
        """`writes` is for the state and for the weights, whose events come last."""
        disk, of_grads = self._streaming.disk, list[Hop]()
        if disk is not None:
            disk.reader.run(disk.files.forget_cached_pages)
            grads, of_grads = self._read_from_files(disk, grads)
        kernels = [partial(launches.run, grads, launch) for launches in self._kernels]
        return sweep([of_grads, *self._routes], worker, kernels, [False, *writes])

    def _read_from_files(
        self, disk: Disk, grads: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], list[Hop]]:
        """Returns the gradients' pieces as the kernels will find them, and the way there."""
        filed = [[at for at in its if grads and files.file_of(grads[at])] for its in self._places]
        if not any(filed):
            return grads, []
        packings, staged = [Packing(grads[at] for at in places) for places in filed], list(grads)
        buffers = self._buffers("gradients from disk", DISK_BUFFERS, packings)
        for places, packing, buffer in zip(filed, packings, buffers, strict=True):
            for at, view in zip(places, packing.views(buffer), strict=True):
                staged[at] = view
        return staged, [_disk_hop(disk, packings, buffers)]

    def _arrange(self, tasks: Sequence[Task]) -> None:
        link, disk, mirror, window_bytes, _, has_weights_away = self._streaming
        self._grad_places = {t.operands.parameter: t.grad for t in tasks if t.grad is not None}
        cut = windows.cut(tasks, window_bytes, self.backend.chunk)
        state = [Packing.of(window, windows.state_of) for window in cut]
        weights = [Packing.of(window, windows.weight_of) for window in cut]
        state_at, weights_at = ([packing.homes() for packing in kind] for kind in (state, weights))
        self._routes: list[list[Hop]] = [[], []]
        # What each window's state is copied from as a whole: its pieces, or one buffer.
        sources = state_at
        if disk is not None:
            buffers = self._buffers("disk", DISK_BUFFERS, state)
            self._routes[0].append(_disk_hop(disk, state, buffers))
            state_at, sources = list(map(Packing.views, state, buffers)), [[b] for b in buffers]
        if has_weights_away:
            if disk is not None:
                buffers = self._buffers("weights from disk", DISK_BUFFERS, weights)
                self._routes[1].append(_disk_hop(disk, weights, buffers))
                weights_at = list(map(Packing.views, weights, buffers))
        elif link is not None and mirror is None:
            buffers = self._buffers("device", BUS_BUFFERS, state)
            state_at = list(map(Packing.views, state, buffers))
            targets = state_at if disk is None else [[buffer] for buffer in buffers]
            self._routes[0].append(_bus_hop(link.upload, link.download, sources, targets))
        elif link is not None:  # Even with no weights: waiting for it covers the gradients too.
            staged = list(map(Packing.views, weights, self._buffers("host", BUS_BUFFERS, weights)))
            self._routes[1].append(_bus_hop(link.download, link.upload, weights_at, staged))
            weights_at = staged

        self._spans: list[tuple[int, slice]] = []
        self._places: list[range] = []  # Each window's, among the spans.
        self._parameters = [[piece.task.operands.parameter for piece in window] for window in cut]
        self._kernels = [
            Launches(self.backend, self._relocate(*window), self.device)
            for window in zip(cut, state_at, weights_at, strict=True)
        ]

    def _relocate(
        self, window: windows.Window, state: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> list[Task]:
        tasks, tensors, its_weights = [], iter(state), iter(weights)
        first = len(self._spans)
        for (variant, operands, grad), begin in window:
            weight = None if operands.weight is None else next(its_weights)
            coded = tuple(next(its_weights) for _ in operands.coded)
            moved = windows.with_state(operands, tensors)._replace(weight=weight, coded=coded)
            tasks.append(Task(variant, moved, None if grad is None else len(self._spans)))
            if grad is not None:
                self._spans.append((operands.parameter, slice(begin, begin + operands.length)))
        self._places.append(range(first, len(self._spans)))
        return tasks

    def _buffers(self, kind: str, count: int, packings: Sequence[Packing]) -> list[Tensor]:
        """The one that each window uses, cut to its size."""
        largest = max(PAGE, *(packing.nbytes for packing in packings))
        ring = self._streaming.buffers(kind, min(count, len(packings)), largest)
        return [ring[number % count][: packing.nbytes] for number, packing in enumerate(packings)]


def _disk_hop(disk: Disk, packings: Sequence[Packing], buffers: Sequence[Tensor]) -> Hop:
    fills, drains = [], []
    for packing, buffer in zip(packings, buffers, strict=True):
        move = partial(files.transfer, files.extents(packing.places), buffer)
        fills.append(partial(disk.reader.run, partial(move, writes=False)))
        drains.append(partial(disk.writer.run, partial(move, writes=True)))
    return Hop(DISK_BUFFERS, disk.reader, fills, disk.writer, drains)


def _bus_hop(
    inward: Bus, outward: Bus, outer: Sequence[Sequence[Tensor]], inner: Sequence[Sequence[Tensor]]
) -> Hop:
    pairs = [list(zip(near, far, strict=True)) for near, far in zip(inner, outer, strict=True)]
    fills = [partial(inward.copy, window) for window in pairs]
    drains = [partial(outward.copy, [(far, near) for near, far in window]) for window in pairs]
    return Hop(BUS_BUFFERS, inward, fills, outward, drains)
