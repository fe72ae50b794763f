"""The collectives of one optimizer's ranks."""

from __future__ import annotations

import copy
import pickle
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim._torch import process_groups
from sharded_optim.devices import bytes_of
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.sharding.channels import Channel, ChannelKind, acquire_channel
from sharded_optim.sharding.read_server import ReadServer
from sharded_optim.streams import open_link
from sharded_optim.streams.queues import Link

T = TypeVar("T")

# Tags. A rank that has dropped out of a step must not have its next gradients taken for weights.
_ALL_TO_ALL, _GATHER, _OBJECTS, _MESSAGES = 1, 2, 3, 4
# When a wait runs out, gloo closes the whole group. A slow disk must not end the training.
_BACKGROUND_TIMEOUT = timedelta(hours=2)
_HOST = torch.device("cpu")
_SMALLEST_WARM_UP = 4096
# An all-to-all takes about 12 MiB for each peer on each of NCCL's channels, of which NVLink has 32.
_MOST_CTAS_IN_A_NODE, _MOST_RANKS_A_NODE = 16, 8


def nccl_link(group: dist.ProcessGroup, device: torch.device) -> Link | None:
    """The device's streams if `group` would carry its tensors by NCCL, and otherwise None."""
    return None if dist.get_backend(group) == "gloo" else open_link(device)


class _Swap:
    """A message to and one from each other rank."""

    def __init__(self, works: list[Any], channel: Channel) -> None:
        self._works, self._channel = works, channel
        channel.messages.append(self)

    def wait(self) -> None:
        while self._works:  # A second wait for a message would never end.
            self._works.pop().wait()
        if self in self._channel.messages:
            self._channel.messages.remove(self)


def _gather_objects(value: T, group: dist.ProcessGroup) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


class Nodes(NamedTuple):
    """The ranks of our machine, and those that have our place on the others."""

    within: Communicator
    across: Communicator


