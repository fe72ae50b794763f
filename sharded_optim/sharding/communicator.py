"""Process groups of our own, so that our collectives never interleave with anyone else's."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim import _torch_internals as internals

T = TypeVar("T")

# Tags. A rank that has dropped out of a step must not have its next gradients taken for weights.
_ALL_TO_ALL, _GATHER = 1, 2


@dataclass
class _Channel:
    kind: tuple[str, timedelta | None]  # Its backend and timeout.
    data: dist.ProcessGroup
    host: dist.ProcessGroup
    in_use: bool = False
    swaps: list[Any] = field(default_factory=list)  # Under way. gloo does not keep them alive.


class _Swap:
    """A message to and one from each other rank."""

    def __init__(self, works: list[Any], channel: _Channel) -> None:
        self._works, self._channel = works, channel
        channel.swaps.append(self)

    def wait(self) -> None:
        while self._works:  # A second wait for a message would never end.
            self._works.pop().wait()
        self._channel.swaps.remove(self)


@dataclass
class _Pool:
    """The groups made for one set of ranks. Making and destroying them is collective, and
    garbage collection is not, so a discarded optimizer's channel is kept for the next."""

    setup: dist.ProcessGroup
    channels: list[_Channel] = field(default_factory=list)


_pools: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], _Pool]] = weakref.WeakKeyDictionary()


def _gather_objects(value: T, group: dist.ProcessGroup) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _new_group(
    group_counts: Mapping[int, int], backend: str, timeout: timedelta | None
) -> dist.ProcessGroup:
    """`group_counts` maps each member to the number of groups that it is in."""
    is_subgroup = len(group_counts) < dist.get_world_size()
    # Only the members of a subgroup are here, and they find each other by a name that torch
    # derives from that number.
    with internals.without_bound_device():
        while is_subgroup and internals.process_group_count() < max(group_counts.values()):
            dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
        ranks = sorted(group_counts)
        return dist.new_group(ranks, timeout, backend, use_local_synchronization=is_subgroup)


def _acquire_channel(
    group_counts: Mapping[int, int], backend: str, timeout: timedelta | None
) -> _Channel:
    pools, ranks = _pools.setdefault(dist.group.WORLD, {}), tuple(sorted(group_counts))
    if ranks not in pools:
        pools[ranks] = _Pool(_new_group(group_counts, "gloo", timeout))
    pool = pools[ranks]
    kind = backend, timeout
    free = {i for i, c in enumerate(pool.channels) if c.kind == kind and not (c.in_use or c.swaps)}
    reports = _gather_objects((backend, free, internals.process_group_count()), pool.setup)
    backends, free_by_rank, counts = zip(*reports, strict=True)
    if len(set(backends)) > 1:
        raise ValueError("some ranks have their parameters on a GPU and some on the CPU")
    if free_everywhere := set.intersection(*free_by_rank):
        channel = pool.channels[min(free_everywhere)]
    else:
        group_counts = dict(zip(ranks, counts, strict=True))
        data, host = (_new_group(group_counts, name, timeout) for name in (backend, "gloo"))
        channel = _Channel(kind, data, host)
        pool.channels.append(channel)
    channel.in_use = True
    return channel


