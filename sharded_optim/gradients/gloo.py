"""The exchange on gloo: ranks send each other their parts, and each sums its own."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded_optim.gradients.exchange import BucketWindow, Exchange, Reduction, Shipment
from sharded_optim.sharding.communicator import Communicator

# Small enough for a window to stay in the cache between its copy, its send and its sum.
_WINDOW_BYTES = 4 << 20
# How long backward waits for a window, which bounds the gradients that pile up behind a slow peer.
_PATIENCE_SECONDS = 1.0


@dataclass
class _InFlight:
    transfer: Reduction
    completes: Shipment | None  # The bucket of which it is the last window.
    outcome: Future[None] | None = None

    def has_arrived(self, is_patient: bool) -> bool:
        """gloo closes a group when a wait runs out, so a thread does the waiting for us."""
        if self.outcome is None and not is_patient:
            self.outcome = Future()
            threading.Thread(target=self._wait, args=(self.outcome,), daemon=True).start()
            wait([self.outcome], _PATIENCE_SECONDS)
        if self.outcome is None:
            return True
        if is_patient or self.outcome.done():
            self.outcome.result()
        return self.outcome.done()

    def _wait(self, outcome: Future[None]) -> None:
        try:
            self.transfer.work.wait()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)


class GlooExchange(Exchange):
    def __init__(self, reduce_dtype: torch.dtype | None, depth: int) -> None:
        """`depth` windows may be in flight while backward goes on."""
        super().__init__(reduce_dtype)
        self._depth = depth
        self._backlog: deque[Iterator[_InFlight]] = deque()
        self._in_flight: deque[_InFlight] = deque()
        self._gathers: list[Any] = []
        self._spare: list[Tensor] = []

    def note_gradient(self) -> None:
        """CPUs have no streams."""

    def send(self, shipment: Shipment, window_bytes: int) -> None:
        self._backlog.append(self._start(shipment, min(window_bytes, _WINDOW_BYTES)))
        self._work_off_backlog(is_patient=False)

    def join(self) -> None:
        self._work_off_backlog(is_patient=True)
        self._receive_until(0, is_patient=True)
        while self._gathers:
            self._gathers.pop().wait()

    def release(self) -> None:
        self._spare.clear()

    def _work_off_backlog(self, is_patient: bool) -> None:
        """Every rank starts its windows and gathers in the same order, however long it waits."""
        while self._receive_until(self._depth, is_patient) and self._backlog:
            if (started := next(self._backlog[0], None)) is None:
                self._backlog.popleft()
            else:
                self._in_flight.append(started)

    def _receive_until(self, left: int, is_patient: bool) -> bool:
        while len(self._in_flight) > left:
            if not self._in_flight[0].has_arrived(is_patient):
                return False
            arrived = self._in_flight.popleft()
            arrived.transfer.finish()
            if not arrived.transfer.buffer.is_cuda:
                self._spare.append(arrived.transfer.buffer)
            if (shipment := arrived.completes) is not None:
                if len(shipment.sums) > 1 and self._reduce_dtype is None:
                    self._gathers += shipment.replicas.start_gather(shipment.sums.view(-1))
                for notify in shipment.on_arrival:
                    notify()
        return True

    def _start(self, shipment: Shipment, window_bytes: int) -> Iterator[_InFlight]:
        windows = list(self._windows(shipment, window_bytes))
        emptied = shipment._replace(grads=())  # So that they are freed once they are summed.
        for window in windows:
            if self._reduce_dtype is None:
                transfer = self._start_all_to_all(window, shipment.grad_dtype, shipment.replicas)
            else:
                transfer = self._start_reduction(window, self._reduce_dtype, shipment.replicas)
            yield _InFlight(transfer, emptied if window is windows[-1] else None)

    def _start_all_to_all(
        self, window: BucketWindow, dtype: torch.dtype, comm: Communicator
    ) -> Reduction:
        """Gradients travel in their own width and are summed in fp32. Our own part stays here."""
        world, rank = comm.world, comm.rank
        buffer, rows = self._rows(2 * (world - 1), window, dtype)
        sent, received = rows.chunk(2)
        window.pack(sent, range(rank))
        window.pack(sent[rank:], range(rank + 1, world))
        work = comm.start_all_to_all(received, sent)
        own = window.sums[rank if len(window.sums) > 1 else 0]
        ours = range(rank, rank + 1)
        if not window.adds:
            pack_own = partial(window.pack, own[None], ours)
            return Reduction(work, buffer, received, own, True, [pack_own])
        # Earlier sums get the total, as on NCCL and on the host, so offload changes no bit.
        total = torch.empty_like(own[None])
        sum_others = Reduction(work, buffer, received, total[0], False, ()).finish
        add_own = partial(window.pack, total, ours, adds=True)
        return Reduction(
            work, buffer, total, own, True, [sum_others, add_own, *window.preparations]
        )

    def _buffer(self, nbytes: int, device: torch.device) -> Tensor:
        # Fresh host memory costs a page fault every 4 KiB.
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or buffer.numel() < nbytes:
            buffer = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        return buffer
