"""The exchange on NCCL: a side stream packs, reduces and adds, and backward joins it once."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from sharded_optim.gradients.exchange import Exchange, Shipment
from sharded_optim.streams.queues import Link, Queue


class NcclExchange(Exchange):
    """Buffers are taken and freed on the side stream, so each window reuses the last one's."""

    def __init__(self, reduce_dtype: torch.dtype | None, link: Link) -> None:
        super().__init__(reduce_dtype)
        self._link, self._is_busy = link, False
        self._producers: set[Queue] = set()

    def note_gradient(self) -> None:
        self._producers.add(self._link.compute)

    def send(self, shipment: Shipment, window_bytes: int) -> None:
        side = self._link.traffic
        side.keep([shipment.sums, *(grad for grad in shipment.grads if grad is not None)])
        for stream in {self._link.compute, *self._producers}:
            side.wait(stream.record())
        self._producers.clear()
        self._is_busy = True
        side.run(partial(self._reduce, shipment, window_bytes))

    def join(self) -> None:
        if self._is_busy:
            self._link.compute.wait(self._link.traffic.record())
        self._is_busy = False
        self._producers.clear()

    def release(self) -> None:
        """torch's allocator keeps the buffers."""

    def _reduce(self, shipment: Shipment, window_bytes: int) -> None:
        for window in self._windows(shipment, window_bytes):
            dtype = self._reduce_dtype or shipment.sums.dtype
            self._start_reduction(window, dtype, shipment.replicas).finish()
        for notify in shipment.on_arrival:
            notify()

    def _buffer(self, nbytes: int, device: torch.device) -> Tensor:
        # Zeros, because torch's check of collectives for NaN would object to the padding.
        return torch.zeros(nbytes, dtype=torch.uint8, device=device)
