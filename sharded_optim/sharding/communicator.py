"""Process groups of our own, so that our collectives never interleave with anyone else's."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim import _torch_internals as internals

T = TypeVar("T")


@dataclass
class _Channel:
    backend: str
    data: dist.ProcessGroup
    host: dist.ProcessGroup
    in_use: bool = False


@dataclass
class _Pool:
    """The groups made for one parent group. Making and destroying them is collective, and
    garbage collection is not, so a discarded optimizer's channel is kept for the next."""

    setup: dist.ProcessGroup
    channels: list[_Channel] = field(default_factory=list)


_pools: weakref.WeakKeyDictionary[dist.ProcessGroup, _Pool] = weakref.WeakKeyDictionary()


def _gather_objects(value: T, group: dist.ProcessGroup) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _duplicate(parent: dist.ProcessGroup, backend: str) -> dist.ProcessGroup:
    ranks = dist.get_process_group_ranks(parent)
    is_subgroup = len(ranks) < dist.get_world_size()
    if is_subgroup:
        # Only the members are here, and they find each other by a name that torch derives from
        # how many groups each belongs to.
        target = max(_gather_objects(internals.process_group_count(), parent))
        while internals.process_group_count() < target:
            dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
    timeout = internals.timeout_of(parent)
    return dist.new_group(ranks, timeout, backend, use_local_synchronization=is_subgroup)


def _acquire_channel(parent: dist.ProcessGroup, backend: str) -> _Channel:
    if parent not in _pools:
        _pools[parent] = _Pool(_duplicate(parent, "gloo"))
    pool = _pools[parent]
    free = {i for i, c in enumerate(pool.channels) if not c.in_use and c.backend == backend}
    backends, free_by_rank = zip(*_gather_objects((backend, free), pool.setup), strict=True)
    if len(set(backends)) > 1:
        raise ValueError("some ranks have their parameters on a GPU and some on the CPU")
    if free_everywhere := set.intersection(*free_by_rank):
        channel = pool.channels[min(free_everywhere)]
    else:
        channel = _Channel(backend, _duplicate(parent, backend), _duplicate(parent, "gloo"))
        pool.channels.append(channel)
    channel.in_use = True
    return channel


class Communicator:
    """The replicas of one optimizer. With a single replica every method is local.

    Tensors travel on `data`. Decisions are made on `host`, a gloo group, so that making one
    never waits for a GPU.
    """

    def __init__(self, parent: dist.ProcessGroup | None, device: torch.device) -> None:
        self.world, self.rank, self.is_nccl = 1, 0, False
        if parent is None or parent.size() == 1:
            return
        self.is_nccl = device.type == "cuda" and dist.get_backend(parent) != "gloo"
        channel = _acquire_channel(parent, "nccl" if self.is_nccl else "gloo")
        weakref.finalize(self, setattr, channel, "in_use", False)
        self.data, self.host = channel.data, channel.host
        self.world, self.rank = self.data.size(), self.data.rank()

    def gather_objects(self, value: T) -> list[T]:
        return [value] if self.world == 1 else _gather_objects(value, self.host)

    def sum(self, tensor: Tensor) -> None:
        if self.world > 1:
            dist.all_reduce(tensor, group=self.data)

    def broadcast(self, flat: Tensor) -> None:
        """From rank 0."""
        if self.world > 1 and flat.numel() > 0:
            group = self.host if flat.device.type == "cpu" else self.data
            dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)

    def start_gather(self, flat: Tensor) -> list[Any]:
        """Fill `flat`, in place, with each rank's own part of it. Returns work to wait for."""
        shards = flat.view(torch.uint8).chunk(self.world)
        if self.is_nccl:
            whole = flat.view(torch.uint8)
            return [internals.all_gather(whole, shards[self.rank], self.data, async_op=True)]
        # gloo's all-gather goes through a copy of the whole buffer.
        return [
            dist.broadcast(shard, group=self.data, async_op=True, group_src=owner)
            for owner, shard in enumerate(shards)
        ]

    def move_on_host(self, flat: Tensor, source: int, target: int) -> None:
        """Called by both ranks, each with its own CPU tensor."""
        if self.rank == source:
            dist.send(flat.view(torch.uint8), group=self.host, group_dst=target)
        else:
            dist.recv(flat.view(torch.uint8), group=self.host, group_src=source)

    def require_equal(self, facts: dict[str, object], remedy: str) -> None:
        """Raise on every rank, naming the first fact on which a rank differs from rank 0."""
        first, *others = self.gather_objects(facts)
        for rank, theirs in enumerate(others, start=1):
            for key in {**first, **theirs}:
                if first.get(key) != theirs.get(key):
                    raise ValueError(
                        f"ranks disagree on {key}: rank 0 has {first.get(key)}, "
                        f"rank {rank} has {theirs.get(key)}. {remedy}"
                    )
