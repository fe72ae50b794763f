"""Makes process groups of our own, so that our collectives never interleave with anyone else's."""

from __future__ import annotations

import json
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded_optim import _torch_internals as internals
from sharded_optim.sharding.interface import address_towards_store, gloo_reaching


class ChannelKind(NamedTuple):
    is_nccl: bool
    has_host: bool
    timeout: timedelta | None


@dataclass
class Channel:
    """Tensors travel on `data`, and decisions on `host`. Without NCCL they are one gloo group."""

    kind: ChannelKind
    data: dist.ProcessGroup
    host: dist.ProcessGroup | None
    in_use: bool = False
    messages: list[Any] = field(default_factory=list)  # gloo does not keep those under way alive.


@dataclass
class _Pool:
    """The channels of one set of ranks. Making and destroying them is collective, and garbage
    collection is not, so a discarded optimizer's channel is kept for the next."""

    channels: list[Channel] = field(default_factory=list)
    meetings: int = 0


_pools: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], _Pool]] = weakref.WeakKeyDictionary()


def acquire_channel(ranks: Sequence[int], kind: ChannelKind, device: torch.device) -> Channel:
    """Collective among `ranks`, which are sorted. They agree through the job's store."""
    world: Any = dist.group.WORLD
    store, pool = (
        world.get_group_store(),
        _pools.setdefault(world, {}).setdefault((*ranks,), _Pool()),
    )
    free = [
        i for i, c in enumerate(pool.channels) if c.kind == kind and not (c.in_use or c.messages)
    ]
    address = address_towards_store(store)
    pool.meetings += 1
    topic = f"sharded_optim/{ranks[0]}-{zlib.crc32(repr([*ranks]).encode())}/{pool.meetings}"
    report = kind.is_nccl, free, internals.process_group_count(), address
    store.set(f"{topic}/{dist.get_rank()}", json.dumps(report))
    keys = [f"{topic}/{rank}" for rank in ranks]
    store.wait(keys, kind.timeout or dist.default_pg_timeout)
    on_nccl, free_by_rank, counts, addresses = zip(
        *map(json.loads, store.multi_get(keys)), strict=True
    )

    if len(set(on_nccl)) > 1:
        raise ValueError("some ranks have their parameters on a GPU and some on the CPU")
    if free_everywhere := set(free).intersection(*free_by_rank):
        channel = pool.channels[min(free_everywhere)]
    else:
        with gloo_reaching(address, addresses):
            _equalize_group_counts(ranks, max(counts))
            host = _new_group(ranks, "gloo", kind) if kind.has_host or not kind.is_nccl else None
        data = _new_nccl_group(ranks, kind, device) if kind.is_nccl else host
        assert data is not None
        channel = Channel(kind, data, host)
        pool.channels.append(channel)
    channel.in_use = True
    return channel


def _equalize_group_counts(ranks: Sequence[int], count: int) -> None:
    """A subgroup's members find each other by a name that torch derives from that count."""
    with internals.without_bound_device():
        while len(ranks) < dist.get_world_size() and internals.process_group_count() < count:
            dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)


def _new_group(ranks: Sequence[int], backend: str, kind: ChannelKind) -> dist.ProcessGroup:
    options = None
    if backend == "nccl" and dist.is_nccl_available():
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)  # type: ignore[attr-defined]
    is_subgroup = len(ranks) < dist.get_world_size()
    with internals.without_bound_device():
        return dist.new_group(list(ranks), kind.timeout, backend, options, is_subgroup)


def _new_nccl_group(
    ranks: Sequence[int], kind: ChannelKind, device: torch.device
) -> dist.ProcessGroup:
    """NCCL takes its buffers at the first call of each kind. That should not be in mid-backward,
    when torch's allocator holds the whole card."""
    group = _new_group(ranks, "nccl", kind)
    rows = torch.zeros(len(ranks), 1024, dtype=torch.float32, device=device)
    own = rows[group.rank()]
    dist.all_reduce(own, group=group)
    dist.broadcast(own, group=group, group_src=0)
    internals.reduce_scatter(torch.empty_like(own), rows.view(-1), group=group)
    internals.all_gather(rows.view(-1), own, group)
    return group
