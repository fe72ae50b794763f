"""Decides whose state leaves the device, where it goes, and which lane updates it."""

from __future__ import annotations

import socket
from collections.abc import Sequence

import torch
from torch import Tensor

from sharded_optim.kernels import select_backend
from sharded_optim.kernels.lanes import Lane, Task
from sharded_optim.offload import memory, queues
from sharded_optim.offload.lane import DISK_BUFFERS, Disk, StreamedLane, Streaming
from sharded_optim.offload.mirror import GradientMirror
from sharded_optim.offload.residence import residence_for
from sharded_optim.options import Offload
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import Allocator
from sharded_optim.streams.files import ScratchFiles
from sharded_optim.streams.queues import Event
from sharded_optim.waits import waiting_for


def select(slots: Sequence[Slot], options: Offload | None) -> None:
    """A fraction takes the first parameters, whose gradients would be the last to arrive."""
    if options is None:
        return
    choice = 1.0 if options.select is None else options.select
    if callable(choice):
        for slot in slots:
            slot.treat(is_offloaded=bool(choice(slot.name or str(slot.index), slot.param)))
        # A group that is added later, or an annex, may well hold nothing that was meant.
        is_first = bool(slots) and slots[0].group == 0 and slots[0].has_weight
        if is_first and not any(s.name or s.treatment.is_offloaded for s in slots):
            raise ValueError(
                "Offload's select chose nothing, and saw numbers for names: pass "
                "model.named_parameters(), or select=0.0 to offload nothing"
            )
        return
    sizes = [slot.split.box.whole.numel() * slot.param.requires_grad for slot in slots]
    wanted = choice * sum(sizes)
    for slot, size in zip(slots, sizes, strict=True):
        slot.treat(is_offloaded=wanted > 0 or choice == 1)
        wanted -= size


class Offloader:
    """Without options it serves `offload_state`, as if `compute="device"` selected nothing."""

    def __init__(self, options: Offload | None, backend_name: str, device: torch.device) -> None:
        """An update on the host takes a second backend. A name stands for both fused ones."""
        self.options, self._options, self._device = options, options or Offload(), device
        self.link, self.residence = queues.link_to(device), residence_for(options, device)
        self.update: Event | None = None  # The end of a step that goes on in a thread.
        self._buffers: dict[str, list[Tensor]] = {}
        self.mirror: GradientMirror | None = None
        here = away = backend_name
        if self._options.updates_on_host and self.link is not None:
            self.mirror = GradientMirror(self.link)
            here = "triton" if backend_name == "cpu" and device.type != "cpu" else backend_name
            away = "cpu" if backend_name == "triton" else backend_name
        self.backend = self.host_backend = select_backend(here, device)
        if self.mirror is not None:
            self.host_backend = select_backend(away, torch.device("cpu"))
        self._files = None if (path := self._options.path) is None else ScratchFiles(path)
        # State that the host updates never crosses the bus, and need not be pinned.
        self.place: Allocator = self._files or memory.HostMemory(None if self.mirror else self.link)
        self.is_elsewhere = self.link is not None or self._files is not None

    @property
    def bytes_on_disk(self) -> int:
        return self._files.nbytes if self._files else 0

    @property
    def takes_gradients(self) -> bool:
        """Whether the update reads them elsewhere than on the device."""
        return self.mirror is not None or self.residence is not None

    def lanes(
        self, here: Sequence[Task], away: Sequence[Task], streamed: Sequence[Task], parameters: int
    ) -> list[Lane]:
        """The state of those that are `away` is offloaded, and of the `streamed` the weight too."""
        if not self.is_elsewhere:
            here, away = sorted([*here, *away], key=lambda task: task.operands.parameter), []
        lanes = [Lane(self.backend, here, parameters, self._device)] if here else []
        device = self._device if self.mirror is None else torch.device("cpu")
        for tasks in filter(None, (away, streamed)):
            disk = Disk(self._files, queues.worker(), queues.worker()) if self._files else None
            window = self._options.staging_mb * 2**20 / DISK_BUFFERS
            way = Streaming(self.link, disk, self.mirror, window, self._staging, tasks is streamed)
            lanes.append(StreamedLane(self.host_backend, tasks, parameters, device, way))
        return lanes

    def await_update(self) -> None:
        """If that has failed, this raises until `update` is cleared."""
        if self.update is not None and self.residence is not None:
            with waiting_for(self.residence.updater):
                self.update.synchronize()
            self.update = None

    def release(self) -> None:
        self._buffers.clear()
        self.forget_gradients()

    def forget_gradients(self) -> None:
        if self.mirror is not None:
            self.mirror.forget()

    def require_host_memory(self, state: int, gradients: int, comm: Communicator | None) -> None:
        """With `comm` it is collective, and adds up the ranks that share a host."""
        needed = state if self._files is None else 0
        if self.mirror is not None and not (self.residence and self.residence.directory):
            needed += gradients
        if self.mirror is not None or self._files is not None:
            needed += min(state, int(self._options.staging_mb * 2**20))
        report = socket.gethostname(), needed, memory.available_bytes()
        reports = [report] if comm is None else comm.gather_objects(report)
        for host, _, available in reports:
            total = sum(size for other, size, _ in reports if other == host)
            if available is not None and total > available:
                raise MemoryError(
                    f"offloading needs {total:,} bytes of host memory on {host}, which has "
                    f"{available:,} available: use Offload(directory=...), a smaller Precision, "
                    "or select fewer parameters"
                )

    def _staging(self, kind: str, count: int, nbytes: int) -> Sequence[Tensor]:
        """Kept between lanes, since pinning is slow."""
        ring = self._buffers.get(kind, [])
        if len(ring) < count or len(ring[0]) < nbytes:
            ring.clear()
            ring = self._buffers[kind] = [self._buffer(kind, nbytes) for _ in range(count)]
        return ring

    def _buffer(self, kind: str, nbytes: int) -> Tensor:
        if kind == "device":
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        if self.link is None or (kind.endswith("disk") and self.mirror is not None):
            return memory.whole_pages(nbytes)
        return self.link.pin(nbytes)
