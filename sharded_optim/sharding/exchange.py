"""Sums one bucket's gradients onto their owners."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim import _torch_internals as internals
from sharded_optim.layout.buckets import BLOCK, Fragment, Shards
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.partition import Bucket

FlatGrads = Sequence[Tensor | None]  # One a member of the bucket. None counts as zeros.

# Small enough for a window to stay in the cache between its copy, its send and its sum.
_HOST_WINDOW_MB = 8


@dataclass
class Transfer:
    """A collective in flight. It owns its buffer until `Exchange.finish`."""

    work: Any
    buffer: Tensor
    received: Tensor  # A row for each term that is still to be added to `total`.
    total: Tensor
    weight: int = 1
    is_last: bool = False  # Of its bucket.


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
            shards = bucket.layout.window(begin, begin + width)
            transfer = collective(shards, grads, total[begin : begin + width], add, dtype)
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
        self, shards: Shards, grads: FlatGrads, total: Tensor, add: bool, dtype: torch.dtype
    ) -> Transfer:
        world = self._comm.world
        buffer, rows = self._rows(world + 1, total, dtype)
        for row, fragments in zip(rows, shards, strict=False):
            _pack(row, fragments, grads)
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
        self, shards: Shards, grads: FlatGrads, total: Tensor, add: bool, dtype: torch.dtype
    ) -> Transfer:
        """Gradients travel in their own width and are summed in fp32. Our own part stays here."""
        comm = self._comm
        peers = [rank for rank in range(comm.world) if rank != comm.rank]
        buffer, rows = self._rows(2 * len(peers), total, dtype)
        sent, received = rows.chunk(2)
        for row, peer in zip(sent, peers, strict=True):
            _pack(row, shards[peer], grads)
        splits = [int(rank != comm.rank) for rank in range(comm.world)]
        work = dist.all_to_all_single(received, sent, splits, splits, comm.data, async_op=True)
        if add:
            for fragment in shards[comm.rank]:
                if (grad := grads[fragment.member]) is not None:
                    total[fragment.in_shard].add_(grad[fragment.in_tensor])
        else:
            _pack(total, shards[comm.rank], grads)
        return Transfer(work, buffer, received, total)

    def _rows(self, count: int, total: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Fresh host memory costs a page fault every 4 KiB. On a GPU torch's allocator caches.
        nbytes = count * total.numel() * dtype.itemsize
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or buffer.numel() < nbytes:
            buffer = torch.zeros(nbytes, dtype=torch.uint8, device=total.device)
        return buffer, buffer[:nbytes].view(dtype).view(count, -1)


def _pack(shard: Tensor, fragments: Sequence[Fragment], grads: FlatGrads) -> None:
    targets, sources = [], []
    for fragment in fragments:
        grad = grads[fragment.member]
        if grad is None:
            shard[fragment.in_shard].zero_()
        else:
            targets.append(shard[fragment.in_shard])
            sources.append(grad[fragment.in_tensor])
    if targets:
        torch._foreach_copy_(targets, sources)
