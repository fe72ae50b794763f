"""Brings whole tensors to the device: from the other ranks, from the host, or from files."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import tensors_on
from sharded_optim.layout.buckets import bucket_bytes, pack
from sharded_optim.offload import memory
from sharded_optim.offload.residence import Loader
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.staging import read_into
from sharded_optim.streams import files
from sharded_optim.streams.queues import Event, Link, SideStream
from sharded_optim.waits import waiting_for
from sharded_optim.weights.shard import SHELF, Shard

Want = tuple[Shard, torch.dtype]
_GLOO_PACK_BYTES = 1 << 20  # Above this, one more message costs less than one more copy.
_SPARE_BYTES = 64 << 20


class Fetch:
    """A flat tensor that is on its way."""

    def __init__(
        self, finish: Callable[[], Tensor], link: Link | None = None, arrival: Event | None = None
    ) -> None:
        """`finish` waits on the host. With an `arrival`, each stream must also wait for that."""
        self._finish: Callable[[], Tensor] | None = finish
        self._link, self._arrival = link, arrival
        self._owner = None if link is None else link.compute  # Of the memory.
        self._users = set[SideStream]()

    def values(self) -> Tensor:
        """Whoever drops a fetch calls this too, so that its memory is not reused too early."""
        streams = {self._owner, self._link.compute} if self._link and self._owner else set()
        newcomers, self._users = streams - self._users, streams | self._users
        if self._arrival is not None:
            for stream in newcomers:
                stream.wait(self._arrival)
        if self._finish is not None:
            self._values, self._finish = self._finish(), None
        for stream in newcomers - {self._owner}:
            stream.keep([self._values])
        return self._values


class Transport:
    def __init__(self, replicas: Communicator, node: Communicator, device: torch.device) -> None:
        """Weights are gathered among the ranks of `node`."""
        self._replicas, self._node, self._device = replicas, node, device
        self._loader = Loader()
        self._staged: dict[Shard, Fetch] = {}
        self._spare = deque[torch.UntypedStorage]()
        is_nccl = node.link is not None
        self.pack_bytes = bucket_bytes(None, True, node.world, 0) if is_nccl else _GLOO_PACK_BYTES

    def start(self, wants: Sequence[Want]) -> list[Fetch]:
        """Collective. Small tensors travel together, and large ones straight into their place."""
        if self._node.world == 1:
            return [self._load(*want) for want in wants]
        packs = pack(wants, lambda want: want[0].size * want[1].itemsize, self.pack_bytes)
        return [fetch for members in packs for fetch in self._gather(members)]

    def stage(self, shards: Iterable[Shard]) -> None:
        """Begins to load our rows of those that are to be gathered next."""
        before, self._staged = self._staged, {}
        for shard in shards:
            if shard.residence is not None and shard not in self._staged:
                is_new = shard not in before
                fetch = self._load(shard, shard.rows.dtype) if is_new else before.pop(shard)
                self._staged[shard] = fetch
        for fetch in before.values():
            self.drop(fetch)

    def read_alone(self, shard: Shard, dtype: torch.dtype) -> Fetch:
        """It needs no other rank's help, and goes through the host."""
        server, node = self._replicas.server, self._node
        parts = torch.empty(node.world, *shard.rows.shape, dtype=shard.rows.dtype, device="cpu")
        with waiting_for("other ranks"):
            for rank, rows in zip(node.ranks, parts, strict=True):
                peer = self._replicas.ranks.index(rank)
                read_into(rows.view(-1), server, peer, SHELF, shard.number, shard.version)
        whole = self._empty(shard.size, dtype)
        whole.view(-1, node.world, shard.piece).copy_(parts.transpose(0, 1))
        return Fetch(lambda: whole, node.link)

    def drop(self, fetch: Fetch) -> None:
        """A transfer that has failed is of no concern once nobody wants its result."""
        with suppress(OSError, RuntimeError):
            values = fetch.values()
            if "has_whole_pages" in vars(storage := values.untyped_storage()):
                self._spare.append(storage)
        while len(self._spare) > 2 and sum(each.nbytes() for each in self._spare) > _SPARE_BYTES:
            self._spare.popleft()

    def rest(self) -> None:
        """Lets go of all memory, and of a loader that a failure has stopped."""
        self.stage(())
        self._spare.clear()
        self._loader.start_over()

    def _load(self, shard: Shard, dtype: torch.dtype) -> Fetch:
        """Our own rows. With no other rank, those are the tensor."""
        residence, rows = shard.residence, shard.rows.view(-1)
        if residence is None:
            return Fetch(partial(rows.to, dtype, copy=True))
        target = self._empty(len(rows), rows.dtype, is_read_into=residence.link is None)
        update = shard.loadable or shard.written
        loaded = self._loader.start(rows, target, residence, update)

        def finish() -> Tensor:
            if update is not None:
                with waiting_for(residence.updater):
                    update.synchronize()
            with waiting_for(residence.carrier):
                loaded.synchronize()
            return target.to(dtype)

        return Fetch(finish, residence.link)

    def _gather(self, wants: Sequence[Want]) -> list[Fetch]:
        node, link = self._node, self._node.link
        wholes = [self._empty(shard.size, dtype) for shard, dtype in wants]
        own = [self._rows_on_device(shard) for shard, _ in wants]
        is_direct = len(wants) == 1 and len(own[0]) == 1
        *offsets, width = accumulate((whole.nbytes // node.world for whole in wholes), initial=0)
        works: list[Any] = []
        packed: list[Tensor] = []

        def send() -> None:
            buffer = wholes[0] if is_direct else self._empty(node.world * width, torch.uint8)
            packed.append(buffer.view(torch.uint8).view(node.world, width))
            for rows, whole, at in zip(own, wholes, offsets, strict=True):
                raw = rows.to(whole.dtype).view(-1).view(torch.uint8)
                packed[0][node.rank, at : at + len(raw)].copy_(raw)
            works.extend(node.start_gather(packed[0].view(-1)))

        def receive() -> None:
            while works:
                works.pop().wait()
            if packed and not is_direct:
                for rows, whole, at in zip(own, wholes, offsets, strict=True):
                    target = whole.view(torch.uint8).view(len(rows), node.world, -1).transpose(0, 1)
                    target.copy_(packed[0][:, at : at + target[0].numel()].view(target.shape))
            packed.clear()
            wholes.clear()

        def finish(whole: Tensor) -> Tensor:
            """Until then it keeps our staged rows alive."""
            if packed:
                with waiting_for("other ranks"):
                    receive()
            return whole

        finishes, arrival = [partial(finish, whole) for whole in wholes], None
        if link is None:
            send()
        else:
            # The compute stream has written the rows, and may still be using the new memory.
            link.traffic.wait(link.compute.record())
            link.traffic.run(send)
            link.traffic.run(receive)
            arrival = link.traffic.record()
        return [Fetch(each, link, arrival) for each in finishes]

    def _rows_on_device(self, shard: Shard) -> Tensor:
        if shard.residence is None:
            return shard.rows
        fetch = self._staged.pop(shard, None) or self._load(shard, shard.rows.dtype)
        return fetch.values().view(shard.rows.shape)

    @torch.inference_mode(False)  # Or it could not be edited outside that mode.
    def _empty(self, numel: int, dtype: torch.dtype, is_read_into: bool = False) -> Tensor:
        """Fresh host memory costs a page fault every 4 KiB, so what nothing uses is used again."""
        nbytes = files.padded(numel * dtype.itemsize)
        is_on_host = self._device.type == "cpu" and self._node.link is None
        if not (is_read_into or (is_on_host and nbytes >= _GLOO_PACK_BYTES)):
            return torch.empty(numel, dtype=dtype, device=self._device)
        for at, pages in enumerate(self._spare):
            if pages.nbytes() == nbytes and not tensors_on(pages):
                del self._spare[at]
                break
        else:
            pages = memory.whole_pages(nbytes).untyped_storage()
            vars(pages)["has_whole_pages"] = True
        return torch.empty(0, dtype=dtype, device="cpu").set_(pages, 0, (numel,), (1,))
