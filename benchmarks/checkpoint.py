"""Saving and loading on 2 ranks, beside torch.distributed.checkpoint with FSDP2 and AdamW."""

from __future__ import annotations

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sharded_optim as so
from benchmarks.common import describe_machine, memory_mib, print_table, reset_peak_memory

RANKS, WIDTH = 2, 2048


def trained(millions: int, make: Callable[..., Any], uses_fsdp: bool) -> tuple[nn.Module, Any]:
    """After one step, so that there is state."""
    layers = round(millions * 1e6 / WIDTH**2)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    if uses_fsdp:
        fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = make(model.parameters())
    for param in model.parameters():
        param.grad = param.detach()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def torchs_save(path: Path, model: nn.Module, optimizer: Any) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def torchs_load(path: Path, model: nn.Module, optimizer: Any) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def measure(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most MiB that any rank took on top of what it had."""
    dist.barrier()
    before, start = reset_peak_memory(), time.perf_counter()
    work()
    extra = torch.tensor(memory_mib("VmHWM") - before)
    dist.all_reduce(extra, dist.ReduceOp.MAX)
    return time.perf_counter() - start, extra.item()


def compare(millions: int, rounds: int, folder: Path) -> list[list[object]]:
    ours = partial(so.AdamW, sharding=so.Sharding(reduce_grads=False))
    candidates: dict[str, tuple[Any, Any, Any]] = {
        "ours, stage 1": (so.save, so.load, trained(millions, ours, False)),
        "torch, FSDP2": (torchs_save, torchs_load, trained(millions, torch.optim.AdamW, True)),
    }
    results: dict[str, list[tuple[float, ...]]] = {name: [] for name in candidates}
    for _ in range(rounds + 1):
        for name, (save, load, pair) in candidates.items():
            saving, loading = (
                measure(partial(use, folder / "saved", *pair)) for use in (save, load)
            )
            results[name].append((saving[0], loading[0], saving[1], loading[1]))
            if dist.get_rank() == 0:
                shutil.rmtree(folder / "saved")
    rows: list[list[object]] = []
    for name, runs in results.items():
        save_s, load_s, *memory = zip(*runs[1:], strict=True)
        times = (f"{statistics.median(seconds):.2f}" for seconds in (save_s, load_s))
        rows.append([f"{millions}M", name, *times, *(f"{max(mib):.0f}" for mib in memory)])
    return rows


def run_rank(rank: int, flags: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    rows = [row for size in flags.millions for row in compare(size, flags.rounds, folder)]
    if rank == 0:
        header = ["parameters", "checkpoint", "save s", "load s", "save MiB", "load MiB"]
        print_table("fp32 weights and moments: median time, and extra memory a rank", header, rows)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[50, 200, 500])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", type=Path, default=Path("runs"))
    flags = parser.parse_args()
    print(describe_machine(torch.device("cpu")))
    flags.directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=flags.directory) as folder:
        torch.multiprocessing.spawn(run_rank, (flags, Path(folder).absolute()), RANKS)


if __name__ == "__main__":
    main()
