"""Counts a step's traffic on the NCCL path for large Llamas on many ranks.

The optimizer's own exchange runs on meta tensors and torch's fake process group, so nothing is
allocated or sent. Its streams are clocks that advance at assumed rates.
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import Llama, print_table
from sharded_optim.gradients.exchange import Shipment
from sharded_optim.gradients.nccl import NcclExchange
from sharded_optim.layout.buckets import (
    BucketLayout,
    Candidate,
    bucket_bytes,
    fill_buckets,
    lay_out,
)
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator

MODELS = {
    "8B": Llama(4096, 14336, 32, 32, 8, vocabulary=128256),
    "70B": Llama(8192, 28672, 80, 64, 8, vocabulary=128256),
}
META = torch.device("meta")


class Rates(NamedTuple):
    """What is assumed of the hardware. Each node has one network card for each of its GPUs."""

    tokens: int = 8192  # In a rank's backward pass.
    flops: float = 400e12
    gpus_a_node: int = 8
    nvlink: float = 350e9  # Bytes a second, out of one GPU.
    network: float = 45e9  # The same for one card.
    latency: float = 3e-6  # For each hop of a ring.

    def seconds(self, sent: float, world: int) -> float:
        return (world - 1) * self.latency + max(
            sent / self.nvlink, self.on_card(sent, world) / self.network
        )

    def on_card(self, sent: float, world: int) -> float:
        """A ring leaves each node once, and NCCL spreads its rings over the node's cards."""
        return sent / self.gpus_a_node if world > self.gpus_a_node else 0


@dataclass
class _Moment:
    seconds: float


class _Clock:
    """A stream, of which only the time at which it will be idle is known."""

    def __init__(self) -> None:
        self.now = 0.0
        self.held: list[tuple[float, int]] = []  # Until when so many bytes of gradients are kept.

    def run(self, work: Callable[[], object]) -> None:
        work()

    def record(self) -> _Moment:
        return _Moment(self.now)

    def wait(self, moment: _Moment) -> None:
        self.now = max(self.now, moment.seconds)

    def keep(self, tensors: Iterable[Tensor]) -> None:
        self.held.append((self.now, sum(t.nbytes for t in tensors if t.dtype == torch.bfloat16)))


class _Fabric(TorchDispatchMode):
    """Stands for the device's link, and charges each collective to its side stream."""

    def __init__(self, world: int, rates: Rates) -> None:
        super().__init__()
        self.compute, self.traffic, self._world, self._rates = _Clock(), _Clock(), world, rates
        self.collectives, self.sent, self.largest_buffer = 0, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            is_gather = func._opname == "_allgather_base_"
            sent = args[is_gather].nbytes * (self._world - 1)
            self.collectives, self.sent = self.collectives + 1, self.sent + sent
            self.traffic.now += self._rates.seconds(sent, self._world)
            if not is_gather:
                self.largest_buffer = max(self.largest_buffer, args[0].nbytes + args[1].nbytes)
        return func(*args, **(kwargs or {}))


