"""Counts a step's bytes and collectives for Llama-70B on many ranks. Nothing is allocated or sent:
tensors are on the meta device, and the process group is torch's fake one."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import Llama, print_table
from sharded_optim.layout.buckets import BucketLayout, Candidate, fill_buckets, lay_out
from sharded_optim.layout.slot import Slot
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.exchange import Exchange
from sharded_optim.sharding.partition import Bucket

LLAMA_70B = Llama(8192, 28672, 80, 64, 8)
META = torch.device("meta")


class Counts(NamedTuple):
    planning_seconds: float
    padding: float
    imbalance: float  # The largest rank's elements over the mean, less 1.
    collectives: int
    sent: int  # Bytes, by one rank.
    minimum: float


class _Traffic(TorchDispatchMode):
    def __init__(self, world: int) -> None:
        super().__init__()
        self._world, self.collectives, self.sent = world, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            self.collectives += 1
            # An all-to-all's input has only the others' rows. A gather's goes to each of them.
            copies = {"alltoall_base_": 1, "_allgather_base_": self._world - 1}[func._opname]
            self.sent += args[1].nbytes * copies
        return func(*args, **(kwargs or {}))


@contextmanager
def _fake_ranks(world: int) -> Iterator[Communicator]:
    dist.init_process_group("fake", store=FakeStore(), rank=world // 3, world_size=world)
    comm: Any = Communicator(is_nccl=True)
    comm.world, comm.rank, comm.data = world, dist.get_rank(), dist.group.WORLD
    try:
        yield comm
    finally:
        dist.destroy_process_group()


def count(llama: Llama, world: int) -> Counts:
    """With bf16 weights and gradients. A step's two small all-reduces are left out."""
    sharding = Sharding(stage=2)
    params = [torch.empty(s, dtype=torch.bfloat16, device=META) for s in llama.shapes().values()]
    slots = [Slot(index, 0, nn.Parameter(param), None) for index, param in enumerate(params)]
    start = time.perf_counter()
    candidates = (Candidate(index, None, param.nbytes) for index, param in enumerate(params))
    plan = fill_buckets(candidates, sharding.bucket_mb * 2**20)
    layouts = [lay_out([slots[index].numel for index in members], world) for members in plan]
    seconds = time.perf_counter() - start

    with _fake_ranks(world) as comm, _Traffic(world) as traffic:
        exchange = Exchange(comm, sharding)
        for members, layout in zip(plan, layouts, strict=True):
            bucket = Bucket([slots[index] for index in members], layout, None)
            grads = [params[index].view(-1) for index in members]
            sums = torch.empty(layout.shard_size, device=META)
            for _ in exchange.start(bucket, grads, sums, add=False):
                pass
            comm.start_gather(torch.empty(layout.size, dtype=torch.bfloat16, device=META))
    total = sum(slot.numel for slot in slots)
    padding = sum(layout.size for layout in layouts) / total - 1
    imbalance = max(_elements_by_rank(layouts).values()) * world / total - 1
    minimum = 2 * 2 * total * (world - 1) / world
    return Counts(seconds, padding, imbalance, traffic.collectives, traffic.sent, minimum)


def _elements_by_rank(layouts: list[BucketLayout]) -> Counter[int]:
    held = Counter[int]()
    for layout in layouts:
        for rank, shard in enumerate(layout.shards):
            held[rank] += sum(fragment.stop - fragment.start for fragment in shard)
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 1024])
    rows = []
    for world in parser.parse_args().ranks:
        seconds, padding, imbalance, collectives, sent, minimum = count(LLAMA_70B, world)
        shares = (f"{share:.3%}" for share in (padding, imbalance, sent / minimum - 1))
        rows.append([world, f"{seconds:.2f}", collectives, f"{sent / 1e9:.1f}", *shares])
    header = ["ranks", "planning s", "collectives", "GB sent a rank", "padding", "imbalance"]
    print_table("Counted, not timed", [*header, "over ZeRO's minimum"], rows)


if __name__ == "__main__":
    main()
