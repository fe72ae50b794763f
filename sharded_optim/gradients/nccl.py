"""The exchange on NCCL: a side stream packs, reduces and adds, and backward joins it once.

NCCL's ring sums in the type that it sends. So within a node ranks swap 16-bit gradients and sum
them in fp32 themselves, and a ring takes only those sums across nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim._torch import process_groups
from sharded_optim.gradients.exchange import BucketWindow, Exchange, Reduction, Shipment
from sharded_optim.sharding.communicator import Nodes
from sharded_optim.sharding.partition import Partition
from sharded_optim.streams.queues import Link, Queue

_MOST_GAPS = 8  # Beyond that, zeroing a whole window takes less than their launches.
_Stages = Iterator[bool]  # A window's way into the sums. It pauses after each launch.


def prepare_narrow_sending(partition: Partition) -> None:
    """Collective. Makes the groups for sending 16-bit gradients as they are, if there are any.

    Experts keep the ring, or the ranks of one model could differ in their numbers of launches.
    """
    sharding, replicas = partition.sharding, partition.topology.replicas
    ours = (slot for slot in partition.slots if slot.split.replicas is replicas)
    is_narrow = any(slot.part.is_cut and slot.grad_dtype.itemsize == 2 for slot in ours)
    if is_narrow and sharding.reduce_grads and sharding.reduce_dtype is None:
        replicas.find_nodes(partition.bucket_bytes())


class NcclExchange(Exchange):
    """A window is packed while the one before it travels. Buffers are taken and freed on the side
    stream, so later windows reuse them."""

    def __init__(self, reduce_dtype: torch.dtype | None, link: Link) -> None:
        super().__init__(reduce_dtype)
        self._link, self._is_busy = link, False
        self._producers: set[Queue] = set()
        self._under_way: list[_Stages] = []

    def note_gradient(self) -> None:
        self._producers.add(self._link.compute)

    def send(self, shipment: Shipment, window_bytes: int) -> None:
        side = self._link.traffic
        side.keep([shipment.sums, *(grad for grad in shipment.grads if grad is not None)])
        for stream in {self._link.compute, *self._producers}:
            side.wait(stream.record())
        self._producers.clear()
        self._is_busy = True
        side.run(partial(self._start, shipment, window_bytes))

    def join(self) -> None:
        while self._under_way:
            self._link.traffic.run(self._advance)
        if self._is_busy:
            self._link.compute.wait(self._link.traffic.record())
        self._is_busy = False
        self._producers.clear()

    def release(self) -> None:
        """torch's allocator keeps the buffers."""

    def _start(self, shipment: Shipment, window_bytes: int) -> None:
        windows, nodes = list(self._windows(shipment, window_bytes)), shipment.replicas.nodes
        is_narrow = self._reduce_dtype is None and shipment.grad_dtype.itemsize == 2
        for window in windows:
            if nodes is not None and is_narrow and len(shipment.sums) == 1:
                reduction, later = self._start_swap(window, shipment.grad_dtype, nodes), nodes
            else:
                dtype = self._reduce_dtype or shipment.sums.dtype
                reduction, later = self._start_reduction(window, dtype, shipment.replicas), None
            self._advance()
            notices = shipment.on_arrival if window is windows[-1] else ()
            self._under_way.append(_completion(reduction, later, notices))

    def _advance(self) -> None:
        """Takes each window under way through its next stage, the oldest first."""
        self._under_way = [stages for stages in self._under_way if next(stages, False)]

    def _start_swap(self, window: BucketWindow, dtype: torch.dtype, nodes: Nodes) -> Reduction:
        """Each rank gets, from all of its node, the rows of those that have its place in theirs."""
        within, across = nodes
        buffer, rows = self._rows(2 * within.world * across.world, window, dtype)
        sent, received = rows.chunk(2)
        if across.world == 1:
            self._pack_all(window, sent)
        else:  # One more copy, so that the copies of `pack` do not grow with the nodes.
            self._pack_all(window, received)
            by_place = received.view(across.world, within.world, -1).transpose(0, 1)
            sent.view(by_place.shape).copy_(by_place)
        work = dist.all_to_all_single(received, sent, group=within.data, async_op=True)
        terms = received.view(within.world, across.world, -1)
        return Reduction(work, buffer, terms, window.sums, window.adds, window.preparations)

    def _pack_all(self, window: BucketWindow, rows: Tensor) -> None:
        """Padding becomes zeros, or torch's check of collectives for NaN could object to it."""
        gaps = list(islice(window.padding(rows), _MOST_GAPS + 1))
        for gap in gaps if len(gaps) <= _MOST_GAPS else [rows]:
            gap.zero_()
        super()._pack_all(window, rows)

    def _buffer(self, nbytes: int, device: torch.device) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _completion(
    reduction: Reduction, nodes: Nodes | None, notices: Sequence[Callable[[], None]]
) -> _Stages:
    """With `nodes`, the reduction is a swap within ours."""
    if nodes is not None and nodes.across.world > 1:
        reduction.work.wait()
        sent = reduction.received.sum(dim=0, dtype=reduction.sums.dtype)
        own, group = torch.empty_like(sent[:1]), nodes.across.data
        work = process_groups.reduce_scatter(own[0], sent.view(-1), group=group, async_op=True)
        reduction = reduction._replace(work=work, buffer=sent, received=own[None])
        yield True
    reduction.finish()
    for notify in notices:
        notify()