@contextmanager
def _fake_ranks(world: int, link: Any) -> Iterator[Communicator]:
    dist.init_process_group("fake", store=FakeStore(), rank=world // 3, world_size=world)
    comm: Any = Communicator(link=link)
    comm.world, comm.rank, comm.data = world, dist.get_rank(), dist.group.WORLD
    try:
        yield comm
    finally:
        dist.destroy_process_group()


class Counts(NamedTuple):
    planning_seconds: float
    bucket_bytes: int
    waste: float  # Padding, or the largest rank's elements over the mean, whichever is more.
    collectives: int
    sent: int  # Bytes, by one rank.
    buffer_bytes: int
    waited_for: float  # The share of gradient bytes at which backward had to stop.
    backward_seconds: float
    tail_seconds: float  # From the end of backward until the last sum.
    backlog_bytes: int  # The most of gradients that are made and not yet packed.


def count(llama: Llama, world: int, rates: Rates, sharding: Sharding) -> Counts:
    """With bf16 weights and gradients. The norm's small all-reduce is left out."""
    shapes = llama.shapes().values()
    params = [nn.Parameter(torch.empty(s, dtype=torch.bfloat16, device=META)) for s in shapes]
    total = sum(param.nbytes for param in params)
    start = time.perf_counter()
    capacity = bucket_bytes(sharding.bucket_mb, True, world, total)
    plan = fill_buckets((Candidate(i, None, p.nbytes) for i, p in enumerate(params)), capacity)
    layouts = [lay_out([params[index].numel() for index in members], world) for members in plan]
    planning = time.perf_counter() - start

    fabric: Any = _Fabric(world, rates)
    waited_for, made = 0, []
    with _fake_ranks(world, fabric) as comm, fabric, torch.no_grad():
        exchange = NcclExchange(sharding.reduce_dtype, fabric)
        for members, layout in zip(plan, layouts, strict=True):
            grads = [params[index].view(-1) for index in members]
            # Backward takes 4 operations a weight and token, but none for the embedding's.
            weights = sum(params[index].numel() for index in members if index > 0)
            ready = fabric.compute.now = (
                fabric.compute.now + 4 * weights * rates.tokens / rates.flops
            )
            sums = torch.empty(1, layout.shard_size, device=META)
            exchange.send(Shipment(comm, layout, grads, torch.bfloat16, sums, False, ()), capacity)
            made.append((ready, sum(grad.nbytes for grad in grads)))
            waited_for += made[-1][1] * (fabric.compute.now > ready)
        backward = fabric.compute.now
        exchange.join()
        tail = fabric.compute.now - backward
        for layout in layouts:
            comm.start_gather(torch.empty(layout.size, dtype=torch.bfloat16, device=META))
    changes = sorted([*made, *((until, -nbytes) for until, nbytes in fabric.traffic.held)])
    padding = 2 * sum(layout.size for layout in layouts) / total - 1
    imbalance = 2 * max(_elements_by_rank(layouts).values()) * world / total - 1
    return Counts(
        planning,
        capacity,
        max(padding, imbalance),
        fabric.collectives,
        fabric.sent,
        fabric.largest_buffer,
        waited_for / total,
        backward,
        tail,
        max(accumulate(nbytes for _, nbytes in changes)),
    )


def _elements_by_rank(layouts: list[BucketLayout]) -> Counter[int]:
    held = Counter[int]()
    for layout in layouts:
        for rank, shard in enumerate(layout.shards):
            held[rank] += sum(fragment.stop - fragment.start for fragment in shard)
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--tokens", type=int, default=Rates().tokens, help="in a backward pass")
    parser.add_argument("--reduce-bf16", action="store_true", help="and not in fp32")
    flags = parser.parse_args()
    rates = Rates(flags.tokens)
    sharding = Sharding(2, reduce_dtype=torch.bfloat16 if flags.reduce_bf16 else None)
    counted, simulated = [], []
    for (name, llama), world in ((model, n) for model in MODELS.items() for n in flags.ranks):
        c = count(llama, world, rates, sharding)
        sizes = (f"{n / 1e9:.2f}" for n in (c.sent, rates.on_card(c.sent, world), c.buffer_bytes))
        planning = f"{c.bucket_bytes / 2**20:.0f}", f"{c.waste:.3%}", f"{c.planning_seconds:.2f}"
        counted.append([name, world, c.collectives, *sizes, *planning])
        seconds = f"{c.backward_seconds:.2f}", f"{c.tail_seconds:.3f}"
        simulated.append(
            [name, world, f"{c.waited_for:.0%}", *seconds, f"{c.backlog_bytes / 1e9:.1f}"]
        )
    header = ["model", "ranks", "collectives", "GB a rank", "GB a network card", "buffer GB"]
    print_table("Counted, not timed", [*header, "bucket MiB", "padding", "planning s"], counted)
    header = ["model", "ranks", "bytes waited for in backward", "backward s", "after it s"]
    print_table(f"Simulated, assuming {rates}", [*header, "gradients held GB"], simulated)


if __name__ == "__main__":
    main()