class Communicator:
    """Some of one optimizer's ranks. With a single rank every method is local.

    Tensors travel on `data`. Decisions are made on `host`, a gloo group, so that making one
    never waits for a GPU.
    """

    def __init__(
        self,
        group_counts: Mapping[int, int] | None = None,
        is_nccl: bool = False,
        timeout: timedelta | None = None,
    ) -> None:
        self.ranks = sorted(group_counts or [0])  # In the world's numbering.
        self.world, self.rank, self.is_nccl = len(self.ranks), 0, is_nccl
        self._timeout = timeout
        if group_counts is not None and self.world > 1:
            channel = _acquire_channel(group_counts, "nccl" if is_nccl else "gloo", timeout)
            weakref.finalize(self, setattr, channel, "in_use", False)
            self.data, self.host, self.rank = channel.data, channel.host, channel.data.rank()
            self._channel = channel

    @classmethod
    def joining(cls, groups: Sequence[dist.ProcessGroup], device: torch.device) -> Communicator:
        """All ranks on the grid of which `groups` are the lines through this rank."""
        counts = {dist.get_rank(): internals.process_group_count()}
        if not groups:
            return cls(counts)
        if any(group.size() == dist.get_world_size() for group in groups):
            counts = dict.fromkeys(range(dist.get_world_size()), 0)
        else:
            for group in groups:
                for theirs in _gather_objects(counts, group):
                    counts |= theirs
        is_nccl = device.type == "cuda" and dist.get_backend(groups[0]) != "gloo"
        return cls(counts, is_nccl, internals.timeout_of(groups[0]))

    def among(self, ranks: Sequence[int]) -> Communicator:
        """Collective: each of our ranks names the part of them that it belongs to."""
        if sorted(ranks) == self.ranks:
            return self
        counts = zip(self.ranks, self.gather_objects(internals.process_group_count()), strict=True)
        members = {rank: count for rank, count in counts if rank in ranks}
        return Communicator(members, self.is_nccl, self._timeout)

    def on_host(self) -> Communicator:
        """Collective. The same ranks on gloo groups that a thread can have to itself."""
        counts = self.gather_objects(internals.process_group_count())
        return Communicator(dict(zip(self.ranks, counts, strict=True)), False, self._timeout)

    def gather_objects(self, value: T) -> list[T]:
        return [value] if self.world == 1 else _gather_objects(value, self.host)

    def sum(self, tensor: Tensor) -> None:
        if self.world > 1:
            dist.all_reduce(tensor, group=self.data)

    def maximum(self, tensor: Tensor) -> None:
        if self.world > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.data)

    def broadcast(self, flat: Tensor) -> None:
        """From rank 0."""
        if self.world > 1 and flat.numel() > 0:
            group = self.host if flat.device.type == "cpu" else self.data
            dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Any:
        """Both have a row for each other rank. Returns work that must be waited for."""
        if sent.device.type == "cpu":
            return self._start_swap(received.unbind(), sent.unbind(), _ALL_TO_ALL)
        splits = [int(rank != self.rank) for rank in range(self.world)]
        return dist.all_to_all_single(received, sent, splits, splits, self.data, async_op=True)

    def start_gather(self, flat: Tensor, may_be_left: bool = False) -> list[Any]:
        """Fill `flat`, in place, with each rank's own part of it. Returns work to wait for.

        If that `may_be_left` undone, it still ends before its process group does.
        """
        shards = flat.view(torch.uint8).chunk(self.world)
        if self.is_nccl:
            whole = flat.view(torch.uint8)
            return [internals.all_gather(whole, shards[self.rank], self.data, async_op=True)]
        if flat.device.type == "cpu" and not may_be_left:
            others = shards[: self.rank] + shards[self.rank + 1 :]
            return [self._start_swap(others, [shards[self.rank]] * len(others), _GATHER)]
        # gloo's all-gather goes through a copy of the whole buffer.
        return [
            dist.broadcast(shard, group=self.data, async_op=True, group_src=owner)
            for owner, shard in enumerate(shards)
        ]

    def _start_swap(self, received: Sequence[Tensor], sent: Sequence[Tensor], tag: int) -> _Swap:
        """Faster than gloo's collectives, which pass through its worker threads."""
        works, peers = [], (rank for rank in range(self.world) if rank != self.rank)
        for peer, incoming, outgoing in zip(peers, received, sent, strict=True):
            works.append(dist.irecv(incoming, group=self.data, tag=tag, group_src=peer))
            works.append(dist.isend(outgoing, group=self.data, tag=tag, group_dst=peer))
        return _Swap(works, self._channel)

    def move_on_host(self, flat: Tensor, source: int, target: int) -> None:
        """Called by both ranks, each with its own CPU tensor."""
        if self.rank == source:
            dist.send(flat.view(torch.uint8), group=self.host, group_dst=target)
        else:
            dist.recv(flat.view(torch.uint8), group=self.host, group_src=source)

    @contextmanager
    def failing_together(self, *kinds: type[Exception]) -> Iterator[None]:
        """If the block raises one of these on any rank, it is raised on all. Collective."""
        try:
            yield
        except kinds as error:
            self.gather_objects(error)
            raise
        errors: list[Exception | None] = self.gather_objects(None)
        for rank, theirs in enumerate(errors):
            if theirs is not None:
                theirs.add_note(f"It happened on rank {rank}.")
                raise theirs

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
