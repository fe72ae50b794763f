"""Copies of gradient shards in pinned memory, for an update on the host."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.tensors import version_of
from sharded_optim.checksums import checksum
from sharded_optim.layout.order import as_in_memory
from sharded_optim.streams.queues import Link


class _Sent(NamedTuple):
    grad: Tensor  # Holding it keeps its address from being another gradient's.
    version: int
    checksum: Tensor  # Edits through `.data`, and some of torch's own, leave the version alone.


class GradientMirror:
    def __init__(self, link: Link) -> None:
        self._link = link
        # Muon sends a parameter's result after its gradient, and pinning anew would be slow.
        self._copies: dict[tuple[int, torch.dtype], Tensor] = {}
        self._sent: dict[int, _Sent] = {}

    def send(self, parameter: int, grad: Tensor) -> None:
        """Start the copy of a dense gradient that is probably final."""
        link, copy = self._link, self._copy_for(parameter, grad)
        self._sent[parameter] = _Sent(grad, version_of(grad), checksum(grad))
        link.download.wait(link.compute.record())
        link.download.copy([(copy, as_in_memory(grad.detach()))])

    def collect(self, grads: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Send whatever was not sent or has changed since, and return the host's copies.

        They are complete once anything queued after them on the download stream is.
        """
        alike = [
            parameter
            for parameter, grad in grads.items()
            if (sent := self._sent.get(parameter)) is not None
            and (sent.grad.data_ptr(), sent.version) == (grad.data_ptr(), version_of(grad))
        ]
        matches = [checksum(grads[p]) == self._sent[p].checksum for p in alike]
        current = set(compress(alike, torch.stack(matches).all(dim=1).tolist())) if alike else set()
        for parameter in grads.keys() - current:
            self.send(parameter, grads[parameter])
        return {parameter: self._copies[parameter, grad.dtype] for parameter, grad in grads.items()}

    def forget(self) -> None:
        if self._sent:
            self._settle()
            self._sent.clear()

    def __del__(self) -> None:
        self.forget()  # The copies must not be unpinned while they are being written.

    def _copy_for(self, parameter: int, grad: Tensor) -> Tensor:
        copy = self._copies.get(key := (parameter, grad.dtype))
        if copy is None or copy.numel() != grad.numel():
            if copy is not None:
                self._settle()
            copy = self._copies[key] = self._link.pin(grad.nbytes).view(grad.dtype)
        return copy

    def _settle(self) -> None:
        self._link.download.record().synchronize()
