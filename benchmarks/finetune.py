"""SmolLM2-135M fine-tuned on Python's manual: each set-up's held-out loss, time and memory."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from matplotlib.figure import Figure

from benchmarks.common import (
    default_device,
    describe_machine,
    memory_mib,
    print_table,
    reset_peak_memory,
)
from sharded_optim.cli import parallel
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.hyperparameters import peak_rate
from sharded_optim.cli.preparing import prepare
from sharded_optim.cli.report import PhaseClock
from sharded_optim.cli.trainer import Trainer
from sharded_optim.devices import return_freed_memory
from sharded_optim.sharding.slot import Slot

COMMON = "--model HuggingFaceTB/SmolLM2-135M --batch-size 2 --eval-sequences 12"
GROUPS, NF4 = "--group-size 32", "--nf4"
# For each set-up, the flags of its runs. The one that ends with the lowest loss is reported.
SUITES: dict[str, dict[str, list[str]]] = {
    "rules": {rule: [f"--optimizer {rule}"] for rule in ("adamw", "lamb", "adam-mini")},
    "quantization": {
        "not quantized": [""],
        **{name: [f"--quantize {name} {GROUPS}"] for name in ("a8w8", "fp8", "a8w4", "w4")},
        "a8w8, 24-bit master": [f"--quantize a8w8 {GROUPS} --master remainder8"],
        "a8w8, 16-bit master": [f"--quantize a8w8 {GROUPS} --master fp16"],
        **{
            f"{name}, no groups": [f"--quantize {name} --group-size none"]
            for name in ("a8w8", "fp8", "a8w4")
        },
    },
    "quantized-base": {
        name: [f"{flags} --lora-rank 8 --optimizer adamw --lr 3e-3"]
        for name, flags in (
            ("not quantized", ""),
            *((name, f"--quantize {name} {GROUPS}") for name in ("w8", "w4", "a8w4")),
            ("NF4", NF4),
        )
    },
    "lora": {
        name: [f"{flags} --lr {rate}" for rate in rates.split()]
        for name, flags, rates in (
            ("LoRA with AdamW", "--lora-rank 8 --optimizer adamw", "3e-4 1e-3 3e-3"),
            ("LoRA-Pro, full moments", "--lora-rank 8 --optimizer lora-pro", "1e-4 3e-4 1e-3"),
            ("LoRA-Pro, factor moments", "--lora-rank 8 --lora-moments factor", "3e-4 1e-3 3e-3"),
            ("full fine-tuning", "", "3e-5 1e-4 3e-4"),
        )
    },
    "rates": {
        flags: [f"--dtype fp32 --steps 10 --seq-len 64 --optimizer {flags} --lr {r}" for r in rates]
        for flags, *rates in (
            ("lion", 1e-5, 3e-5),
            ("sgd", 1e-2, 3e-2),
            ("muon", 1e-4),
            ("adamw --lora-rank 8", 3e-4, 1e-3, 3e-3),
            ("lamb --lora-rank 8", 3e-4, 1e-3, 3e-3, 3e-2),
            ("adam-mini --lora-rank 8", 1e-3),
            ("lion --lora-rank 8", 3e-4, 1e-3),
            ("sgd --lora-rank 8", 0.1, 1),
            ("muon --lora-rank 8", 1e-3, 3e-3),
        )
    },
}


class Result(NamedTuple):
    losses: dict[int, float]  # By step.
    rate: float
    step_seconds: float
    optimizer_seconds: float
    weight_bytes: int
    state_bytes: int
    peak_mib: float

    def row(self) -> list[str]:
        first, *_, last = self.losses.values()
        return [
            *(f"{self.rate:g}", f"{first:.4f}", f"{last:.4f}"),
            *(f"{self.step_seconds:.2f}", f"{self.optimizer_seconds:.3f}"),
            *(f"{size / 2**20:.0f}" for size in (self.weight_bytes, self.state_bytes)),
            f"{self.peak_mib:.0f}",
        ]


@torch.no_grad()
def round_to_nf4(model: Any) -> None:
    """A frozen layer of bitsandbytes' computes with these values. Its blocks have 64 by default."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in model.named_parameters():
        if name.endswith("base_layer.weight"):
            weight.copy_(dequantize_4bit(*quantize_4bit(weight.detach(), quant_type="nf4")))


def run_on_ranks(arguments: Sequence[str], points: int, ranks: int) -> Result:
    """In new processes, so that no run inherits another's memory. Returns the fullest rank's."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        results = pool.map(partial(run, arguments, points, folder, ranks), range(ranks))
        return max(results, key=lambda result: result.peak_mib)


def run(arguments: Sequence[str], points: int, folder: str, ranks: int, rank: int) -> Result:
    if ranks > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    words = ["train", "--output=.", *(word for word in arguments if word != NF4)]
    flags, device = build_parser().parse_args(words), default_device()
    job, clock = prepare(flags, ranks, device), PhaseClock(device)
    trainer = Trainer(job, flags, device, clock, parallel.Grid(rank, ranks, 1))
    if NF4 in arguments:
        round_to_nf4(job.model)
    return_freed_memory()  # What loading has freed does not count.
    reset_peak_memory()
    losses, seconds = {0: trainer.held_out_loss()}, []
    for step in range(1, flags.steps + 1):
        start, before = time.perf_counter(), clock.seconds.get("optimizer", 0.0)
        trainer.step()
        seconds.append((time.perf_counter() - start, clock.seconds["optimizer"] - before))
        if step % max(1, flags.steps // points) == 0 or step == flags.steps:
            losses[step] = trainer.held_out_loss()
    tensors = (t for p in job.model.parameters() for t in Slot.alone(p).plain_tensors)
    whole, optimizer = map(statistics.median, zip(*seconds, strict=True))
    sizes = sum(tensor.nbytes for tensor in tensors), trainer.optimizer.state_bytes()
    on_gpu = device.type == "cuda"
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else memory_mib("VmHWM")
    return Result(losses, peak_rate(flags), whole, optimizer, *sizes, peak)


def plot(results: Mapping[str, Result], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        axes.plot(list(result.losses), list(result.losses.values()), marker="o", label=name)
    axes.set(xlabel="step", ylabel="held-out loss (nats a token)")
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `train`.")
    parser.add_argument("suite", choices=list(SUITES))
    parser.add_argument("--plot", type=Path, help="draw the losses, taken at five points")
    parser.add_argument("--ranks", type=int, default=1, help="on the CPU")
    parser.add_argument("--only", nargs="+", metavar="SET-UP")
    own, rest = parser.parse_known_args()
    print(describe_machine(default_device()))
    best: dict[str, Result] = {}
    for name, choices in SUITES[own.suite].items():
        results = []
        for flags in choices if not own.only or name in own.only else ():
            arguments = [*COMMON.split(), *rest, *flags.split()]
            results.append(run_on_ranks(arguments, 5 if own.plot else 1, own.ranks))
            print(name, *results[-1].row(), flush=True)
            best[name] = min(results, key=lambda result: result.losses[max(result.losses)])
    header = ["set-up", "rate", "loss before", "after", "step s", "optimizer s"]
    header += ["weights MiB", "state MiB", "peak MiB"]
    print_table(own.suite, header, [[name, *result.row()] for name, result in best.items()])
    if own.plot:
        plot(best, own.plot)


if __name__ == "__main__":
    main()
