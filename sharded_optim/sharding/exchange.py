"""Sums one bucket's gradients onto their owners."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim import _torch_internals as internals
from sharded_optim.formats.floats import BLOCK
from sharded_optim.layout.buckets import Stripe
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.partition import Bucket

FlatGrads = Sequence[Tensor | None]  # One a member of the bucket. None counts as zeros.

# Small enough for a window to stay in the cache between its copy, its send and its sum.
_HOST_WINDOW_MB = 4


@dataclass
class Transfer:
    """A collective in flight. It owns its buffer until `Exchange.finish`."""

    work: Any
    buffer: Tensor
    received: Tensor  # A row for each term that is still to be added to `total`.
    total: Tensor
    weight: int = 1
    is_last: bool = False  # Of its bucket.


class _Window(NamedTuple):
    """The same stretch of every rank's shard. Its copies grow with the tensors, not the ranks."""

    stripes: Sequence[Stripe]
    grads: FlatGrads
    shard_size: int

    def pack(self, rows: Tensor, ranks: range, adds: bool = False) -> None:
        """A row for each of `ranks`."""
        targets, sources = [], []
        for stripe in self.stripes:
            member, start, own, offset, length = stripe.among(ranks, self.shard_size)
            if not own:
                continue
            first, grad = own.start - ranks.start, self.grads[member]
            target = rows[first : first + len(own), offset : offset + length]
            if grad is not None:
                strides = self.shard_size if len(own) > 1 else length, 1
                sources.append(grad[start:].as_strided(target.shape, strides))
                targets.append(
                    target.as_strided(target.shape, strides) if len(own) == 1 else target
                )
            elif not adds:
                target.zero_()
        if targets:
            (torch._foreach_add_ if adds else torch._foreach_copy_)(targets, sources)


class Exchange:
    def __init__(self, comm: Communicator, sharding: Sharding) -> None:
        self._comm = comm
        self._reduce_dtype = sharding.reduce_dtype
        megabytes = sharding.bucket_mb if comm.is_nccl else min(sharding.bucket_mb, _HOST_WINDOW_MB)
        self._window_bytes = int(megabytes * 2**20)
        self._spare: list[Tensor] = []

    def start(
        self, bucket: Bucket, grads: FlatGrads, total: Tensor, add: bool
    ) -> Iterator[Transfer]:
        """Begin to set `total`, our shard, to the sum over ranks, or to `add` that to it.

        Each item starts one window of the shards, so buffers stay small however large a tensor
        is. The gradients are copied, and may change or be freed after the last item.
        """
        dtype = self._reduce_dtype or bucket.slots[0].grad_dtype
        is_plain = self._reduce_dtype or (self._comm.is_nccl and dtype.itemsize >= 4)
        collective = self._reduce_scatter if is_plain else self._all_to_all
        width = (self._window_bytes // (dtype.itemsize * self._comm.world * BLOCK) + 1) * BLOCK
        for begin in range(0, len(total), width):
            window = _Window(bucket.layout.window(begin, begin + width), grads, len(total))
            transfer = collective(window, total[begin : begin + width], add, dtype)
            transfer.is_last = begin + width >= len(total)
            yield transfer

    def release(self) -> None:
        self._spare.clear()

    def finish(self, transfer: Transfer) -> None:
        transfer.work.wait()
        received, total = transfer.received, transfer.total
        terms = received[0] if len(received) == 1 else received.sum(dim=0, dtype=total.dtype)
        total.add_(terms, alpha=transfer.weight)
        if not total.is_cuda:
            self._spare.append(transfer.buffer)

    def _reduce_scatter(
        self, window: _Window, total: Tensor, add: bool, dtype: torch.dtype
    ) -> Transfer:
        world = self._comm.world
        buffer, rows = self._rows(world + 1, total, dtype)
        window.pack(rows, range(world))
        # A sum in fp16 could overflow where the mean does not.
        weight = world if dtype == torch.float16 else 1
        if weight > 1:
            rows[:world].div_(weight)
        if not add:
            total.zero_()
        work = internals.reduce_scatter(
            rows[world], rows[:world].view(-1), group=self._comm.data, async_op=True
        )
        return Transfer(work, buffer, rows[world:], total, weight)

    def _all_to_all(
        self, window: _Window, total: Tensor, add: bool, dtype: torch.dtype
    ) -> Transfer:
        """Gradients travel in their own width and are summed in fp32. Our own part stays here."""
        world, rank = self._comm.world, self._comm.rank
        buffer, rows = self._rows(2 * (world - 1), total, dtype)
        sent, received = rows.chunk(2)
        window.pack(sent, range(rank))
        window.pack(sent[rank:], range(rank + 1, world))
        work = self._comm.start_all_to_all(received, sent)
        window.pack(total[None], range(rank, rank + 1), add)
        return Transfer(work, buffer, received, total)

    def _rows(self, count: int, total: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Fresh host memory costs a page fault every 4 KiB. On a GPU torch's allocator caches.
        nbytes = count * total.numel() * dtype.itemsize
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or buffer.numel() < nbytes:
            buffer = torch.zeros(nbytes, dtype=torch.uint8, device=total.device)
        return buffer, buffer[:nbytes].view(dtype).view(count, -1)
