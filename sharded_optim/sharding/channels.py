"""Makes process groups of our own, so that our collectives never interleave with anyone else's."""

from __future__ import annotations

import json
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from socket import gethostname
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded_optim._torch import process_groups
from sharded_optim.sharding.exiting import stay_for_readers_at_exit
from sharded_optim.sharding.interface import address_towards_store, gloo_reaching
from sharded_optim.sharding.read_server import ReadServer


class ChannelKind(NamedTuple):
    is_nccl: bool
    has_host: bool
    timeout: timedelta
    max_ctas: int | None = None  # It bounds NCCL's own channels, each of which has buffers.


@dataclass
class Channel:
    """Tensors travel on `data`, and decisions on `host`. Without NCCL they are one gloo group."""

    kind: ChannelKind
    data: dist.ProcessGroup
    host: dist.ProcessGroup | None
    server: ReadServer | None
    machines: Sequence[str] = ()  # The name of each rank's.
    in_use: bool = False
    is_closed: bool = False
    messages: list[Any] = field(default_factory=list)  # gloo does not keep those under way alive.

    @property
    def is_free(self) -> bool:
        return not (self.in_use or self.is_closed or self.messages)

    def close(self) -> None:
        self.is_closed = True
        if self.host is not None:
            process_groups.close_connections(process_groups.gloo_backend_of(self.host))

    def release(self) -> None:
        if self.server is not None:
            self.server.end_use()
        self.in_use = False


@dataclass
class _Pool:
    """The channels of one set of ranks. Making and destroying them is collective, and garbage
    collection is not, so a discarded optimizer's channel is kept for the next."""

    channels: list[Channel] = field(default_factory=list)
    meetings: int = 0


_pools: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], _Pool]] = weakref.WeakKeyDictionary()


def acquire_channel(ranks: Sequence[int], kind: ChannelKind, device: torch.device) -> Channel:
    """Collective among `ranks`, which are sorted. They agree through the job's store."""
    store = process_groups.world_store()
    pool = _pools.setdefault(dist.group.WORLD, {}).setdefault((*ranks,), _Pool())
    free = [at for at, each in enumerate(pool.channels) if each.kind == kind and each.is_free]
    address = address_towards_store(store)
    pool.meetings += 1
    topic = f"sharded_optim-{ranks[0]}-{zlib.crc32(repr([*ranks]).encode())}-{pool.meetings}"
    store.set(
        f"{topic}/{dist.get_rank()}", json.dumps([kind.is_nccl, free, address, gethostname()])
    )
    keys = [f"{topic}/{rank}" for rank in ranks]
    store.wait(keys, kind.timeout)
    reports = map(json.loads, store.multi_get(keys))
    on_nccl, free_by_rank, addresses, machines = zip(*reports, strict=True)

    if len(set(on_nccl)) > 1:
        raise ValueError("some ranks have their parameters on a GPU and some on the CPU")
    if free_everywhere := set(free).intersection(*free_by_rank):
        channel = pool.channels[min(free_everywhere)]
    else:
        gloo = partial(process_groups.new_gloo_group, ranks=ranks, timeout=kind.timeout)
        host, server = None, None
        with gloo_reaching(address, addresses):
            if kind.has_host or not kind.is_nccl:
                host = gloo(f"{topic}-host")
            if host is not None and kind.has_host:
                stay_for_readers_at_exit()
                # A gloo job can still save once a wait that could not end has closed `host`.
                served = host if kind.is_nccl else gloo(f"{topic}-reads")
                server = ReadServer(served, kind.timeout, device)
        data = _new_nccl_group(topic, ranks, kind) if kind.is_nccl else host
        assert data is not None
        channel = Channel(kind, data, host, server)
        pool.channels.append(channel)
    channel.in_use, channel.machines = True, machines
    if channel.server is not None:
        channel.server.begin_use()
    return channel


def _new_nccl_group(topic: str, ranks: Sequence[int], kind: ChannelKind) -> dist.ProcessGroup:
    """torch lists it, so that `destroy_process_group` shuts it down in order with the others."""
    return process_groups.new_listed_group(
        f"{topic}-nccl", ranks, kind.timeout, "nccl", kind.max_ctas
    )
