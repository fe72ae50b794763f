"""Muon's step beside torch's on one rank and on two, and its work counted for Llama-8B."""

from __future__ import annotations

import argparse
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from benchmarks.common import (
    LLAMAS,
    Llama,
    default_device,
    describe_machine,
    print_table,
    print_times,
    time_in_turn,
)
from sharded_optim.layout.box import Box
from sharded_optim.layout.buckets import Candidate, bucket_bytes, fill_buckets, lay_out
from sharded_optim.layout.matrices import Matrices
from sharded_optim.optimizers.muon.schedule import cost_of, schedule
from sharded_optim.sharding.holdings import Holding
from sharded_optim.sharding.slot import Slot, Treatment
from sharded_optim.sharding.whole import legs_of

LLAMA_8B = Llama(4096, 14336, 32, 32, 8)
Holdings = dict[Slot, list[Holding]]


def time_steps(llama: Llama, rounds: int, device: torch.device, title: str) -> None:
    """Both get averaged gradients. Under DDP, torch's Muon does all matrices on every rank."""

    def matrices() -> list[nn.Parameter]:
        torch.manual_seed(0)
        return [p for name, p in llama.parameters(torch.float32, device).items() if "proj" in name]

    def together(step: Callable[[], object]) -> Callable[[], object]:
        return (lambda: (step(), dist.barrier())) if dist.is_initialized() else step

    sharding = so.Sharding(reduce_grads=False)
    ours = so.Muon(matrices(), ns_dtype=torch.bfloat16, adamw_for=[], sharding=sharding)
    steps = {"ours": ours.step, "torch": torch.optim.Muon(matrices()).step}
    times = time_in_turn({name: together(step) for name, step in steps.items()}, rounds, device)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print_times(f"Products in bf16, {title}", times)


def _on_cpu_rank(rank: int, folder: str, llama: Llama, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    time_steps(llama, rounds, torch.device("cpu"), "2 ranks of one thread")
    dist.destroy_process_group()


def _slots(llama: Llama) -> list[Slot]:
    shapes = [(name, shape) for name, shape in llama.shapes().items() if "proj" in name]
    return [
        Slot(index, 0, torch.empty(shape, device="meta"), name, Treatment(matrices=Matrices()))
        for index, (name, shape) in enumerate(shapes)
    ]


def under_zero(slots: list[Slot], world: int) -> Holdings:
    capacity = bucket_bytes(so.Sharding().bucket_mb, True, world, sum(2 * s.numel for s in slots))
    holdings: Holdings = {}
    for members in fill_buckets((Candidate(s.index, None, 2 * s.numel) for s in slots), capacity):
        for rank, shard in enumerate(lay_out([slots[i].numel for i in members], world).shards):
            spans = {members[member]: (start, stop) for member, start, stop, _ in shard}
            for slot in map(slots.__getitem__, members):
                holding = Holding(rank, 0, slot.split.box, spans.get(slot.index, (0, 0)))
                holdings.setdefault(slot, []).append(holding)
    return holdings


def under_fsdp(slots: list[Slot], world: int) -> Holdings:
    def shards(slot: Slot) -> Iterator[Holding]:
        shape = torch.Size([slot.shape[0] // world, slot.shape[1]])
        for rank in range(world):
            box = Box(slot.shape, shape, (rank * shape[0], 0), world)
            yield Holding(rank, rank, box, (0, shape.numel()))

    return {slot: list(shards(slot)) for slot in slots}


def count(holdings: Holdings, world: int) -> list[object]:
    """By the schedule that a real step uses, with matrices that travel in bf16."""
    waves = schedule(holdings, lambda _: None)
    work, sent, largest, along_waves = Counter[int](), Counter[int](), 0, 0
    for wave in waves:
        held, whole, costs, here = (Counter[int]() for _ in range(4))
        for job in (job for jobs in wave.values() for job in jobs):
            costs[job.worker] += cost_of(job)
            whole[job.worker] += job.box.shape.numel()
            for leg in legs_of(job, is_inward=True):
                size, stays = math.prod(leg.shape), leg.holder == job.worker
                held[leg.holder] += size
                here[leg.holder] += size * stays
                sent[leg.holder] += size * (not stays)
                sent[job.worker] += size * (not stays)
        work.update(costs)
        along_waves += max(costs.values())
        largest = max(largest, *(held[r] + whole[r] - here[r] for r in range(world)))
    total = work.total()
    shares = f"{max(work.values()) / total:.2%}", f"{1 / world:.2%}", f"{along_waves / total:.2%}"
    return [len(waves), f"{2 * max(sent.values()) / 1e9:.2f}", f"{2 * largest / 1e6:.0f}", *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", choices=list(LLAMAS), default="55M")
    parser.add_argument("--layers", type=int, help="the default is 4 on a CPU, and otherwise all")
    parser.add_argument("--narrower", type=int, default=1, help="for CPUs with slow bf16 products")
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 64, 512], help="to count for")
    parser.add_argument("--one-rank", action="store_true", help="leave out the timing on two")
    flags, device = parser.parse_args(), default_device()
    llama = LLAMAS[flags.model]
    llama = llama._replace(layers=flags.layers or (4 if device.type == "cpu" else llama.layers))
    llama = llama._replace(dim=llama.dim // flags.narrower, hidden=llama.hidden // flags.narrower)
    print(describe_machine(device))
    if flags.rounds:
        time_steps(llama, flags.rounds, device, "one rank")
    if flags.rounds and not flags.one_rank and device.type == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_on_cpu_rank, (folder, llama, flags.rounds), nprocs=2)
    rows = [
        [name, world, *count(layout(_slots(LLAMA_8B), world), world)]
        for name, layout in (("ZeRO", under_zero), ("FSDP2", under_fsdp))
        for world in flags.ranks
    ]
    header = ["split", "ranks", "waves", "most GB sent", "largest buffer MB"]
    shares = ["busiest rank's share", "an even share", "waves' slowest ranks together"]
    if rows:
        print_table("Llama-8B, counted and not timed", [*header, *shares], rows)


if __name__ == "__main__":
    main()