class Communicator:
    """Some of one optimizer's ranks. With a single rank every method is local.

    Tensors travel on `data`. Decisions are made on `host`, a gloo group, so that making one
    never waits for a GPU. Only those of the whole job and of a pipeline's stage have a `host`.
    """

    def __init__(
        self,
        ranks: Sequence[int] = (0,),
        device: torch.device = _HOST,
        link: Link | None = None,
        timeout: timedelta = dist.default_pg_timeout,
        has_host: bool = True,
        max_ctas: int | None = None,
    ) -> None:
        """With a `link`, tensors travel by NCCL."""
        self.ranks = sorted(ranks)  # In the world's numbering.
        self.world, self.rank, self.link = len(self.ranks), 0, link
        self._device, self._timeout, self._is_in_background = device, timeout, False
        self._warm_bytes, self._warm_peers = 0, set[int]()
        self.nodes: Nodes | None = None
        if self.world > 1:
            kind = ChannelKind(link is not None, has_host, timeout, max_ctas)
            channel = self._channel = acquire_channel(self.ranks, kind, device)
            weakref.finalize(self, channel.release).atexit = False
            self.data, self.rank = channel.data, channel.data.rank()
            self.warm_up(_SMALLEST_WARM_UP)

    @classmethod
    def joining(cls, groups: Sequence[dist.ProcessGroup], device: torch.device) -> Communicator:
        """All ranks on the grid of which `groups` are the lines through this rank."""
        ranks = {dist.get_rank()}
        if not groups:
            return cls(list(ranks))
        if any(group.size() == dist.get_world_size() for group in groups):
            ranks = set(range(dist.get_world_size()))
        else:
            for group in groups:
                ranks = ranks.union(*_gather_objects(ranks, group))
        timeout = process_groups.timeout_of(groups[0])
        return cls(list(ranks), device, nccl_link(groups[0], device), timeout)

    @property
    def host(self) -> dist.ProcessGroup:
        assert self._channel.host is not None
        return self._channel.host

    @property
    def server(self) -> ReadServer:
        """It lets one rank read what the others hold, for as long as any has this object."""
        assert self._channel.server is not None
        return self._channel.server

    @property
    def is_closed(self) -> bool:
        return self.world > 1 and self._channel.is_closed

    def close(self) -> None:
        """Any thread may call this. All waits on the host fail, and so does any later one."""
        if self.world > 1:
            self._channel.close()

    def warm_up(self, nbytes: int) -> None:
        """Collective. Runs each kind of NCCL collective at sizes up to `nbytes`.

        NCCL picks an algorithm by size, and takes that one's buffers at its first use. That should
        not be in mid-backward, when torch's allocator holds the whole card.
        """
        while self.link is not None and self.world > 1 and self._warm_bytes < nbytes:
            self._warm_bytes = min(max(16 * self._warm_bytes, _SMALLEST_WARM_UP), nbytes)
            width = ceil_div(self._warm_bytes, 4 * self.world)
            rows = torch.zeros(self.world, width, dtype=torch.float32, device=self._device)
            own, whole = rows[self.rank], rows.view(-1)
            dist.all_reduce(whole, group=self.data)
            dist.broadcast(whole, group=self.data, group_src=0)
            process_groups.reduce_scatter(torch.empty_like(own), whole, group=self.data)
            process_groups.all_gather(whole, own, self.data)

    def warm_up_messages(self, peers: Collection[int]) -> None:
        """NCCL also takes buffers for each peer at its first message. They must name us too."""
        if new := sorted(set(peers) - self._warm_peers - {self.rank}):
            self._warm_peers.update(new)
            rows = torch.zeros(2, len(new), _SMALLEST_WARM_UP, device=self._device)
            self.start_messages(*(dict(zip(new, way, strict=True)) for way in rows)).wait()

    def find_nodes(self, nbytes: int) -> None:
        """Collective. Sets `nodes` if each machine has as many neighbouring ranks, and a few.

        NCCL takes their buffers now, for an all-to-all of `nbytes` and for the sum of its result.
        """
        if self.nodes is not None or self.link is None or self.world == 1:
            return
        size, *others = {len(list(run)) for _, run in groupby(self._channel.machines)}
        if others or not 1 < size <= _MOST_RANKS_A_NODE:
            return
        place, options = self.rank % size, (self._device, self.link, self._timeout, False)
        neighbours = self.ranks[self.rank - place :][:size]
        within = Communicator(neighbours, *options, _MOST_CTAS_IN_A_NODE)
        across = Communicator(self.ranks[place::size], *options)
        rows = torch.zeros(2, size, ceil_div(nbytes, size), dtype=torch.uint8, device=self._device)
        dist.all_to_all_single(rows[0], rows[1], group=within.data)
        across.warm_up(2 * nbytes // size)
        self.nodes = Nodes(within, across)

    def among(self, ranks: Sequence[int], has_host: bool = False) -> Communicator:
        """Collective: each of our ranks names the part of them that it belongs to."""
        if sorted(ranks) == self.ranks:
            return self
        return Communicator(ranks, self._device, self.link, self._timeout, has_host)

    def another(self) -> Communicator:
        """Collective. The same ranks, with groups and streams that need no order with ours."""
        link = nccl_link(self.data, self._device) if self.link and self.world > 1 else None
        return Communicator(self.ranks, self._device, link, self._timeout)

    def alike(self, value: object) -> list[int]:
        """Collective. Returns the ranks that give the same value, in the world's numbering."""
        pairs = zip(self.ranks, self.gather_objects(value), strict=True)
        return [rank for rank, theirs in pairs if theirs == value]

    def in_background(self) -> Communicator:
        """The same ranks, for one other thread to exchange objects while training goes on."""
        twin = copy.copy(self)
        twin._is_in_background = True
        return twin

    def gather_objects(self, value: T) -> list[T]:
        if self.world > 1 and self._is_in_background:
            return self.from_first(self.at_first(value))
        return [value] if self.world == 1 else _gather_objects(value, self.host)

    def at_first(self, value: T, first: int = 0) -> list[T]:
        """That rank gets every rank's value, and the others nothing."""
        if self.rank == first:
            return [value if r == first else self._receive_object(r) for r in range(self.world)]
        self._send_object(value, first)
        return []

    def from_first(self, value: T) -> T:
        """Every rank gets rank 0's value."""
        if self.rank > 0:
            return self._receive_object(0)
        for rank in range(1, self.world):
            self._send_object(value, rank)
        return value

    def sum(self, tensor: Tensor) -> None:
        if self.world > 1:
            dist.all_reduce(tensor, group=self.data)

    def maximum(self, tensor: Tensor) -> None:
        if self.world > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.data)

    def broadcast(self, flat: Tensor, source: int = 0) -> None:
        """A frozen weight may lie on the host, where NCCL cannot reach it."""
        if self.world > 1 and flat.numel() > 0:
            sent = flat if self.link is None else flat.to(self._device)
            dist.broadcast(sent.view(torch.uint8), group=self.data, group_src=source)
            if sent is not flat:
                flat.copy_(sent)

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Any:
        """Both have a row for each other rank. Returns work that must be waited for."""
        if sent.device.type == "cpu":
            return self._start_swap(received.unbind(), sent.unbind(), _ALL_TO_ALL)
        splits = [int(rank != self.rank) for rank in range(self.world)]
        return dist.all_to_all_single(received, sent, splits, splits, self.data, async_op=True)

    def start_gather(self, flat: Tensor, may_be_left: bool = False) -> list[Any]:
        """Fill `flat`, in place, with each rank's own part of it. Returns work to wait for.

        If that `may_be_left` undone, it still ends before its process does.
        """
        whole = flat.view(torch.uint8)
        if self.link is not None:
            own = whole.view(self.world, -1)[self.rank]
            return [process_groups.all_gather(whole, own, self.data, async_op=True)]
        shards = whole.chunk(self.world)
        if flat.device.type == "cpu" and not may_be_left:
            others = shards[: self.rank] + shards[self.rank + 1 :]
            return [self._start_swap(others, [shards[self.rank]] * len(others), _GATHER)]
        # gloo's all-gather goes through a copy of the whole buffer.
        return [
            dist.broadcast(shard, group=self.data, async_op=True, group_src=owner)
            for owner, shard in enumerate(shards)
        ]

    def start_messages(self, received: Mapping[int, Tensor], sent: Mapping[int, Tensor]) -> Any:
        """Flat tensors from and to these ranks alone. Returns work that must be waited for."""
        if self.link is None and self._device.type != "cpu":  # gloo sends only from the host.
            on_host = {peer: torch.empty_like(t, device=_HOST) for peer, t in received.items()}
            self._start_on_gloo(on_host, {peer: t.cpu() for peer, t in sent.items()}).wait()
            for peer, values in on_host.items():
                received[peer].copy_(values)
            return _Swap([], self._channel)
        if self.link is None:
            return self._start_on_gloo(received, sent)
        operations = [
            dist.P2POp(operation, flat.view(torch.uint8), group=self.data, group_peer=peer)
            for operation, messages in ((dist.irecv, received), (dist.isend, sent))
            for peer, flat in messages.items()
        ]
        return _Swap(dist.batch_isend_irecv(operations), self._channel)

    def _start_on_gloo(
        self, received: Mapping[int, Tensor], sent: Mapping[int, Tensor], tag: int = _MESSAGES
    ) -> _Swap:
        group = self.data
        works = [dist.irecv(t, group=group, tag=tag, group_src=p) for p, t in received.items()]
        works += [dist.isend(t, group=group, tag=tag, group_dst=p) for p, t in sent.items()]
        return _Swap(works, self._channel)

    def _start_swap(self, received: Sequence[Tensor], sent: Sequence[Tensor], tag: int) -> _Swap:
        """Faster than gloo's collectives, which pass through its worker threads."""
        peers = [rank for rank in range(self.world) if rank != self.rank]
        incoming, outgoing = (dict(zip(peers, each, strict=True)) for each in (received, sent))
        return self._start_on_gloo(incoming, outgoing, tag)

    def move_on_host(self, flat: Tensor, source: int, target: int, tag: int = 0) -> None:
        """Called by both ranks, each with its own CPU tensor."""
        raw = flat.view(torch.uint8)
        work: Any = (
            dist.isend(raw, group=self.host, tag=tag, group_dst=target)
            if self.rank == source
            else dist.irecv(raw, group=self.host, tag=tag, group_src=source)
        )
        if self._is_in_background:
            work.wait(_BACKGROUND_TIMEOUT)
        else:
            work.wait()

    def _send_object(self, value: object, target: int) -> None:
        """Tagged messages, unlike collectives, need no order with those of other threads."""
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for part in (torch.tensor([len(data)], device=_HOST), data):
            self.move_on_host(part, self.rank, target, _OBJECTS)

    def _receive_object(self, source: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device=_HOST)
        self.move_on_host(size, source, self.rank, _OBJECTS)
        data = torch.empty(int(size), dtype=torch.uint8, device=_HOST)
        self.move_on_host(data, source, self.rank, _OBJECTS)
        return pickle.loads(bytes_of(data))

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
        require_agreement(dict(enumerate(self.gather_objects(facts))), remedy)


def require_agreement(by_rank: Mapping[int, Mapping[str, object]], remedy: str) -> None:
    (lowest, first), *others = by_rank.items()
    for rank, theirs in others:
        for key in {**first, **theirs}:
            if first.get(key) != theirs.get(key):
                raise ValueError(
                    f"ranks disagree on {key}: rank {lowest} has {first.get(key)}, "
                    f"rank {rank} has {theirs.get(key)}. {remedy}"
                )
