"""Carries a rank's shards to a rank that reads them, in pieces that take little memory."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from sharded_optim.devices import is_capturing
from sharded_optim.sharding.read_server import ReadServer
from sharded_optim.streams import open_link
from sharded_optim.streams.queues import Event

_PIECE_BYTES = 4 << 20


def read_into(target: Tensor, server: ReadServer, peer: int, shelf: str, *key: Any) -> None:
    """Fills a flat host tensor by the shelf's `read(*key, begin, end)`, which counts bytes."""
    raw = target.view(torch.uint8)
    for begin in range(0, len(raw), _PIECE_BYTES):
        piece = raw[begin : begin + _PIECE_BYTES]
        server.ask(peer, shelf, "read", *key, begin, begin + len(piece), into=piece)


class Staging:
    """Copies pieces to the host for the thread that answers reads.

    The device may be waiting in a collective for the very rank that asks. So the copy has a stream
    of its own, and goes into a buffer that exists already: allocating can wait for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._link, self._lock = device, open_link(device), threading.Lock()
        self._buffer = self._link.pin(_PIECE_BYTES) if self._link else None

    def mark(self) -> Event | None:
        """Returns the point at which the current stream's writes so far are done."""
        if self._link is None or is_capturing(self._device):  # That event would never happen.
            return None
        return self._link.compute.record()

    def copy(self, tensor: Tensor, begin: int, end: int, written: Event | None = None) -> Tensor:
        """Returns these bytes of it, on the host."""
        piece = tensor.detach().reshape(-1).view(torch.uint8)[begin:end]
        if written is not None:
            written.synchronize()
        if self._link is None or self._buffer is None:
            return piece.to("cpu", copy=True)
        with self._lock:
            staged = self._buffer[: len(piece)]
            self._link.download.copy([(staged, piece)])
            self._link.download.record().synchronize()
            return staged.clone()
