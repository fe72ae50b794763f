"""SmolLM2-135M fine-tuned on Python's manual: each set-up's held-out loss, time and memory."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from benchmarks.common import (
    default_device,
    describe_machine,
    memory_mib,
    print_table,
    reset_peak_memory,
)
from sharded_optim.cli import parallel, train
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.report import PhaseClock
from sharded_optim.cli.schedule import peak_rate
from sharded_optim.cli.trainer import Trainer
from sharded_optim.devices import return_freed_memory
from sharded_optim.sharding.slot import Slot

COMMON = "--model HuggingFaceTB/SmolLM2-135M --dtype bf16 --batch-size 2 --eval-sequences 12"
# For each set-up, the flags of its runs. The one that ends with the lowest loss is reported.
SUITES: dict[str, dict[str, list[str]]] = {
    "rules": {rule: [f"--optimizer {rule}"] for rule in ("adamw", "lamb", "adam-mini")},
    "quantization": {
        "not quantized": [""],
        **{
            scheme + label: [f"--quantize {scheme} {flags}"]
            for scheme in ("a8w8", "a8w4", "fp8")
            for label, flags in (
                ("", ""),
                (", rotated", "--hadamard 32"),
                (", rotated, without `down_proj`", "--hadamard 32 --keep-wide down_proj"),
            )
        },
    },
    "lora": {
        name: [f"{flags} --lr {rate}" for rate in rates.split()]
        for name, flags, rates in (
            ("LoRA with AdamW", "--lora-rank 8 --optimizer adamw", "3e-4 1e-3 3e-3"),
            ("LoRA-Pro, full moments", "--lora-rank 8", "1e-4 3e-4 1e-3"),
            ("LoRA-Pro, factor moments", "--lora-rank 8 --lora-moments factor", "3e-4 1e-3 3e-3"),
            ("full fine-tuning", "", "3e-5 1e-4 3e-4"),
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
            *(f"{self.rate:g}", f"{first:.3f}", f"{last:.3f}"),
            *(f"{self.step_seconds:.2f}", f"{self.optimizer_seconds:.3f}"),
            *(f"{size / 2**20:.0f}" for size in (self.weight_bytes, self.state_bytes)),
            f"{self.peak_mib:.0f}",
        ]


def run(arguments: Sequence[str], points: int) -> Result:
    flags, device = build_parser().parse_args(["train", "--output=.", *arguments]), default_device()
    job, clock = train.prepare(flags, 1, device), PhaseClock(device)
    trainer = Trainer(job, flags, device, clock, parallel.Grid(0, 1, 1))
    return_freed_memory()  # What loading has freed does not count.
    reset_peak_memory()
    losses, seconds = {0: trainer.held_out_loss()}, []
    for step in range(1, flags.steps + 1):
        start, before = time.perf_counter(), clock.seconds.get("optimizer", 0.0)
        trainer.step()
        seconds.append((time.perf_counter() - start, clock.seconds["optimizer"] - before))
        if step % max(1, flags.steps // points) == 0 or step == flags.steps:
            losses[step] = trainer.held_out_loss()
    tensors = (t for p in job.model.parameters() for t in Slot(0, 0, p, None).plain_tensors)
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
    own, rest = parser.parse_known_args()
    print(describe_machine(default_device()))
    best: dict[str, Result] = {}
    # A process for each run, so that none inherits another's memory.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, choices in SUITES[own.suite].items():
            results = []
            for flags in choices:
                arguments = [*COMMON.split(), *rest, *flags.split()]
                results.append(pool.submit(run, arguments, 5 if own.plot else 1).result())
                print(name, *results[-1].row(), flush=True)
            best[name] = min(results, key=lambda result: result.losses[max(result.losses)])
    header = ["set-up", "rate", "loss before", "after", "step s", "optimizer s"]
    header += ["weights MiB", "state MiB", "peak MiB"]
    print_table(own.suite, header, [[name, *result.row()] for name, result in best.items()])
    if own.plot:
        plot(best, own.plot)


if __name__ == "__main__":
    main()
