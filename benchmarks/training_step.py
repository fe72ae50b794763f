"""A whole training step on 2 ranks: 55M parameters, 32 tokens a rank, clipping, two groups.

For time, all candidates live in one pair of processes and take turns. For peak memory, each
gets a fresh pair.
"""

from __future__ import annotations

import argparse
import os
import resource
import socket
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import sharded_optim as so
from benchmarks.common import (
    describe_machine,
    is_installed,
    llama_55m,
    print_table,
    print_times,
    time_in_turn,
)

WORLD = 2
Step = Callable[[], None]


def groups(model: nn.Module) -> list[dict[str, Any]]:
    params = list(model.parameters())
    return [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in params if p.ndim <= 1], "weight_decay": 0.0},
    ]


def loop(model: Any, optimizer: Any, tokens: Tensor, clip: bool) -> Step:
    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(model: Any, tokens: Tensor, sharding: so.Sharding, script_clips: bool = False) -> Step:
    limit = None if script_clips else 1.0
    optimizer = so.AdamW(groups(model), 1e-4, max_grad_norm=limit, sharding=sharding)
    return loop(model, optimizer, tokens, clip=script_clips)


def ddp(model: Any, tokens: Tensor, zero_redundancy: bool) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    make: Any = torch.optim.AdamW
    if zero_redundancy:
        make = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    return loop(wrapped, make(groups(model), lr=1e-4, fused=True), tokens, clip=True)


def fsdp2(model: Any, tokens: Tensor) -> Step:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(tokens.device.type, (WORLD,))
    for module in (*model.model.layers, model):
        # Keeping weights gathered until backward is FSDP2's counterpart of stage 2.
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return loop(model, torch.optim.AdamW(groups(model), lr=1e-4, fused=True), tokens, clip=True)


def deepspeed_zero2(model: Any, tokens: Tensor) -> Step:
    # Buckets of 5M elements: its default of 500M is far larger than this model.
    zero = {"stage": 2, "reduce_bucket_size": 5_000_000, "allgather_bucket_size": 50_000_000}
    return deepspeed_loop(model, tokens, zero)


def deepspeed_loop(model: Any, tokens: Tensor, zero: dict[str, Any]) -> Step:
    import deepspeed

    deepspeed.init_distributed(auto_mpi_discovery=False)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "steps_per_print": 10**9,
    }
    optimizer = torch.optim.AdamW(groups(model), lr=1e-4, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step() -> None:
        engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
        engine.step()

    return step


CANDIDATES: dict[str, Callable[[Any, Tensor], Step]] = {
    "ours, stage 2": partial(ours, sharding=so.Sharding(2)),
    "ours, stage 2, clip_grad_norm_": partial(ours, sharding=so.Sharding(2), script_clips=True),
    "ours, stage 2, overlap_gather": partial(ours, sharding=so.Sharding(2, overlap_gather=True)),
    "ours, stage 1": partial(ours, sharding=so.Sharding(1)),
    "DDP + fused AdamW": partial(ddp, zero_redundancy=False),
    "ZeroRedundancyOptimizer": partial(ddp, zero_redundancy=True),
    "FSDP2": fsdp2,
    "DeepSpeed ZeRO-2": deepspeed_zero2,
}


class Job(NamedTuple):
    candidates: Mapping[str, Callable[[Any, Tensor], Step]]
    build: Callable[[], Any]
    tokens: int
    rounds: int
    steps: int = 3  # A turn.


def work(rank: int, port: int, job: Job, results: Any) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(WORLD), LOCAL_WORLD_SIZE=str(WORLD), MASTER_ADDR="127.0.0.1")
    device = so.init_distributed()
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed gets one for each collective.

    def take_turn(model: nn.Module, step: Step) -> None:
        for _ in range(job.steps):
            step()
        for param in model.parameters():
            param.detach()  # Waits for a gather that would run into the next candidate's turn.
        dist.barrier()

    turns = {}
    for name, candidate in job.candidates.items():
        model, noise = job.build().to(device), torch.Generator().manual_seed(rank)
        tokens = torch.randint(model.config.vocab_size, (1, job.tokens), generator=noise)
        turns[name] = partial(take_turn, model, candidate(model, tokens.to(device)))
    times = time_in_turn(turns, job.rounds, device)
    times = {name: [turn / job.steps for turn in values] for name, values in times.items()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    results.put((times, torch.cuda.max_memory_allocated() if device.type == "cuda" else peak))
    dist.destroy_process_group()


def launch(job: Job) -> tuple[dict[str, list[float]], int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(work, (port, job, results), WORLD)
    times, peaks = zip(*(results.get() for _ in range(WORLD)), strict=True)
    return times[0], max(peaks)


def compare(job: Job, only: str | None) -> None:
    """Prints their times, their peak memory, or both."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if torch.cuda.device_count() < WORLD:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(describe_machine(torch.device("cuda" if torch.cuda.device_count() >= WORLD else "cpu")))
    if only != "memory":
        print_times("whole training step", launch(job)[0])
    if only != "time":
        peaks = {
            name: launch(job._replace(candidates={name: candidate}, rounds=1))[1]
            for name, candidate in job.candidates.items()
        }
        first = next(iter(peaks.values()))
        rows = [
            [name, f"{peak / 2**20:.0f}", f"{peak / first:.2f}"] for name, peak in peaks.items()
        ]
        print_table("peak memory a rank", ["optimizer", "MiB", "times the first"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", choices=("time", "memory"))
    parser.add_argument("--candidates", nargs="+", choices=list(CANDIDATES), default=CANDIDATES)
    flags = parser.parse_args()
    names = [n for n in flags.candidates if "DeepSpeed" not in n or is_installed("deepspeed")]
    chosen = {name: CANDIDATES[name] for name in names}
    compare(Job(chosen, llama_55m, 32, flags.rounds), flags.only)


if __name__ == "__main__":
    main()
