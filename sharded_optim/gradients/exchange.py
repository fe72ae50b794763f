"""Sums buckets of gradients over the replicas, a window at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch import process_groups
from sharded_optim._torch.tensors import foreach_add_, foreach_copy_
from sharded_optim.formats.floats import BLOCK
from sharded_optim.layout.buckets import BucketLayout, Stripe, ceil_div
from sharded_optim.sharding.communicator import Communicator


class Shipment(NamedTuple):
    """One bucket's flat gradients, of which None counts as zeros, and where their sums go."""

    replicas: Communicator
    layout: BucketLayout
    grads: Sequence[Tensor | None]
    grad_dtype: torch.dtype
    sums: Tensor  # One row for our own shard, or at stage 0 a row for every rank's.
    adds: bool  # False replaces the sums.
    on_arrival: Sequence[Callable[[], None]]
    # Nothing writes the sums until a first window has come from all replicas, since one that has
    # not begun this pass may still be reading them.
    preparations: Sequence[Callable[[], object]] = ()


class Reduction(NamedTuple):
    """A collective in flight, which owns its buffer until it is finished."""

    work: Any
    buffer: Tensor
    received: Tensor  # Along its first dimension are the terms that are still to go into `sums`.
    sums: Tensor
    adds: bool
    preparations: Sequence[Callable[[], object]]
    weight: int = 1

    def finish(self) -> None:
        self.work.wait()
        for prepare in self.preparations:
            prepare()
        received, sums = self.received, self.sums
        terms = received[0] if len(received) == 1 else received.sum(dim=0, dtype=sums.dtype)
        if self.adds:
            sums.add_(terms, alpha=self.weight)
        elif self.weight == 1:
            sums.copy_(terms)
        else:
            sums.copy_(terms).mul_(self.weight)


class BucketWindow(NamedTuple):
    """The same stretch of every rank's shard. Its copies grow with the tensors, not the ranks."""

    stripes: Sequence[Stripe]
    grads: Sequence[Tensor | None]
    sums: Tensor
    adds: bool
    preparations: Sequence[Callable[[], object]] = ()

    def pack(self, rows: Tensor, ranks: range, adds: bool = False) -> None:
        """A row for each of `ranks`."""
        targets, sources = [], []
        for stripe in self.stripes:
            member, start, own, offset, length, step = stripe.among(ranks)
            if not own:
                continue
            first, grad = own.start - ranks.start, self.grads[member]
            target = rows[first : first + len(own), offset : offset + length]
            if grad is not None:
                strides = step if len(own) > 1 else length, 1
                sources.append(grad[start:].as_strided(target.shape, strides))
                targets.append(
                    target.as_strided(target.shape, strides) if len(own) == 1 else target
                )
            elif not adds:
                target.zero_()
        if targets:
            (foreach_add_ if adds else foreach_copy_)(targets, sources)

    def padding(self, rows: Tensor) -> Iterator[Tensor]:
        """The parts of all ranks' rows that `pack` leaves alone."""
        world, width = rows.shape
        edges = {
            edge for stripe in self.stripes for edge in (stripe.ranks.start, stripe.ranks.stop)
        }
        for first, last in pairwise(sorted({0, world, *edges})):
            spans = [(s.offset, s.offset + s.length) for s in self.stripes if first in s.ranks]
            for (_, begin), (end, _) in pairwise([(0, 0), *sorted(spans), (width, width)]):
                if begin < end:
                    yield rows[first:last, begin:end]


class Exchange(ABC):
    """The model may have collectives of its own in backward, and a rank that lacks a gradient may
    reach those before it sends a bucket. So backward must never depend on a peer's bucket."""

    def __init__(self, reduce_dtype: torch.dtype | None) -> None:
        self._reduce_dtype = reduce_dtype

    @abstractmethod
    def note_gradient(self) -> None:
        """The current stream has made a gradient that will be sent."""

    @abstractmethod
    def send(self, shipment: Shipment, window_bytes: int) -> None:
        """Its gradients may be read at any time until `join`."""

    @abstractmethod
    def join(self) -> None:
        """Whatever the current stream does from now on sees all sums."""

    @abstractmethod
    def release(self) -> None:
        """Free the buffers that are kept for reuse."""

    @abstractmethod
    def _buffer(self, nbytes: int, device: torch.device) -> Tensor:
        """At least so many bytes, of any content: what is summed as padding is never read."""

    def _pack_all(self, window: BucketWindow, rows: Tensor) -> None:
        window.pack(rows, range(len(rows)))

    def _windows(self, shipment: Shipment, window_bytes: int) -> Iterator[BucketWindow]:
        """Buffers thus stay small, however large a tensor is."""
        layout, size = shipment.layout, shipment.layout.shard_size
        itemsize = (self._reduce_dtype or shipment.grad_dtype).itemsize
        most = (window_bytes // (itemsize * shipment.replicas.world * BLOCK) + 1) * BLOCK
        width = ceil_div(ceil_div(size, ceil_div(size, most)), BLOCK) * BLOCK
        for begin in range(0, size, width):
            stripes = layout.window(begin, begin + width)
            sums = shipment.sums[:, begin : begin + width]
            preparations = () if begin else shipment.preparations
            yield BucketWindow(stripes, shipment.grads, sums, shipment.adds, preparations)

    def _start_reduction(
        self, window: BucketWindow, dtype: torch.dtype, comm: Communicator
    ) -> Reduction:
        """By the backend's own reduce-scatter, or its all-reduce if we keep all rows."""
        world, group, keeps_all = comm.world, comm.data, len(window.sums) > 1
        buffer, rows = self._rows(world + (not keeps_all), window, dtype)
        sent = rows[:world]
        self._pack_all(window, sent)
        # A sum in fp16 could overflow where the mean does not.
        weight = world if dtype == torch.float16 else 1
        if weight > 1:
            sent.div_(weight)
        if keeps_all:
            work, received = torch.distributed.all_reduce(sent, group=group, async_op=True), sent
        else:
            received = rows[world:]
            work = process_groups.reduce_scatter(
                received[0], sent.view(-1), group=group, async_op=True
            )
        return Reduction(
            work, buffer, received[None], window.sums, window.adds, window.preparations, weight
        )

    def _rows(self, count: int, window: BucketWindow, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        nbytes = count * window.sums.shape[1] * dtype.itemsize
        buffer = self._buffer(nbytes, window.sums.device)
        return buffer, buffer[:nbytes].view(dtype).view(count, -1)
